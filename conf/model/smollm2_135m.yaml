name: HuggingFaceTB/SmolLM2-135M-Instruct
shape: # for random weights
  of: HuggingFaceTB/SmolLM2-135M-Instruct
  model_type: llama
  hidden_size: 576
  intermediate_size: 1536
  num_hidden_layers: 30
  num_attention_heads: 9
  num_key_value_heads: 3
  head_dim: 64
  vocab_size: 49152
  max_position_embeddings: 8192
  tie_word_embeddings: true
  rope_parameters: { rope_type: default, rope_theta: 100000.0 }
