# @package _global_
# Perplexity by position.
defaults:
  - ratequant_table1
  - _self_
bits: 3.5
bench: { lengths: [256, 512, 1024, 2048], scored: 128 }
