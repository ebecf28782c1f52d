"""Counter-based random bits."""

import triton.language as tl

from qgrad.kernels.triton.device.numbers import floats, integer, number
from qgrad.kernels.triton.runtime import device_function


@device_function
def _hash(x: tl.tensor, salt: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    return (x ^ (x >> 15) ^ salt) * 0x735A2D97


@device_function
def scramble(x: tl.tensor, salt: tl.tensor) -> tl.tensor:
    """A one-to-one mix of 32 bits."""
    x = _hash(x, salt)
    return x ^ (x >> 15)


@device_function
def read_key(key: tl.tensor, key_at: tl.tensor) -> tl.tensor:
    """The int64 of `runtime.key_arguments`."""
    if key_at is None:
        return tl.full((), 0, tl.int64) + key  # the interpreter would cast keys from 2^31 to 2^32 as int32s
    else:
        return tl.load(key_at)


@device_function
def random_words(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """A uint32 for each logical index."""
    low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    offset = scramble(low ^ 0x9E3779B9, scramble(high, 0x85EBCA6B))
    salt = scramble(high ^ offset, 0xC2B2AE35)
    if index.dtype == tl.int64:
        salt = salt + (index >> 32).to(tl.uint32) * 0x27D4EB2F
    return _hash(index.to(tl.uint32) + offset, salt)


@device_function
def thresholds(key: tl.tensor, index: tl.tensor, record: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """What the fractional part must reach to round away from zero. Other modes get a number that they do not use."""
    bias = number(record, "random_bias")
    if ROUNDING == "stochastic":
        fraction = (random_words(key, index) >> 9).to(tl.int32) & integer(record, "random_mask")
        return floats(fraction | 0x3F800000).to(bias.dtype) - bias
    else:
        return bias
