# @package _global_
# RULER by length. As in the authors' code: no QA tasks, and 64 new tokens for every task.
defaults:
  - override /model: llama31_8b
  - override /bench: ruler
accounting: payload
methods: [full, snapkv, adakv, think, snap_zip, rdkv]
budget_tokens: 1024
bench:
  tasks: [niah_single_1, niah_single_2, niah_single_3, niah_multikey_1, niah_multikey_2, niah_multikey_3, niah_multiquery, niah_multivalue, vt, cwe, fwe]
  lengths: [4096, 8192, 16384, 32768, 65536, 131072]
  samples: 500
  new_tokens: 64
