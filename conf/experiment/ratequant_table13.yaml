# @package _global_
# Table 14 on Qwen3-4B.
defaults:
  - ratequant_table14
  - _self_
  - override /model: qwen3_4b
