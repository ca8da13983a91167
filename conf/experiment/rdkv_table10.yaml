# @package _global_
# RULER against HqeKV.
defaults:
  - rdkv_table2
  - _self_
methods: [full, hqekv, rdkv]
bench: { lengths: [16384, 32768, 65536] }
