# @package _global_
# Table 14 on Qwen3-32B.
defaults:
  - ratequant_table14
  - _self_
  - override /model: qwen3_32b
