name: HuggingFaceTB/SmolLM2-360M-Instruct
shape: # for random weights
  of: HuggingFaceTB/SmolLM2-360M-Instruct
  model_type: llama
  hidden_size: 960
  intermediate_size: 2560
  num_hidden_layers: 32
  num_attention_heads: 15
  num_key_value_heads: 5
  head_dim: 64
  vocab_size: 49152
  max_position_embeddings: 8192
  tie_word_embeddings: true
  rope_parameters: { rope_type: default, rope_theta: 100000.0 }
