# @package _global_
# Table 1 on Qwen3-4B.
defaults:
  - rdkv_table1
  - _self_
  - override /model: qwen3_4b_instruct
