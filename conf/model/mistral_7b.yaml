name: mistralai/Mistral-7B-Instruct-v0.3
shape: # for random weights
  of: mistralai/Mistral-7B-Instruct-v0.3
  model_type: mistral
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 32768
  max_position_embeddings: 32768
  tie_word_embeddings: false
  rope_parameters: { rope_type: default, rope_theta: 1000000.0 }
  sliding_window: null
