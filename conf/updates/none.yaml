# Float master weights and float gradients.
weights: null
grads: null
accumulator: null
grad_scale: 1.0
packed: false
fused: false
use_coded_buffers: false
groups: {}
