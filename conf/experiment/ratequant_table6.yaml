# @package _global_
# The parts of the method one by one: the first row of Table 3.
defaults:
  - ratequant_table3
  - _self_
bits: 2.5
vary: { quantizer: [kivi_symmetric] }
