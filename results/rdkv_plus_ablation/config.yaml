format_version: 1
budget: 0.025
budget_tokens: null
bits: null
accounting: stored
question: seen
backend: auto
methods:
- full
- hqekv
- rdkv
- rdkv_plus
- label: no_spread
  method: rdkv_plus
  weighting.reach: 0
- label: budget_by_head
  method: rdkv_plus
  allocator.scope: head
- label: plain_attention
  method: rdkv_plus
  weighting.squared: false
  weighting.by_value: false
- label: plain_distortion
  method: rdkv_plus
  distortion.power: 1
- label: few_probes
  method: rdkv_plus
  weighting.window: 32
  weighting.decay: 1
- label: no_recent
  method: rdkv_plus
  weighting.recent: 0
budgets: null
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
  _target_: rdkv.bench.ruler.Ruler
  tasks:
  - niah_single_2
  - niah_single_3
  - niah_multikey_1
  - niah_multiquery
  lengths: 2048
  samples: 6
  path: null
  new_tokens: 44
  chat_template: null
resolved:
  dtype: torch.float32
  backend: torch
  weights: 3334e3f7eff0fc73
  data: ef9d550a8e1202b5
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
  - cell: rdkv_plus budget=0.025
    method: rdkv_plus
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: OutputError(window=128 decay=0.97 reach=12.0 share=0.05 squared=True
      by_value=True recent=8)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=2)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: no_spread budget=0.025
    method: no_spread
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: OutputError(window=128 decay=0.97 reach=0 share=0.05 squared=True by_value=True
      recent=8)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=2)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: budget_by_head budget=0.025
    method: budget_by_head
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: OutputError(window=128 decay=0.97 reach=12.0 share=0.05 squared=True
      by_value=True recent=8)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=2)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=head safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: plain_attention budget=0.025
    method: plain_attention
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: OutputError(window=128 decay=0.97 reach=12.0 share=0.05 squared=False
      by_value=False recent=8)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=2)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: plain_distortion budget=0.025
    method: plain_distortion
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: OutputError(window=128 decay=0.97 reach=12.0 share=0.05 squared=True
      by_value=True recent=8)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: few_probes budget=0.025
    method: few_probes
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: OutputError(window=32 decay=1 reach=12.0 share=0.05 squared=True by_value=True
      recent=8)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=2)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: no_recent budget=0.025
    method: no_recent
    variant: ''
    budget: 0.025
    bits: null
    budget_tokens: null
    weighting: OutputError(window=128 decay=0.97 reach=12.0 share=0.05 squared=True
      by_value=True recent=0)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=2)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.5 unit=None scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
environment:
  experiment: rdkv_plus_ablation
  arguments:
  - experiment=rdkv_plus_ablation
  - bench.lengths=2048
  - bench.samples=6
  - bench.new_tokens=44
  - bench.tasks=[niah_single_2,niah_single_3,niah_multikey_1,niah_multiquery]
  - model=smollm2_135m
  - out=results/rdkv_plus_ablation
  commit: cc6db90bdfb4
  device: cpu (1 threads)
  versions:
    rdkv: 0.1.0
    python: 3.11.7
    torch: 2.13.0+cpu
    transformers: 5.17.0
    triton: 3.7.1
    tokenizers: 0.23.3
    lm_eval: 0.4.13
    wonderwords: 3.0.1
