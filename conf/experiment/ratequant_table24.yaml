# @package _global_
# Table 14 on Llama-3.1-8B.
defaults:
  - ratequant_table14
  - _self_
  - override /model: llama31_8b_base
