name: Qwen/Qwen2.5-72B-Instruct
shape: # for random weights
  of: Qwen/Qwen2.5-72B-Instruct
  model_type: qwen2
  hidden_size: 8192
  intermediate_size: 29568
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 152064
  max_position_embeddings: 32768
  tie_word_embeddings: false
  rope_parameters: { rope_type: default, rope_theta: 1000000.0 }
