# @package _global_
# Made by: qgrad plan runs/float --budget 6 --formats int4,int8 -o plans/experiment/budget.yaml
# 4.14 bits a weight. Validation loss 2.2795, in float 2.2863.
# No mix of formats did better than int4 everywhere.
defaults:
  - override /model: mlp
  - override /method: eval
  - override /logger: none
  - override /quantizer: none
  - _self_

model: {hidden: [6]}
data: {limit: 128}
method: {checkpoint: runs/float}
trainer: {epochs: 1, batch_size: 32, measure_every: 5, device: cpu}

# The layers that were planned. Empty this list to run the plan on another model.
planned_for: [fc1 6x64, fc 10x6]

# A rule for each layer. `qgrad formats NAME` shows a format's range and step.
policy:
  default: {weight: null, bias: null, output: null}
  rules:
    fc1: {match: fc1, weight: int4}
    fc: {match: fc, weight: int4}
