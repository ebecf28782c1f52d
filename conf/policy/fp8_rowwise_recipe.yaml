# Matmuls on e4m3, with one power of two as the scale of all that enters a sum, as in torchao.
# The first and the last layer, and all that is not a matmul, stay in float.
defaults:
  - fp8_recipe
  - _self_

default:
  matmuls: fp8_rowwise
