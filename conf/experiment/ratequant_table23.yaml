# @package _global_
# Table 14 on Llama-3.2-3B.
defaults:
  - ratequant_table14
  - _self_
  - override /model: llama32_3b
