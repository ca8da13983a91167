name: meta-llama/Llama-3.1-8B
shape: # for random weights
  of: meta-llama/Llama-3.1-8B
  model_type: llama
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 128256
  max_position_embeddings: 131072
  tie_word_embeddings: false
  rope_parameters: { rope_type: llama3, rope_theta: 500000.0, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_max_position_embeddings: 8192 }
