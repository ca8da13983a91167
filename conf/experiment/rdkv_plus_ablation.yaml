# @package _global_
# rdkv_plus with each of its changes switched off in turn.
defaults:
  - override /model: llama31_8b
  - override /bench: fidelity
bench: { tasks: [wikitext2, lcc, needles], samples: 32 }
methods:
  - rdkv_plus
  - { label: last_probes_only, method: rdkv_plus, weighting.window: 128, weighting.earlier: 0 }
  - { label: no_spread, method: rdkv_plus, weighting.reach: 0 }
  - { label: plain_attention, method: rdkv_plus, weighting.squared: false, weighting.by_value: false }
  - { label: budget_by_head, method: rdkv_plus, allocator.scope: head }
  - { label: no_recent, method: rdkv_plus, weighting.recent: 0 }
  - { label: with_16_bits, method: rdkv_plus, allocator.widths: [0, 2, 4, 8, 16] }
