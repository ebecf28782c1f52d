# Quartet II: NVFP4 matmuls whose gradients have no bias. Forward, each block takes the better of two scales.
# Backward, both operands are rotated with fresh signs, and their scales are corrected and rounded at random.
# The first and the last layer, and all that is not a matmul, stay in float.
defaults:
  - fp8_recipe
  - _self_

default:
  matmuls: quartet2
