# Matmuls on e4m3 values and e5m2 gradients, each scaled by its own largest magnitude.
# The first and the last layer, and all that is not a matmul, stay in float.
defaults:
  - fp8_recipe
  - _self_

default:
  matmuls: fp8_current
