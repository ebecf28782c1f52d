"""A scaled codec whose range is fixed from outside, as an observer fixes it."""

from torch import Tensor

from qgrad.codecs.base import Codec
from qgrad.codecs.element import ElementCodec
from qgrad.codecs.packed import Packed
from qgrad.kernels import dispatch
from qgrad.kernels.layout import Grouping
from qgrad.kernels.random import Key


def takes_a_range(codec: Codec | None) -> bool:
    """Whether `codec` has one scale per tensor or channel that follows from a range."""
    return isinstance(codec, ElementCodec) and codec.scale in ("tensor", "channel")


class Ranged(Codec):
    """`codec` with scales from `reach`, a (2, groups) tensor of how far values go under zero and over it."""

    def __init__(self, codec: ElementCodec, reach: Tensor) -> None:
        self.codec, self.reach = codec, reach

    def _scaling(self, x: Tensor, axis: int | None) -> tuple[Grouping | None, Tensor]:
        """The grouping of `x`, which must have as many groups as the range, and the range."""
        grouping = self.codec.grouping_of(x.shape, axis)
        if grouping is not None and x.numel() and (total := grouping.total(x.shape)) != self.reach.shape[1]:
            raise ValueError(f"The range was observed on {self.reach.shape[1]} channels; this tensor has {total}.")
        return grouping, self.reach.to(x.device)

    def round_trip(self, x: Tensor, key: Key, axis: int | None) -> Tensor:
        return dispatch.round_values(x, self.codec.element(x.dtype), key, *self._scaling(x, axis))

    def clipped(self, x: Tensor, axis: int | None = None) -> Tensor:
        return dispatch.find_clipped(x, self.codec.element(x.dtype), *self._scaling(x, axis))

    def round_and_find_clipped(self, x: Tensor, key: Key = None, axis: int | None = None) -> tuple[Tensor, Tensor]:
        self._check(x, key)
        return dispatch.round_and_find_clipped(x, self.codec.element(x.dtype), key, *self._scaling(x, axis))

    def size_bits(self, x: Tensor, axis: int | None = None) -> int:
        return self.codec.size_bits(x, axis)

    def encode(self, x: Tensor, key: Key = None, axis: int | None = None) -> Packed:
        # The scales are stored, so the plain codec can decode it.
        data, invalid = dispatch.encode(x, self.codec.element(x.dtype), key, *self._scaling(x, axis))
        return Packed(self.codec, data, tuple(x.shape), x.dtype, axis, invalid)

    def __str__(self) -> str:
        return str(self.codec)
