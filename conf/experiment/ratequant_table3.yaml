# @package _global_
# Four ways to allocate, for three quantizers. wrong_beta takes TurboQuant's curve for all of them.
defaults:
  - ratequant_table1
  - _self_
methods:
  - full
  - { label: uniform, method: turboquant }
  - { label: wrong_beta, method: ratequant, distortion: fixed, distortion.beta: 3.57, allocator.separate: false }
  - { label: calibrated, method: ratequant, allocator.separate: false }
  - ratequant
vary: { quantizer: [kivi_symmetric, quarot, turboquant] }
