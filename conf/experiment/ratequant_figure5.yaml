# @package _global_
# Perplexity against bits.
defaults:
  - ratequant_table14
  - _self_
