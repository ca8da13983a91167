# @package _global_
# The spread of the windows' perplexities: the window_ columns.
defaults:
  - ratequant_table1
  - _self_
bits: 4
