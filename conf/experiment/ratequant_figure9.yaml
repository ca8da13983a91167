# @package _global_
# Distortion curves.
defaults:
  - ratequant_table5
  - _self_
