# @package _global_
# KL against bytes for prose, code and retrieval.
defaults:
  - override /model: llama31_8b
  - override /bench: fidelity
bench: { tasks: [wikitext2, lcc, needles], samples: 32 }
methods: [rdkv, rdkv_plus]
budgets: [0.0125, 0.025, 0.05, 0.1]
