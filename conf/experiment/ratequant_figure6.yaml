# @package _global_
# The error of each layer's keys and values.
defaults:
  - ratequant_table5
  - _self_
