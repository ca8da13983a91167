# @package _global_
# R^2 of each head's own fit.
defaults:
  - ratequant_table10
  - _self_
