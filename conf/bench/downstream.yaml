# @package _global_
# A question has a few dozen tokens, so scales and tables alone would exceed a small budget of stored bytes.
accounting: payload
budget: 0.25
bench:
  _target_: rdkv.bench.downstream.Downstream
  tasks: [arc_challenge, hellaswag] # any multiple-choice task of lm-eval
  samples: null # for each task; null is all
  shots: { mmlu: 5 } # solved examples before the question; 0 for tasks not named
