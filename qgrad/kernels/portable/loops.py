"""The inner loops of SmaQ, S2FP8 and the mean magnitude, whose outer steps the native back end shares."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from qgrad.kernels.formats import Element, Smaq
from qgrad.kernels.random import Noise


class Loops(NamedTuple):
    """Each is the portable function of that name, or its native twin."""

    piece_length: Callable[[int], int]
    moments: Callable[[Tensor, bool], Tensor]
    unscaled_codes: Callable[[Tensor, Element, Noise], Tensor]
    pack_codes: Callable[[Tensor, int], Tensor]
    unpack_codes: Callable[[Tensor, int, int], Tensor]
    smaq_codes: Callable[[Tensor, Smaq, Tensor, Noise], Tensor]
    smaq_values: Callable[[Tensor, Smaq, Tensor], Tensor]
    smaq_rounded: Callable[[Tensor, Smaq, Tensor, Noise], Tensor]
