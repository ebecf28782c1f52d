"""The random Hadamard transform of `portable/hadamard.py`, in registers."""

import triton.language as tl

from qgrad.kernels.triton.device.random import random_words
from qgrad.kernels.triton.runtime import device_function


@device_function
def transformed(
    x: tl.tensor, key: tl.tensor, place: tl.tensor, FASTER: tl.constexpr, STAGES: tl.constexpr, GAIN: tl.constexpr
) -> tl.tensor:
    """Each run of 2^STAGES values, which lie FASTER apart in the flattened `x`. `place` is each one's in its run."""
    x = x * tl.where(random_words(key, place) >> 31 != 0, -GAIN, GAIN)
    for stage in tl.static_range(STAGES):
        pairs = tl.reshape(x, (x.numel // (FASTER << (stage + 1)), 2, FASTER << stage))
        a, b = tl.split(tl.permute(pairs, (0, 2, 1)))
        x = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), x.shape)
    return x
