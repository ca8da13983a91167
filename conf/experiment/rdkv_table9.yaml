# @package _global_
# RULER by task, at twice the budget of Table 2.
defaults:
  - rdkv_table2
  - _self_
budget_tokens: 2048
