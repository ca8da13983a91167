# @package _global_
# Eight turns within a tenth of their bytes. Facts arrive in the first turns and are asked for in the last.
# The last cell is the library's default.
defaults:
  - override /model: llama31_8b
  - override /bench: turns
budget: 0.1
methods: [full, rdkv_stream, rdkv_plus, breadthkv, rkv, h2o, snapkv, random, { method: rdkv_plus, budget: 0.25 }]
