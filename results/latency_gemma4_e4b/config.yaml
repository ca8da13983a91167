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
- full
- rdkv_plus
budgets: null
vary: {}
data_dir: data
seed: 42
model:
  _target_: rdkv.experiment.models.ModelSource
  tokenizer: null
  random_weights: true
  dtype: auto
  device: auto
  gpus: null
  config: {}
  name: google/gemma-4-E4B-it
  shape:
    of: google/gemma-4-E4B-it
    model_type: gemma4_text
    hidden_size: 2560
    intermediate_size: 10240
    num_hidden_layers: 42
    num_kv_shared_layers: 18
    num_attention_heads: 8
    num_key_value_heads: 2
    head_dim: 256
    global_head_dim: 512
    sliding_window: 512
    hidden_size_per_layer_input: 256
    vocab_size: 262144
    vocab_size_per_layer_input: 262144
    max_position_embeddings: 131072
    tie_word_embeddings: true
    final_logit_softcapping: 30.0
    rope_parameters:
      sliding_attention:
        rope_type: default
        rope_theta: 10000.0
      full_attention:
        rope_type: proportional
        rope_theta: 1000000.0
        partial_rotary_factor: 0.25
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
  name: rdkv_plus
bench:
  _target_: rdkv.bench.latency.Latency
  lengths: 32768
  batches:
  - 1
  engines:
  - transformers
  - rdkv
  new_tokens: 64
inherited: {}
resolved:
  dtype: bfloat16
  backend: triton
  weights: e6875116a49f8508
  data: de06e0dbada8a264
  data_location: data
  cells:
  - cell: full
    method: full
    variant: ''
    budget: 1.0
    bits: null
    budget_tokens: null
    weighting: null
    distortion: null
    allocator: null
    quantizer: null
  - cell: rdkv_plus budget=0.025
    method: rdkv_plus
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: OutputError(window=32 earlier=96 decay=1.0 reach=16.0 share=0.02 squared=True
      by_value=True recent=8 turn_power=0.5)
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
      random_weights: true
      weights: random, seed 42
      shape: c622757dd320e47b
      config: {}
      dtype: bfloat16
    device: NVIDIA H100 80GB HBM3
    backend: triton
    bench:
      _name_: Latency
      lengths: 32768
      batches: 1
      engines:
      - transformers
      - rdkv
      new_tokens: 64
    cells:
      full:
        budget: 1.0
        bits: null
        budget_tokens: null
      rdkv_plus budget=0.025:
        budget: 0.025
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
          turn_power: 0.5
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
  - bench=latency
  - bench.lengths=32768
  - method=rdkv_plus
  - model=gemma4_e4b
  - model.random_weights=true
  - out=runs/latency_gemma4_e4b
  commit: e388b756ebdd-dirty
  device: NVIDIA H100 80GB HBM3
  versions:
    rdkv: 0.4.0
    python: 3.12.3
    torch: 2.11.0
    transformers: 5.17.0
    triton: 3.6.0
    tokenizers: 0.23.2
    wonderwords: 3.0.1
  placement: cuda:0
  loop: the model's own forward, captured
