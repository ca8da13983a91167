# @package _global_
# Table 1 on Mistral-7B.
defaults:
  - rdkv_table1
  - _self_
  - override /model: mistral_7b
