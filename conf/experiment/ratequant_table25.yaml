# @package _global_
# Each quantizer's curve, used on each quantizer.
defaults:
  - ratequant_table3
  - _self_
methods:
  - full
  - { label: turboquant_curve, method: ratequant, distortion: fixed, distortion.beta: 3.57 }
  - { label: kivi_curve, method: ratequant, distortion: fixed, distortion.beta: 5.09 }
  - { label: quarot_curve, method: ratequant, distortion: fixed, distortion.beta: 5.31 }
bits: 2.5
