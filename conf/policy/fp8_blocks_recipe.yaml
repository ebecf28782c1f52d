# DeepSeek-V3's matmuls on e4m3: blocks of 128 for inputs and gradients, and of 128x128 for weights.
# The first and the last layer, and all that is not a matmul, stay in float.
defaults:
  - fp8_recipe
  - _self_

default:
  matmuls: fp8_blocks
