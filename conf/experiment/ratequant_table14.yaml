# @package _global_
# Table 1 up to 5 bits.
defaults:
  - ratequant_table1
  - _self_
bits: [2.5, 3, 3.5, 4, 4.5, 5]
