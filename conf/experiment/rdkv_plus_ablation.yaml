# @package _global_
# rdkv_plus with each of its changes switched off in turn.
defaults:
  - override /model: llama31_8b
  - override /bench: ruler
methods:
  - full
  - hqekv
  - rdkv
  - rdkv_plus
  - { label: no_spread, method: rdkv_plus, weighting.reach: 0 }
  - { label: budget_by_head, method: rdkv_plus, allocator.scope: head }
  - { label: plain_attention, method: rdkv_plus, weighting.squared: false, weighting.by_value: false }
  - { label: plain_distortion, method: rdkv_plus, distortion.power: 1 }
  - { label: few_probes, method: rdkv_plus, weighting.window: 32, weighting.decay: 1 }
  - { label: no_recent, method: rdkv_plus, weighting.recent: 0 }
