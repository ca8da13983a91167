name: Qwen/Qwen3-4B
shape: # for random weights
  of: Qwen/Qwen3-4B
  model_type: qwen3
  hidden_size: 2560
  intermediate_size: 9728
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: true
  rope_parameters: { rope_type: default, rope_theta: 1000000.0 }
