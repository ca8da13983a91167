# @package _global_
# LongBench by category against Ada-SnapKV.
defaults:
  - rdkv_table1
  - _self_
methods: [full, adakv, rdkv]
budget_tokens: 128
