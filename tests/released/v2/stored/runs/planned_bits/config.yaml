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
  refit_preprocessing: false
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
planned_for:
- fc1 6x64
- fc 10x6
quantizer:
  zero_clipped_grad: auto
  estimator: null
  forward: q4.12:sr
  backward: q4.12:sr
policy:
  default:
    weight: null
    bias: null
    input: null
    output: both
    matmuls: null
    accumulate: null
    chunk: null
    bias_in_sum: false
  rules:
    fc1:
      match: fc1
      inherit: true
      output:
        forward: q2.6:sr
        backward: q-5.13:sr
        zero_clipped_grad: auto
    fc:
      match: fc
      inherit: true
      output:
        forward: q2.6:sr
        backward: q-4.12:sr
        zero_clipped_grad: auto
  replace: {}
  fold_bn: false
  integer_inference: false
  power_of_two: false
  pack_frozen: false
  loss: null
  schedule: {}
updates:
  weights: forward
  grads: backward
  accumulator: null
  grad_scale: 1.0
  packed: false
  fused: false
  use_coded_buffers: false
  groups:
    fc1_weight:
      match: fc1.weight
      weights: q-1.9:sr
      grads: q0.8:sr
      buffers:
        momentum_buffer: q1.7:sr
    fc1_bias:
      match: fc1.bias
      weights: q-2.10:sr
      grads: q-2.10:sr
      buffers:
        momentum_buffer: q-1.9:sr
    fc_weight:
      match: fc.weight
      weights: q0.8:sr
      grads: q-1.9:sr
      buffers:
        momentum_buffer: q0.8:sr
    fc_bias:
      match: fc.bias
      weights: q0.8:sr
      grads: q-1.9:sr
      buffers:
        momentum_buffer: q0.8:sr
buffers:
  default: backward
  second_moments: backward
vars: {}
codecs:
  quantizer:
    forward:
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
  policy:
    rules:
      fc1:
        output:
          forward:
            name: q2.6:sr
            bits: 8
            fields:
              kind: fixed_point
              rounding: stochastic
              random_bits: null
              scale: null
              scale_rule: float32
              keep_positive: false
              int_bits: 2
              frac_bits: 6
              signed: true
              overflow: saturate
          backward:
            name: q-5.13:sr
            bits: 8
            fields:
              kind: fixed_point
              rounding: stochastic
              random_bits: null
              scale: null
              scale_rule: float32
              keep_positive: false
              int_bits: -5
              frac_bits: 13
              signed: true
              overflow: saturate
      fc:
        output:
          forward:
            name: q2.6:sr
            bits: 8
            fields:
              kind: fixed_point
              rounding: stochastic
              random_bits: null
              scale: null
              scale_rule: float32
              keep_positive: false
              int_bits: 2
              frac_bits: 6
              signed: true
              overflow: saturate
          backward:
            name: q-4.12:sr
            bits: 8
            fields:
              kind: fixed_point
              rounding: stochastic
              random_bits: null
              scale: null
              scale_rule: float32
              keep_positive: false
              int_bits: -4
              frac_bits: 12
              signed: true
              overflow: saturate
  updates:
    weights:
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
    grads:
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
    groups:
      fc1_weight:
        weights:
          name: q-1.9:sr
          bits: 8
          fields:
            kind: fixed_point
            rounding: stochastic
            random_bits: null
            scale: null
            scale_rule: float32
            keep_positive: false
            int_bits: -1
            frac_bits: 9
            signed: true
            overflow: saturate
        grads:
          name: q0.8:sr
          bits: 8
          fields:
            kind: fixed_point
            rounding: stochastic
            random_bits: null
            scale: null
            scale_rule: float32
            keep_positive: false
            int_bits: 0
            frac_bits: 8
            signed: true
            overflow: saturate
        buffers:
          momentum_buffer:
            name: q1.7:sr
            bits: 8
            fields:
              kind: fixed_point
              rounding: stochastic
              random_bits: null
              scale: null
              scale_rule: float32
              keep_positive: false
              int_bits: 1
              frac_bits: 7
              signed: true
              overflow: saturate
      fc1_bias:
        weights:
          name: q-2.10:sr
          bits: 8
          fields:
            kind: fixed_point
            rounding: stochastic
            random_bits: null
            scale: null
            scale_rule: float32
            keep_positive: false
            int_bits: -2
            frac_bits: 10
            signed: true
            overflow: saturate
        grads:
          name: q-2.10:sr
          bits: 8
          fields:
            kind: fixed_point
            rounding: stochastic
            random_bits: null
            scale: null
            scale_rule: float32
            keep_positive: false
            int_bits: -2
            frac_bits: 10
            signed: true
            overflow: saturate
        buffers:
          momentum_buffer:
            name: q-1.9:sr
            bits: 8
            fields:
              kind: fixed_point
              rounding: stochastic
              random_bits: null
              scale: null
              scale_rule: float32
              keep_positive: false
              int_bits: -1
              frac_bits: 9
              signed: true
              overflow: saturate
      fc_weight:
        weights:
          name: q0.8:sr
          bits: 8
          fields:
            kind: fixed_point
            rounding: stochastic
            random_bits: null
            scale: null
            scale_rule: float32
            keep_positive: false
            int_bits: 0
            frac_bits: 8
            signed: true
            overflow: saturate
        grads:
          name: q-1.9:sr
          bits: 8
          fields:
            kind: fixed_point
            rounding: stochastic
            random_bits: null
            scale: null
            scale_rule: float32
            keep_positive: false
            int_bits: -1
            frac_bits: 9
            signed: true
            overflow: saturate
        buffers:
          momentum_buffer:
            name: q0.8:sr
            bits: 8
            fields:
              kind: fixed_point
              rounding: stochastic
              random_bits: null
              scale: null
              scale_rule: float32
              keep_positive: false
              int_bits: 0
              frac_bits: 8
              signed: true
              overflow: saturate
      fc_bias:
        weights:
          name: q0.8:sr
          bits: 8
          fields:
            kind: fixed_point
            rounding: stochastic
            random_bits: null
            scale: null
            scale_rule: float32
            keep_positive: false
            int_bits: 0
            frac_bits: 8
            signed: true
            overflow: saturate
        grads:
          name: q-1.9:sr
          bits: 8
          fields:
            kind: fixed_point
            rounding: stochastic
            random_bits: null
            scale: null
            scale_rule: float32
            keep_positive: false
            int_bits: -1
            frac_bits: 9
            signed: true
            overflow: saturate
        buffers:
          momentum_buffer:
            name: q0.8:sr
            bits: 8
            fields:
              kind: fixed_point
              rounding: stochastic
              random_bits: null
              scale: null
              scale_rule: float32
              keep_positive: false
              int_bits: 0
              frac_bits: 8
              signed: true
              overflow: saturate
  buffers:
    default:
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
    second_moments:
      name: q4.12:sr:pos
      bits: 16
      fields:
        kind: fixed_point
        rounding: stochastic
        random_bits: null
        scale: null
        scale_rule: float32
        keep_positive: true
        int_bits: 4
        frac_bits: 12
        signed: true
        overflow: saturate
