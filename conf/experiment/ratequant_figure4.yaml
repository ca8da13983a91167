# @package _global_
# Gradient and activation sensitivity maps.
defaults:
  - ratequant_table10
  - _self_
vary: { weighting: [gradient, activation] }
