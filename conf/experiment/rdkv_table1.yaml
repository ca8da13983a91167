# @package _global_
# LongBench against the eviction baselines.
defaults:
  - override /model: llama31_8b
  - override /bench: longbench
accounting: payload
methods: [full, snapkv, adakv, think, snap_zip, rdkv]
budget_tokens: [64, 128, 256, 512, 1024]
