name: meta-llama/Llama-3.2-3B
shape: # for random weights
  of: meta-llama/Llama-3.2-3B
  model_type: llama
  hidden_size: 3072
  intermediate_size: 8192
  num_hidden_layers: 28
  num_attention_heads: 24
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 128256
  max_position_embeddings: 131072
  tie_word_embeddings: true
  rope_parameters: { rope_type: llama3, rope_theta: 500000.0, factor: 32.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_max_position_embeddings: 8192 }
