# @package _global_
# The heaviest heads' marginal gains under each quantizer's curve.
defaults:
  - ratequant_table5
  - _self_
