"""Rounding to whole numbers, which every element format is built on."""

import torch
from torch import Tensor

from qgrad.kernels.formats import Element, Smaq
from qgrad.kernels.random import Noise


def round_magnitude(size: Tensor, x: Tensor, element: Element | Smaq, noise: Noise) -> Tensor:
    """Round `size`, a multiple of |x|, as the element's mode would round it with the sign of `x`."""
    if element.rounding == "nearest":
        return size.round()
    whole = size.floor()
    if element.rounding == "toward_zero":
        return whole
    # Comparing the exact remainder, rather than adding noise to the value, loses no bits.
    rest = size - whole
    if element.rounding == "stochastic":
        away = rest >= noise.thresholds(size, element.random_bits)
    elif element.rounding == "nearest_away":
        away = rest >= 0.5
    elif element.rounding == "nearest_up":
        away = (rest > 0.5) | ((rest == 0.5) & (x > 0))
    else:
        outward = x < 0 if element.rounding == "floor" else x > 0
        away = outward & ((rest > 0) | (size == 0))  # the multiple of a tiny x may have underflowed
    return torch.where(away, whole + 1, whole)
