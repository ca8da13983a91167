# @package _global_
# The map of widths.
defaults:
  - ratequant_table10
  - _self_
