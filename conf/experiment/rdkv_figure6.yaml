# @package _global_
# The needle grid at twice the budget of Figure 4.
defaults:
  - rdkv_figure4
  - _self_
budget_tokens: 128
