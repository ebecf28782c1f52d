"""Values that look random but come from integer arithmetic, and so are the same under any torch."""

import math
import zlib

import torch


def noise(shape, seed, bits=12):
    """Multiples of 2^(1 - bits) in [-1, 1). At the default, float32 sums of a few thousand are exact in any order."""
    state, steps = zlib.crc32(str(seed).encode()), []
    for _ in range(math.prod(shape)):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        steps.append((state >> (64 - bits)) - 2 ** (bits - 1))
    return (torch.tensor(steps, dtype=torch.float64) / 2 ** (bits - 1)).float().view(shape)


@torch.no_grad()
def filled(model, seed):
    """`model`, with noise in place of its initial parameters."""
    for name, parameter in model.named_parameters():
        parameter.copy_(noise(parameter.shape, (seed, name)) / 2)
    return model
