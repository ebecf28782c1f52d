seed: 0
imports: []
saved: null
model:
  kind: mlp
  hidden:
  - 6
  dropout: 0.0
data:
  kind: digits
  val_share: 0.1
  limit: 128
  normalize: true
optimizer:
  kind: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  amsgrad: false
  fused: false
scheduler:
  kind: cosine
  final: 0.0
  warmup_steps: 0
method:
  kind: train
  checkpoint: null
  refit_preprocessing: false
logger:
  kind: none
trainer:
  epochs: 3
  max_steps: null
  batch_size: 32
  accumulate: 1
  reduction: mean
  clip_norm: null
  loss_scale: 1.0
  average_from: null
  average_every: 1
  average_decay: null
  measure_every: 5
  compare_every: 0
  validate_every: null
  checkpoint_every: null
  checkpoint_minutes: 5.0
  resume: null
  save_packed: false
  export_integers: false
  keep: auto
  device: cpu
  threads: null
  workers: 0
  compile: false
  tf32: false
  autocast: null
  deterministic: true
  dtype: null
exchange:
  codec: null
  error_feedback: true
objectives: []
planned_for: []
quantizer:
  zero_clipped_grad: auto
  estimator: null
  forward: null
  backward: null
policy:
  default:
    weight: forward
    bias: forward
    input: null
    output: both
    matmuls: null
    accumulate: null
    chunk: null
    bias_in_sum: false
  rules: {}
  replace: {}
  fold_bn: false
  integer_inference: false
  power_of_two: false
  pack_frozen: false
  loss: null
  schedule: {}
updates:
  weights: null
  grads: null
  accumulator: null
  grad_scale: 1.0
  packed: true
  fused: true
  use_coded_buffers: false
  groups: {}
buffers:
  default: dyn8
  second_moments: udyn8:sr
vars: {}
codecs:
  buffers:
    default:
      name: dyn8
      bits: 8.125
      fields:
        kind: codebook
        rounding: nearest
        random_bits: null
        scale: 256
        scale_rule: float32
        keep_positive: false
        values: dyn8
    second_moments:
      name: udyn8:sr
      bits: 8.125
      fields:
        kind: codebook
        rounding: stochastic
        random_bits: null
        scale: 256
        scale_rule: float32
        keep_positive: true
        values: udyn8
