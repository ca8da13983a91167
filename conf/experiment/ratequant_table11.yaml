# @package _global_
# The number of calibration sequences.
defaults:
  - ratequant_table1
  - _self_
methods: [full, ratequant]
bits: 4
vary: { calibration.sequences: [4, 8, 16, 32, 64] }
