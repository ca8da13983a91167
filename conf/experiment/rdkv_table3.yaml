# @package _global_
# InfiniteBench, with the cut and the limits of the authors' code.
defaults:
  - override /model: llama31_8b
  - override /bench: infinitebench
accounting: payload
methods: [full, snapkv, adakv, think, snap_zip, rdkv]
budget_tokens: 1024
bench:
  tasks: [passkey, number_string, kv_retrieval, longdialogue_qa_eng, longbook_sum_eng, longbook_choice_eng, longbook_qa_eng, longbook_qa_chn, math_find, code_debug]
  lengths: 127000
  new_tokens: { passkey: 15, number_string: 20, kv_retrieval: 80 }
