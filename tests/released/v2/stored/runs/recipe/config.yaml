seed: 0
imports: []
saved: null
model:
  kind: mlp
  hidden:
  - 6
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
    weight: null
    bias: null
    input: null
    output: null
    matmuls: fp8
    accumulate: null
    chunk: null
    bias_in_sum: false
  rules:
    high_precision:
      index:
      - 0
      - -1
      optional: true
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
  packed: false
  fused: false
  use_coded_buffers: false
  groups: {}
buffers:
  default: null
vars: {}
codecs:
  policy:
    default:
      matmuls:
        output:
          input:
            name: e4m3@tensor
            bits: 8
            fields:
              kind: minifloat
              rounding: nearest
              random_bits: null
              scale: tensor
              scale_rule: float32
              keep_positive: false
              exp_bits: 4
              man_bits: 3
              bias: 7
              subnormals: true
              specials: nan
              overflow: saturate
          weight:
            name: e4m3@tensor
            bits: 8
            fields:
              kind: minifloat
              rounding: nearest
              random_bits: null
              scale: tensor
              scale_rule: float32
              keep_positive: false
              exp_bits: 4
              man_bits: 3
              bias: 7
              subnormals: true
              specials: nan
              overflow: saturate
        input_grad:
          grad:
            name: e5m2@tensor
            bits: 8
            fields:
              kind: minifloat
              rounding: nearest
              random_bits: null
              scale: tensor
              scale_rule: float32
              keep_positive: false
              exp_bits: 5
              man_bits: 2
              bias: 15
              subnormals: true
              specials: ieee
              overflow: saturate
          weight:
            name: e4m3@tensor
            bits: 8
            fields:
              kind: minifloat
              rounding: nearest
              random_bits: null
              scale: tensor
              scale_rule: float32
              keep_positive: false
              exp_bits: 4
              man_bits: 3
              bias: 7
              subnormals: true
              specials: nan
              overflow: saturate
        weight_grad:
          grad:
            name: e5m2@tensor
            bits: 8
            fields:
              kind: minifloat
              rounding: nearest
              random_bits: null
              scale: tensor
              scale_rule: float32
              keep_positive: false
              exp_bits: 5
              man_bits: 2
              bias: 15
              subnormals: true
              specials: ieee
              overflow: saturate
          input:
            name: e4m3@tensor
            bits: 8
            fields:
              kind: minifloat
              rounding: nearest
              random_bits: null
              scale: tensor
              scale_rule: float32
              keep_positive: false
              exp_bits: 4
              man_bits: 3
              bias: 7
              subnormals: true
              specials: nan
              overflow: saturate
