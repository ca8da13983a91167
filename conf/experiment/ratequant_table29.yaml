# @package _global_
# Other corpora, from data_dir/corpora/<name>.txt.
defaults:
  - ratequant_table1
  - _self_
bits: 4
bench: { tasks: [ptb, lm1b, redpajama] }
