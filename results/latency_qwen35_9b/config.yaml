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
  name: Qwen/Qwen3.5-9B
  shape:
    of: Qwen/Qwen3.5-9B
    model_type: qwen3_5_text
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 32
    full_attention_interval: 4
    num_attention_heads: 16
    num_key_value_heads: 4
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    linear_conv_kernel_dim: 4
    vocab_size: 248320
    max_position_embeddings: 262144
    tie_word_embeddings: false
    rope_parameters:
      rope_type: default
      rope_theta: 10000000.0
      partial_rotary_factor: 0.25
      mrope_section:
      - 11
      - 11
      - 10
      mrope_interleaved: true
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
  weights: f9fd419f62ef488d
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
      shape: bf3275c1ef743007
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
  - model=qwen35_9b
  - model.random_weights=true
  - out=runs/latency_qwen35_9b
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
