"""Exponents and powers of two, by way of a float's bits: exact, which `log2` and `pow` are not."""

import torch
from torch import Tensor

# The integer type of the same width, the mantissa's bits and the exponent's bias.
_FORMS = {torch.float32: (torch.int32, 23, 127), torch.float64: (torch.int64, 52, 1023)}


def exponent_of(size: Tensor) -> Tensor:
    """floor(log2) of a non-negative tensor. Zero and subnormals give one less than the smallest normal."""
    integers, man_bits, bias = _FORMS[size.dtype]
    return (size.view(integers) >> man_bits) - bias


def power_of_two(exponent: Tensor, dtype: torch.dtype) -> Tensor:
    """2^exponent, for exponents of normal numbers."""
    integers, man_bits, bias = _FORMS[dtype]
    return ((exponent.to(integers) + bias) << man_bits).view(dtype)


def largest_exponent(dtype: torch.dtype) -> int:
    """The exponent of the largest finite number."""
    return _FORMS[dtype][2]
