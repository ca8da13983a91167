# @package _global_
methods: ${oc.decode:'[full, ${method.name}]'}
bench:
  _target_: rdkv.bench.latency.Latency
  lengths: [4096]
  batches: [1] # for the rdkv engine; `max` is the largest that fits
  engines: [transformers, rdkv] # stock `generate`, and the loop of `rdkv.generate`
  new_tokens: 64
