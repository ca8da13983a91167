format_version: 1
budget: 0.025
budget_tokens: null
bits:
- 3.5
- 4
- 4.5
- 5
accounting: payload
question: seen
backend: auto
methods:
- full
- label: uniform
  method: turboquant
- label: gradient
  method: ratequant
- label: activation
  method: ratequant
  weighting: activation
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
  _target_: rdkv.bench.likelihood.Wikitext
  tasks:
  - wikitext2
  path: null
  lengths:
  - 2048
  samples: 16
  stride: null
  scored: 256
resolved:
  dtype: torch.float32
  backend: torch
  weights: 3334e3f7eff0fc73
  data: 9dae3d63a0b39177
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
  - cell: uniform bits=3.5
    method: uniform
    variant: ''
    budget: null
    bits: 3.5
    budget_tokens: null
    weighting: Constant()
    distortion: Fixed(beta=4.0)
    allocator: Uniform(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=None safeguard=0.0
      separate=False bounded=False)
    quantizer: TurboQuant(tail=0)
  - cell: uniform bits=4
    method: uniform
    variant: ''
    budget: null
    bits: 4
    budget_tokens: null
    weighting: Constant()
    distortion: Fixed(beta=4.0)
    allocator: Uniform(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=None safeguard=0.0
      separate=False bounded=False)
    quantizer: TurboQuant(tail=0)
  - cell: uniform bits=4.5
    method: uniform
    variant: ''
    budget: null
    bits: 4.5
    budget_tokens: null
    weighting: Constant()
    distortion: Fixed(beta=4.0)
    allocator: Uniform(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=None safeguard=0.0
      separate=False bounded=False)
    quantizer: TurboQuant(tail=0)
  - cell: uniform bits=5
    method: uniform
    variant: ''
    budget: null
    bits: 5
    budget_tokens: null
    weighting: Constant()
    distortion: Fixed(beta=4.0)
    allocator: Uniform(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=None safeguard=0.0
      separate=False bounded=False)
    quantizer: TurboQuant(tail=0)
  - cell: gradient bits=3.5
    method: gradient
    variant: ''
    budget: null
    bits: 3.5
    budget_tokens: null
    weighting: Gradient(norm=l2 energy=side)
    distortion: Calibrated(form=exponential source=profile tokens=512 every=4)
    allocator: Greedy(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=None safeguard=0.0
      separate=True bounded=True)
    quantizer: TurboQuant(tail=0)
  - cell: gradient bits=4
    method: gradient
    variant: ''
    budget: null
    bits: 4
    budget_tokens: null
    weighting: Gradient(norm=l2 energy=side)
    distortion: Calibrated(form=exponential source=profile tokens=512 every=4)
    allocator: Greedy(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=None safeguard=0.0
      separate=True bounded=True)
    quantizer: TurboQuant(tail=0)
  - cell: gradient bits=4.5
    method: gradient
    variant: ''
    budget: null
    bits: 4.5
    budget_tokens: null
    weighting: Gradient(norm=l2 energy=side)
    distortion: Calibrated(form=exponential source=profile tokens=512 every=4)
    allocator: Greedy(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=None safeguard=0.0
      separate=True bounded=True)
    quantizer: TurboQuant(tail=0)
  - cell: gradient bits=5
    method: gradient
    variant: ''
    budget: null
    bits: 5
    budget_tokens: null
    weighting: Gradient(norm=l2 energy=side)
    distortion: Calibrated(form=exponential source=profile tokens=512 every=4)
    allocator: Greedy(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=None safeguard=0.0
      separate=True bounded=True)
    quantizer: TurboQuant(tail=0)
  - cell: activation bits=3.5
    method: activation
    variant: ''
    budget: null
    bits: 3.5
    budget_tokens: null
    weighting: Activation()
    distortion: Calibrated(form=exponential source=profile tokens=512 every=4)
    allocator: Greedy(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=model safeguard=0.0
      separate=True bounded=True)
    quantizer: TurboQuant(tail=0)
  - cell: activation bits=4
    method: activation
    variant: ''
    budget: null
    bits: 4
    budget_tokens: null
    weighting: Activation()
    distortion: Calibrated(form=exponential source=profile tokens=512 every=4)
    allocator: Greedy(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=model safeguard=0.0
      separate=True bounded=True)
    quantizer: TurboQuant(tail=0)
  - cell: activation bits=4.5
    method: activation
    variant: ''
    budget: null
    bits: 4.5
    budget_tokens: null
    weighting: Activation()
    distortion: Calibrated(form=exponential source=profile tokens=512 every=4)
    allocator: Greedy(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=model safeguard=0.0
      separate=True bounded=True)
    quantizer: TurboQuant(tail=0)
  - cell: activation bits=5
    method: activation
    variant: ''
    budget: null
    bits: 5
    budget_tokens: null
    weighting: Activation()
    distortion: Calibrated(form=exponential source=profile tokens=512 every=4)
    allocator: Greedy(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=model safeguard=0.0
      separate=True bounded=True)
    quantizer: TurboQuant(tail=0)
environment:
  experiment: ratequant_table17
  arguments:
  - experiment=ratequant_table17
  - bench.samples=16
  - bench.stride=null
  - model=smollm2_135m
  - out=results/ratequant_table17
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
