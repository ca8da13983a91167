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
- full
- rdkv
- snapkv
- adakv
- think
- snap_zip
- streaming_llm
- hqekv
budgets:
- 0.025
- 0.05
- 0.1
- 0.2
vary: {}
data_dir: data
seed: 42
model:
  _target_: rdkv.experiment.models.ModelSource
  tokenizer: null
  random_weights: false
  dtype: auto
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
  path: null
  lengths:
  - 2048
  samples: 8
  stride: null
  scored: 64
resolved:
  dtype: torch.float32
  backend: torch
  weights: 3334e3f7eff0fc73
  data: 0fd70f83c96b8948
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
  - cell: rdkv budget=0.2
    method: rdkv
    variant: ''
    budget: 0.2
    bits: null
    budget_tokens: null
    weighting: AttentionMass(form=code window=32 pool=5)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8,16) key_share=0.5 unit=None scope=None
      safeguard=0.0 separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: snapkv budget=0.025
    method: snapkv
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: snapkv budget=0.05
    method: snapkv
    variant: ''
    budget: 0.05
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: snapkv budget=0.1
    method: snapkv
    variant: ''
    budget: 0.1
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: snapkv budget=0.2
    method: snapkv
    variant: ''
    budget: 0.2
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: adakv budget=0.025
    method: adakv
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=layer safeguard=0.2
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: adakv budget=0.05
    method: adakv
    variant: ''
    budget: 0.05
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=layer safeguard=0.2
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: adakv budget=0.1
    method: adakv
    variant: ''
    budget: 0.1
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=layer safeguard=0.2
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: adakv budget=0.2
    method: adakv
    variant: ''
    budget: 0.2
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=layer safeguard=0.2
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: think budget=0.025
    method: think
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.375 unit=None scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: think budget=0.05
    method: think
    variant: ''
    budget: 0.05
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.375 unit=None scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: think budget=0.1
    method: think
    variant: ''
    budget: 0.1
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.375 unit=None scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: think budget=0.2
    method: think
    variant: ''
    budget: 0.2
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.375 unit=None scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: snap_zip budget=0.025
    method: snap_zip
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: Tiered(widths=(0,2,4) key_share=0.5 unit=None scope=None safeguard=0.0
      separate=True bounded=False top_share=0.6)
    quantizer: ZipCache(tail=0)
  - cell: snap_zip budget=0.05
    method: snap_zip
    variant: ''
    budget: 0.05
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: Tiered(widths=(0,2,4) key_share=0.5 unit=None scope=None safeguard=0.0
      separate=True bounded=False top_share=0.6)
    quantizer: ZipCache(tail=0)
  - cell: snap_zip budget=0.1
    method: snap_zip
    variant: ''
    budget: 0.1
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: Tiered(widths=(0,2,4) key_share=0.5 unit=None scope=None safeguard=0.0
      separate=True bounded=False top_share=0.6)
    quantizer: ZipCache(tail=0)
  - cell: snap_zip budget=0.2
    method: snap_zip
    variant: ''
    budget: 0.2
    bits: null
    budget_tokens: null
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: Tiered(widths=(0,2,4) key_share=0.5 unit=None scope=None safeguard=0.0
      separate=True bounded=False top_share=0.6)
    quantizer: ZipCache(tail=0)
  - cell: streaming_llm budget=0.025
    method: streaming_llm
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: Constant()
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=head safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: streaming_llm budget=0.05
    method: streaming_llm
    variant: ''
    budget: 0.05
    bits: null
    budget_tokens: null
    weighting: Constant()
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=head safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: streaming_llm budget=0.1
    method: streaming_llm
    variant: ''
    budget: 0.1
    bits: null
    budget_tokens: null
    weighting: Constant()
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=head safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: streaming_llm budget=0.2
    method: streaming_llm
    variant: ''
    budget: 0.2
    bits: null
    budget_tokens: null
    weighting: Constant()
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=head safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: hqekv budget=0.025
    method: hqekv
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: HqeKV(window=20 block=32)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4) key_share=0.5 unit=None scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: Kivi(tail=64 group=32)
  - cell: hqekv budget=0.05
    method: hqekv
    variant: ''
    budget: 0.05
    bits: null
    budget_tokens: null
    weighting: HqeKV(window=20 block=32)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4) key_share=0.5 unit=None scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: Kivi(tail=64 group=32)
  - cell: hqekv budget=0.1
    method: hqekv
    variant: ''
    budget: 0.1
    bits: null
    budget_tokens: null
    weighting: HqeKV(window=20 block=32)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4) key_share=0.5 unit=None scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: Kivi(tail=64 group=32)
  - cell: hqekv budget=0.2
    method: hqekv
    variant: ''
    budget: 0.2
    bits: null
    budget_tokens: null
    weighting: HqeKV(window=20 block=32)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4) key_share=0.5 unit=None scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: Kivi(tail=64 group=32)
environment:
  experiment: null
  arguments:
  - bench=fidelity
  - methods=[full,rdkv,snapkv,adakv,think,snap_zip,streaming_llm,hqekv]
  - budgets=[0.025,0.05,0.1,0.2]
  - bench.samples=8
  - model=smollm2_135m
  - out=out/fidelity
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
