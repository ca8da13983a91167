format_version: 2
budget: 0.025
budget_tokens: null
bits: null
later: compress
new_budget_tokens: null
new_bits: null
prefill_chunk_size: null
accounting: stored
question: seen
backend: auto
methods:
- method: rdkv_stream
  budget: 0.1
  weighting.turn_probes: 16
- method: rdkv_plus
  budget: 0.25
  weighting.turn_power: 1
budgets: null
vary: {}
data_dir: data
seed: 42
model:
  _target_: rdkv.experiment.models.ModelSource
  tokenizer: null
  random_weights: false
  dtype: float32
  device: auto
  gpus: null
  config: {}
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  shape:
    of: HuggingFaceTB/SmolLM2-360M-Instruct
    model_type: llama
    hidden_size: 960
    intermediate_size: 2560
    num_hidden_layers: 32
    num_attention_heads: 15
    num_key_value_heads: 5
    head_dim: 64
    vocab_size: 49152
    max_position_embeddings: 8192
    tie_word_embeddings: true
    rope_parameters:
      rope_type: default
      rope_theta: 100000.0
weighting:
  form: null
  window: null
  pool: null
  norm: null
  energy: null
distortion:
  beta: null
  form: null
  source: null
  tokens: null
  every: null
  power: null
allocator:
  widths: null
  key_share: null
  unit: null
  scope: null
  safeguard: null
  separate: null
  bounded: null
quantizer:
  tail: null
  group: null
  rotate: null
calibration:
  path: null
  profile: null
  sequences: 16
  length: null
  seed: 42
  micro_batch: 4
  dir: runs/profiles
method:
  _target_: rdkv.compress.preset
  name: rdkv
bench:
  _target_: rdkv.bench.turns.Turns
  lengths:
  - 5632
  samples: 4
  turns: 8
  asking: null
  questions: 3
  path: null
  metric: contains
  new_tokens: 12
inherited: {}
resolved:
  dtype: float32
  backend: torch
  weights: ee2bf227329ed6b1
  data: 930517b56531d875
  data_location: data
  cells:
  - cell: rdkv_stream(weighting.turn_probes=16) budget=0.1
    method: rdkv_stream(weighting.turn_probes=16)
    variant: ''
    budget: 0.1
    bits: null
    budget_tokens: null
    weighting: Predicted(probes=16.0 window=32 earlier=96 reach=16.0 share=0.02 recent=8
      turn_probes=16)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
    later: compress
  - cell: rdkv_plus(weighting.turn_power=1) budget=0.25
    method: rdkv_plus(weighting.turn_power=1)
    variant: ''
    budget: 0.25
    bits: null
    budget_tokens: null
    weighting: OutputError(window=32 earlier=96 decay=1.0 reach=16.0 share=0.02 squared=True
      by_value=True recent=8 turn_power=1)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
    later: compress
  identity:
    prefill_chunk_size: null
    accounting: stored
    question: seen
    seed: 42
    model:
      random_weights: false
      weights: 4f53cda18c2baa0c
      commit: a10cc1512eabd3dde888204e902eca88bddb4951
      config: {}
      dtype: float32
      tokenizer: ce3ad9e08455f62b
    device: cpu
    backend: torch
    bench:
      _name_: Turns
      lengths: 5632
      samples: 4
      turns: 8
      asking: null
      questions: 3
      metric: contains
      new_tokens: 12
    cells:
      rdkv_stream(weighting.turn_probes=16) budget=0.1:
        budget: 0.1
        bits: null
        budget_tokens: null
        later: compress
        weighting:
          _name_: Predicted
          profile: null
          probes: 16.0
          window: 32
          earlier: 96
          reach: 16.0
          share: 0.02
          recent: 8
          turn_probes: 16
        distortion:
          _name_: Calibrated
          profile: null
          form: table
          source: prompt
          tokens: 512
          every: 4
          power: 1
        allocator:
          _name_: WaterFilling
          widths:
          - 0
          - 2
          - 4
          - 8
          key_share: 0.5
          unit: null
          scope: model
          safeguard: 0.0
          separate: true
          bounded: false
        quantizer:
          _name_: MinMax
          tail: 0
        calibration: 9d1fd312c38de419
      rdkv_plus(weighting.turn_power=1) budget=0.25:
        budget: 0.25
        bits: null
        budget_tokens: null
        later: compress
        weighting:
          _name_: OutputError
          window: 32
          earlier: 96
          decay: 1.0
          reach: 16.0
          share: 0.02
          squared: true
          by_value: true
          recent: 8
          turn_power: 1
        distortion:
          _name_: Calibrated
          profile: null
          form: table
          source: prompt
          tokens: 512
          every: 4
          power: 1
        allocator:
          _name_: WaterFilling
          widths:
          - 0
          - 2
          - 4
          - 8
          key_share: 0.5
          unit: null
          scope: model
          safeguard: 0.0
          separate: true
          bounded: false
        quantizer:
          _name_: MinMax
          tail: 0
environment:
  experiment: null
  arguments:
  - bench=turns
  - bench.samples=4
  - methods=[{method:rdkv_stream,budget:0.1,weighting.turn_probes:16},{method:rdkv_plus,budget:0.25,weighting.turn_power:1}]
  - out=out/stream_turns_unflattened_360m
  - model=smollm2_360m
  - model.dtype=float32
  commit: 4727b1412a2c
  device: cpu (1 threads)
  versions:
    rdkv: 0.4.0
    python: 3.14.8
    torch: 2.16.0
    transformers: 5.27.1
    triton: 3.9.0
    tokenizers: 0.23.3
    lm_eval: 0.4.13
    wonderwords: 3.0.1
  placement: cpu
  loop: the model's own forward, eager
