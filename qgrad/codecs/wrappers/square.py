"""A block codec whose blocks are squares, so that a matrix and its transpose are coded alike."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qgrad.codecs.base import Codec
from qgrad.errors import check_whole
from qgrad.kernels import dispatch
from qgrad.kernels.layout import Grouping
from qgrad.kernels.random import Key
from qgrad.limits import LONGEST_TILE

if TYPE_CHECKING:
    from qgrad.codecs.formats.element import KernelCodec


class Square(Codec):
    """`codec`, whose block length is n, with one scale for each n by n tile of the last two axes."""

    def __init__(self, codec: "KernelCodec") -> None:
        assert isinstance(codec.scale, int)
        check_whole("the block length of a square", codec.scale, 1, LONGEST_TILE)
        self.codec, self.side = codec, codec.scale

    def _grouping(self) -> Grouping:
        return Grouping(self.side, square=True)

    def round_trip(self, x: Tensor, key: Key, axis: int | None) -> Tensor:
        grouping = self._grouping()
        return dispatch.round_values(x, self.codec.element(x.dtype), key, grouping, self.codec.given_range(x, grouping))

    def clipped(self, x: Tensor, axis: int | None = None) -> Tensor:
        if not self.codec.takes_a_range:
            return torch.zeros_like(x, dtype=torch.bool)
        return dispatch.find_clipped(x, self.codec.element(x.dtype), self._grouping(), None)

    def size_bits(self, x: Tensor, axis: int | None = None) -> int:
        return sum(self.codec.element().section_bits(x.numel(), self._grouping().total(x.shape)))

    @property
    def has_fixed_range(self) -> bool:
        return False

    def __str__(self) -> str:
        return str(self.codec)
