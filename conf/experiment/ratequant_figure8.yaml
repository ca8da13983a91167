# @package _global_
# The maps of the keys' and the values' gradients.
defaults:
  - ratequant_table10
  - _self_
