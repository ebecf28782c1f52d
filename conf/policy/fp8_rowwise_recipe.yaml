# Matmuls on e4m3, with one scale for all that enters a sum.
# The first and the last layer, and all that is not a matmul, stay in float.
defaults:
  - fp8_recipe
  - _self_

default:
  matmuls: fp8_rowwise
