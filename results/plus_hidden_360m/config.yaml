format_version: 1
budget: 0.0625
budget_tokens: null
bits: null
new_budget_tokens: null
new_bits: null
accounting: stored
question: hidden
backend: auto
methods:
- full
- rdkv_plus
- method: kvzip
  budget: 0.125
budgets: null
vary: {}
data_dir: data
seed: 42
model:
  _target_: rdkv.experiment.models.ModelSource
  tokenizer: null
  random_weights: false
  dtype: bfloat16
  device: auto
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
  length: 512
  seed: 42
  micro_batch: 4
  dir: runs/profiles
method:
  _target_: rdkv.compress.preset
  name: rdkv
bench:
  _target_: rdkv.bench.ruler.Ruler
  tasks: null
  lengths: 4096
  samples: 10
  path: null
  new_tokens: 64
  chat_template: null
resolved:
  dtype: torch.bfloat16
  backend: torch
  weights: 614000a3858f65b7
  data: 296a5cbb64de4034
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
  - cell: rdkv_plus budget=0.0625
    method: rdkv_plus
    variant: ''
    budget: 0.0625
    bits: null
    budget_tokens: null
    weighting: Reread(statistic=norm)
    distortion: Calibrated(form=table source=prompt tokens=512 every=4 power=1)
    allocator: WaterFilling(widths=(0,2,4,8) key_share=0.55 unit=None scope=model
      safeguard=0.0 separate=True bounded=False)
    quantizer: MinMax(tail=0)
  - cell: kvzip budget=0.125
    method: kvzip
    variant: ''
    budget: 0.125
    bits: null
    budget_tokens: null
    weighting: Reread(statistic=peak)
    distortion: Fixed(beta=4.0)
    allocator: WaterFilling(widths=(0,16) key_share=0.5 unit=token scope=model safeguard=0.0
      separate=True bounded=False)
    quantizer: MinMax(tail=0)
environment:
  experiment: rdkv_plus_hidden
  arguments:
  - model.dtype=bfloat16
  - bench=ruler
  - bench.lengths=4096
  - bench.samples=10
  - bench.new_tokens=64
  - experiment=rdkv_plus_hidden
  - model=smollm2_360m
  - out=out/plus_hidden_360m
  - shards=10
  - shard=0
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
