# @package _global_
# Symmetric rounding by token, with no rotation.
defaults:
  - ratequant_table1
  - _self_
bits: [3.5, 4]
vary: { quantizer: [quarot], quantizer.rotate: [false] }
