# @package _global_
# Fitted curves for keys and values apart.
defaults:
  - ratequant_table5
  - _self_
