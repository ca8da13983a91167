# @package _global_
# Other norms of the gradient.
defaults:
  - ratequant_table1
  - _self_
methods: [full, ratequant]
bits: 3.5
vary: { weighting.norm: [l2, l1, max, spectral] }
