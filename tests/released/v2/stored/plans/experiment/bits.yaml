# @package _global_
# Made by: qgrad plan model=mlp 'model.hidden=[6]' data.limit=128 trainer.batch_size=32 trainer.measure_every=5
# trainer.device=cpu trainer.epochs=1 logger=none --bits 8 -o plans/experiment/bits.yaml
# 8 bits a value.
defaults:
  - override /model: mlp
  - override /logger: none
  - override /quantizer: none
  - _self_

model: {hidden: [6]}
data: {limit: 128}
trainer: {epochs: 1, batch_size: 32, measure_every: 5, device: cpu}
quantizer: {forward: 'q4.12:sr', backward: 'q4.12:sr'}
buffers: {default: backward, second_moments: backward}

# The layers that were planned. Empty this list to run the plan on another model.
planned_for: [fc1 6x64, fc 10x6]

# A rule for each layer. `qgrad formats NAME` shows a format's range and step.
policy:
  default: {weight: null, bias: null}
  rules:
    fc1: {match: fc1, inherit: true, output: {forward: 'q2.6:sr', backward: 'q-5.13:sr', zero_clipped_grad: auto}}
    fc: {match: fc, inherit: true, output: {forward: 'q2.6:sr', backward: 'q-4.12:sr', zero_clipped_grad: auto}}

# A group for each parameter: how it is stored, its gradient, and the optimizer's buffers.
updates:
  weights: forward
  grads: backward
  groups:
    fc1_weight: {match: fc1.weight, weights: 'q-1.9:sr', grads: 'q0.8:sr', buffers: {momentum_buffer: 'q1.7:sr'}}
    fc1_bias: {match: fc1.bias, weights: 'q-2.10:sr', grads: 'q-2.10:sr', buffers: {momentum_buffer: 'q-1.9:sr'}}
    fc_weight: {match: fc.weight, weights: 'q0.8:sr', grads: 'q-1.9:sr', buffers: {momentum_buffer: 'q0.8:sr'}}
    fc_bias: {match: fc.bias, weights: 'q0.8:sr', grads: 'q-1.9:sr', buffers: {momentum_buffer: 'q0.8:sr'}}
