# @package _global_
# Each quantizer's beta. The penalty of a wrong one is Table 3.
defaults:
  - ratequant_table5
  - _self_
