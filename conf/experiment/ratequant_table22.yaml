# @package _global_
# Widths by layer.
defaults:
  - ratequant_table10
  - _self_
