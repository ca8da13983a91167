# @package _global_
defaults: [{ override /method: ratequant }]
accounting: payload
budget: 0.25
bench:
  _target_: rdkv.bench.calibration.CalibrationReport
  length: 2048 # of the prompt that widths are chosen for
