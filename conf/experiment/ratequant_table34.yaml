# @package _global_
# Qwen3-32B's sensitivities by layer.
defaults:
  - ratequant_table10
  - _self_
  - override /model: qwen3_32b
