# @package _global_
# Three calibration seeds.
defaults:
  - ratequant_table1
  - _self_
vary: { calibration.seed: [42, 123, 2026] }
