# @package _global_
# InfiniteBench by task: the run of Table 3.
defaults:
  - rdkv_table3
  - _self_
