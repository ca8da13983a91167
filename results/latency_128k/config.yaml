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
- rdkv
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
  name: meta-llama/Llama-3.1-8B-Instruct
  shape:
    of: meta-llama/Llama-3.1-8B-Instruct
    model_type: llama
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    vocab_size: 128256
    max_position_embeddings: 131072
    tie_word_embeddings: false
    rope_parameters:
      rope_type: llama3
      rope_theta: 500000.0
      factor: 8.0
      low_freq_factor: 1.0
      high_freq_factor: 4.0
      original_max_position_embeddings: 8192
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
  _target_: rdkv.bench.latency.Latency
  lengths: 131072
  batches:
  - 1
  engines:
  - rdkv
  new_tokens: 64
inherited: {}
resolved:
  dtype: bfloat16
  backend: triton
  weights: 0da967370f8e671d
  data: 5b9c73fb95d743f6
  data_location: data
  cells:
  - cell: rdkv budget=0.025
    method: rdkv
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: AttentionMass(form=code window=32 pool=5)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8,16) key_share=0.5 unit=None scope=None
      safeguard=0.0 separate=True bounded=False)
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
      shape: 6d276d7b2264b21c
      config: {}
      dtype: bfloat16
    device: NVIDIA H100 80GB HBM3
    backend: triton
    bench:
      _name_: Latency
      lengths: 131072
      batches: 1
      engines: rdkv
      new_tokens: 64
    cells:
      rdkv budget=0.025:
        budget: 0.025
        bits: null
        budget_tokens: null
        later: compress
        weighting:
          _name_: AttentionMass
          form: code
          window: 32
          pool: 5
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
          - 16
          key_share: 0.5
          unit: null
          scope: null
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
  - bench.engines=[rdkv]
  - bench.lengths=131072
  - methods=[rdkv]
  - model=llama31_8b
  - model.random_weights=true
  - out=runs/latency_128k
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
  loop: fused forward, captured
