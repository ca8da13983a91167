# @package _global_
# Sensitivity by layer.
defaults:
  - ratequant_table10
  - _self_
