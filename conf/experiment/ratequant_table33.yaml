# @package _global_
# The keys' and the values' mean widths.
defaults:
  - ratequant_table5
  - _self_
bits: [2.5, 3, 3.5, 4]
