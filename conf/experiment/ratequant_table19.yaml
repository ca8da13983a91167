# @package _global_
# The spread of the weights, and AM/GM.
defaults:
  - ratequant_table10
  - _self_
