# @package _global_
# Table 2 on Qwen3-4B; model=llama32_3b gives its other half.
defaults:
  - ratequant_table2
  - _self_
  - override /model: qwen3_4b
