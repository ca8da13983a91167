# @package _global_
# Table 1 on Llama-2-13B; model=qwen25_72b gives its other half.
defaults:
  - rdkv_table1
  - _self_
  - override /model: llama2_13b
budget_tokens: [64, 128, 256, 512]
