# BitNet b1.58: ternary weights, and 8-bit inputs with a scale for each token. Gradients stay in float.
# The first and the last layer, and all that is not a matmul, stay in float.
defaults:
  - fp8_recipe
  - _self_

default:
  matmuls: bitnet
