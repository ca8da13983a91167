format_version: 1
budget: 0.025
budget_tokens: 128
bits: null
accounting: stored
question: seen
backend: auto
methods:
- full
- snapkv
- adakv
- think
- snap_zip
- rdkv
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
  _target_: rdkv.bench.longbench.LongBench
  tasks: null
  lengths: 2048
  samples: 4
  path: null
  new_tokens:
    gov_report: 96
    qmsum: 96
    multi_news: 96
  chat_template: null
resolved:
  dtype: torch.float32
  backend: torch
  weights: 3334e3f7eff0fc73
  data: ff18afde5f7246be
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
  - cell: snapkv budget_tokens=128
    method: snapkv
    variant: ''
    budget: null
    bits: null
    budget_tokens: 128
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: adakv budget_tokens=128
    method: adakv
    variant: ''
    budget: null
    bits: null
    budget_tokens: 128
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=layer safeguard=0.2
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: think budget_tokens=128
    method: think
    variant: ''
    budget: null
    bits: null
    budget_tokens: 128
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.375 unit=None scope=None safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: snap_zip budget_tokens=128
    method: snap_zip
    variant: ''
    budget: null
    bits: null
    budget_tokens: 128
    weighting: SnapKV(window=32 pool=5)
    distortion: Fixed(beta=4.0)
    allocator: Tiered(widths=(0,2,4) key_share=0.5 unit=None scope=None safeguard=0.0
      separate=True bounded=False top_share=0.6)
    quantizer: ZipCache(tail=0)
  - cell: rdkv budget_tokens=128
    method: rdkv
    variant: ''
    budget: null
    bits: null
    budget_tokens: 128
    weighting: AttentionMass(form=code window=32 pool=5)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4)
    allocator: WaterFilling(widths=(0,2,4,8,16) key_share=0.5 unit=None scope=None
      safeguard=0.0 separate=True bounded=False)
    quantizer: MinMax(tail=0)
environment:
  experiment: rdkv_table1
  arguments:
  - experiment=rdkv_table1
  - budget_tokens=128
  - bench.samples=4
  - bench.lengths=2048
  - bench.new_tokens={gov_report:96,qmsum:96,multi_news:96}
  - accounting=stored
  - model=smollm2_135m
  - out=results/rdkv_table1
  commit: e5ba181a1f0b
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
