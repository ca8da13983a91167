# @package _global_
# Gradient weights against the activation proxy.
defaults:
  - ratequant_table1
  - _self_
methods: [full, { label: uniform, method: turboquant }, { label: gradient, method: ratequant }, { label: activation, method: ratequant, weighting: activation }]
bits: [3.5, 4, 4.5, 5]
