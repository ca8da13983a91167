format_version: 1
budget: 0.025
budget_tokens: null
bits: null
new_budget_tokens: null
new_bits: null
accounting: stored
question: seen
backend: auto
methods:
- rdkv
- rdkv_plus
budgets:
- 0.0125
- 0.025
- 0.05
- 0.1
vary: {}
data_dir: data
seed: 42
model:
  _target_: rdkv.experiment.models.ModelSource
  tokenizer: null
  random_weights: false
  dtype: bfloat16
  device: auto
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  shape:
    of: HuggingFaceTB/SmolLM2-135M-Instruct
    model_type: llama
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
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
  length: 512
  seed: 42
  micro_batch: 4
  dir: runs/profiles
method:
  _target_: rdkv.compress.preset
  name: rdkv
bench:
  _target_: rdkv.bench.likelihood.Fidelity
  tasks:
  - wikitext2
  - lcc
  - needles
  path: null
  lengths:
  - 2048
  samples: 32
  stride: null
  scored: 64
resolved:
  dtype: torch.bfloat16
  backend: torch
  weights: 3334e3f7eff0fc73
  data: 39bce425386f3352
  cells:
  - cell: rdkv budget=0.0125
    method: rdkv
    variant: ''
    budget: 0.0125
    bits: null
    budget_tokens: null
    weighting: AttentionMass(form=code window=32 pool=5)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8,16) key_share=0.5 unit=None scope=None
      safeguard=0.0 separate=True bounded=False)
    quantizer: MinMax(tail=0)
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
  - cell: rdkv budget=0.05
    method: rdkv
    variant: ''
    budget: 0.05
    bits: null
    budget_tokens: null
    weighting: AttentionMass(form=code window=32 pool=5)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8,16) key_share=0.5 unit=None scope=None
      safeguard=0.0 separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: rdkv budget=0.1
    method: rdkv
    variant: ''
    budget: 0.1
    bits: null
    budget_tokens: null
    weighting: AttentionMass(form=code window=32 pool=5)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8,16) key_share=0.5 unit=None scope=None
      safeguard=0.0 separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: rdkv_plus budget=0.0125
    method: rdkv_plus
    variant: ''
    budget: 0.0125
    bits: null
    budget_tokens: null
    weighting: OutputError(window=32 earlier=96 decay=1.0 reach=16.0 share=0.02 squared=True
      by_value=True recent=8)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: rdkv_plus budget=0.025
    method: rdkv_plus
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: OutputError(window=32 earlier=96 decay=1.0 reach=16.0 share=0.02 squared=True
      by_value=True recent=8)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: rdkv_plus budget=0.05
    method: rdkv_plus
    variant: ''
    budget: 0.05
    bits: null
    budget_tokens: null
    weighting: OutputError(window=32 earlier=96 decay=1.0 reach=16.0 share=0.02 squared=True
      by_value=True recent=8)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: rdkv_plus budget=0.1
    method: rdkv_plus
    variant: ''
    budget: 0.1
    bits: null
    budget_tokens: null
    weighting: OutputError(window=32 earlier=96 decay=1.0 reach=16.0 share=0.02 squared=True
      by_value=True recent=8)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
environment:
  experiment: rdkv_plus_fidelity
  arguments:
  - model.dtype=bfloat16
  - experiment=rdkv_plus_fidelity
  - model=smollm2_135m
  - out=out/plus_kl_135m
  commit: 4fd1e2e793ab
  device: cpu (1 threads)
  versions:
    rdkv: 0.2.0
    python: 3.11.7
    torch: 2.13.0+cpu
    transformers: 5.17.0
    triton: 3.7.1
    tokenizers: 0.23.3
    lm_eval: 0.4.13
    wonderwords: 3.0.1
