defaults:
  - _self_
  - model: smollm2_135m
  - bench: ruler
  - method: rdkv
  - weighting: null
  - distortion: null
  - allocator: null
  - quantizer: null
  - override hydra/help: rdkv
  - override hydra/job_logging: disabled

budget: 0.025 # the share kept of the prompt's cache at 16 bits
budget_tokens: null # or: 16-bit tokens for each head
bits: null # or: mean bits for each element
accounting: stored # stored: every byte counts; payload: codes only, as the papers count
question: seen # seen; or hidden, where the context is compressed before the question arrives
backend: auto # auto, triton or torch
methods: null # a list of presets, all run on one prefill
budgets: null # a list of shares, likewise
data_dir: ${oc.env:RDKV_DATA_DIR,null} # local benchmark data; null takes it from the Hub
out: null # the run's folder; null makes one under runs/, named for the configuration
seed: 42

model:
  _target_: rdkv.experiment.models.ModelSource
  tokenizer: null # null: the model's own, or one token a byte with random weights
  random_weights: false # build the shape alone, with no download, for timing
  dtype: auto # bfloat16 on a GPU, float32 on a CPU
  device: auto

# Options of the method's parts. Null keeps the value that the preset or the chosen part has.
weighting: { form: null, window: null, pool: null }
distortion: { beta: null, form: null, source: null, tokens: null }
allocator: { widths: null, key_share: null }
quantizer: {}

hydra:
  output_subdir: null
  run: { dir: . }
  sweep: { dir: runs/sweeps, subdir: . }
