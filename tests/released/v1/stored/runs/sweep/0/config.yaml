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
  kind: sgd
  lr: 0.02
  momentum: 0.9
  weight_decay: 0.0
  nesterov: false
scheduler:
  kind: none
method:
  kind: train
  checkpoint: null
logger:
  kind: none
trainer:
  epochs: 1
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
  validate_every: null
  checkpoint_every: null
  checkpoint_minutes: 5.0
  resume: null
  save_packed: false
  export_integers: false
  device: cpu
  threads: null
  workers: 0
  compile: false
exchange:
  codec: null
  error_feedback: true
objectives: []
quantizer:
  zero_clipped_grad: auto
  forward:
    kind: fixed_point
    int_bits: 4
    frac_bits: 12
    rounding: nearest
    random_bits: null
    scale: null
    scale_rule: float32
    keep_positive: false
    signed: true
    overflow: saturate
  backward:
    kind: fixed_point
    int_bits: 4
    frac_bits: 12
    rounding: stochastic
    random_bits: null
    scale: null
    scale_rule: float32
    keep_positive: false
    signed: true
    overflow: saturate
policy:
  default:
    weight: forward
    bias: forward
    input: null
    output: both
    matmuls: null
    accumulate: null
    chunk: null
  rules: {}
  replace: {}
  fold_bn: false
  loss: null
  schedule: {}
updates:
  weights: null
  grads: null
  accumulator: null
  grad_scale: 1.0
  packed: false
  groups: {}
buffers:
  default: null
vars: {}
codecs:
  quantizer:
    forward:
      name: q4.12
      bits: 16
      fields:
        kind: fixed_point
        rounding: nearest
        random_bits: null
        scale: null
        scale_rule: float32
        keep_positive: false
        int_bits: 4
        frac_bits: 12
        signed: true
        overflow: saturate
    backward:
      name: q4.12:sr
      bits: 16
      fields:
        kind: fixed_point
        rounding: stochastic
        random_bits: null
        scale: null
        scale_rule: float32
        keep_positive: false
        int_bits: 4
        frac_bits: 12
        signed: true
        overflow: saturate
