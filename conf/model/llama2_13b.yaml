name: meta-llama/Llama-2-13b-chat-hf
shape: # for random weights
  of: meta-llama/Llama-2-13b-chat-hf
  model_type: llama
  hidden_size: 5120
  intermediate_size: 13824
  num_hidden_layers: 40
  num_attention_heads: 40
  num_key_value_heads: 40
  head_dim: 128
  vocab_size: 32000
  max_position_embeddings: 4096
  tie_word_embeddings: false
  rope_parameters: { rope_type: default, rope_theta: 10000.0 }
