# @package _global_
# The Lloyd-Max codebook's error on Gaussian noise: noise_error in curves.csv.
defaults:
  - ratequant_table10
  - _self_
