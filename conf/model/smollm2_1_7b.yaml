name: HuggingFaceTB/SmolLM2-1.7B-Instruct
shape: # for random weights
  of: HuggingFaceTB/SmolLM2-1.7B-Instruct
  model_type: llama
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 24
  num_attention_heads: 32
  num_key_value_heads: 32
  head_dim: 64
  vocab_size: 49152
  max_position_embeddings: 8192
  tie_word_embeddings: true
  rope_parameters: { rope_type: default, rope_theta: 130000.0 }
