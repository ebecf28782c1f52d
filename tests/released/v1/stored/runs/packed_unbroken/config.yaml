seed: 0
imports: []
saved: int8@64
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
logger:
  kind: none
trainer:
  epochs: 3
  max_steps: null
  batch_size: 32
  accumulate: 1
  reduction: mean
  clip_norm: 1.0
  loss_scale: dynamic
  average_from: 2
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
  forward: int8
  backward: e5m10
  observer: moving_average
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
  schedule:
    '2':
      backward: bf16
updates:
  weights: int8@channel
  grads: null
  accumulator: bf16:sr
  grad_scale: 1.0
  packed: true
  groups: {}
buffers:
  default: dyn8
  second_moments: udyn8:sr
vars: {}
codecs:
  quantizer:
    forward:
      name: int8
      bits: 8
      fields:
        kind: integer
        rounding: nearest
        random_bits: null
        scale: tensor
        scale_rule: float32
        keep_positive: false
        bits: 8
        signed: true
    backward:
      name: e5m10
      bits: 16
      fields:
        kind: minifloat
        rounding: nearest
        random_bits: null
        scale: null
        scale_rule: float32
        keep_positive: false
        exp_bits: 5
        man_bits: 10
        bias: 15
        subnormals: true
        specials: ieee
        overflow: saturate
  saved:
    name: int8@64
    bits: 8.5
    fields:
      kind: integer
      rounding: nearest
      random_bits: null
      scale: 64
      scale_rule: float32
      keep_positive: false
      bits: 8
      signed: true
  policy:
    schedule:
      '2':
        forward:
          name: int8
          bits: 8
          fields:
            kind: integer
            rounding: nearest
            random_bits: null
            scale: tensor
            scale_rule: float32
            keep_positive: false
            bits: 8
            signed: true
        backward:
          name: bf16
          bits: 16
          fields:
            kind: minifloat
            rounding: nearest
            random_bits: null
            scale: null
            scale_rule: float32
            keep_positive: false
            exp_bits: 8
            man_bits: 7
            bias: 127
            subnormals: true
            specials: ieee
            overflow: infinity
  updates:
    weights:
      name: int8@channel
      bits: 8
      fields:
        kind: integer
        rounding: nearest
        random_bits: null
        scale: channel
        scale_rule: float32
        keep_positive: false
        bits: 8
        signed: true
    accumulator:
      name: bf16:sr
      bits: 16
      fields:
        kind: minifloat
        rounding: stochastic
        random_bits: null
        scale: null
        scale_rule: float32
        keep_positive: false
        exp_bits: 8
        man_bits: 7
        bias: 127
        subnormals: true
        specials: ieee
        overflow: infinity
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
