format_version: 1
budget: 0.25
budget_tokens: null
bits: 4
accounting: payload
question: seen
backend: auto
methods: null
budgets: null
vary:
  weighting:
  - gradient
  - activation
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
  name: ratequant
bench:
  _target_: rdkv.bench.calibration.CalibrationReport
  length: 2048
resolved:
  dtype: torch.float32
  backend: torch
  weights: 3334e3f7eff0fc73
  data: cc27c02be4affa94
  cells:
  - cell: ratequant weighting=gradient bits=4
    method: ratequant
    variant: weighting=gradient
    budget: null
    bits: 4
    budget_tokens: null
    weighting: Gradient(norm=l2 energy=side)
    distortion: Calibrated(form=exponential source=profile tokens=512 every=4)
    allocator: Greedy(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=model safeguard=0.0
      separate=True bounded=True)
    quantizer: TurboQuant(tail=0)
  - cell: ratequant weighting=activation bits=4
    method: ratequant
    variant: weighting=activation
    budget: null
    bits: 4
    budget_tokens: null
    weighting: Activation()
    distortion: Calibrated(form=exponential source=profile tokens=512 every=4)
    allocator: Greedy(widths=(2,3,4,5,6,7,8) key_share=0.5 unit=head scope=model safeguard=0.0
      separate=True bounded=True)
    quantizer: TurboQuant(tail=0)
environment:
  experiment: ratequant_figure4
  arguments:
  - experiment=ratequant_figure4
  - model=smollm2_135m
  - out=results/ratequant_figure4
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
