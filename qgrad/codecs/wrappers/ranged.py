"""A scaled codec whose range is fixed from outside, as an observer fixes it."""

from typing import TYPE_CHECKING

from torch import Tensor

from qgrad.codecs.base import Codec
from qgrad.codecs.packed import Packed
from qgrad.kernels import dispatch
from qgrad.kernels.formats import Element
from qgrad.kernels.layout import Grouping
from qgrad.kernels.random import Key

if TYPE_CHECKING:
    from qgrad.codecs.formats.element import KernelCodec


class Ranged(Codec):
    """`codec` with scales from `ends`, a (2, groups) tensor of how far values go under zero and over it.

    `ends` may also be the scales themselves, from `scales_for`.
    """

    def __init__(self, codec: "KernelCodec", ends: Tensor) -> None:
        self.codec, self.ends = codec, ends

    def _scaling(self, x: Tensor, axis: int | None) -> tuple[Grouping | None, Tensor]:
        """The grouping of `x`, which must have as many groups as the range, and the range."""
        grouping = self.codec.grouping_of(x.shape, axis)
        if grouping is not None and x.numel() and (total := grouping.total(x.shape)) != self.ends.shape[1]:
            observed = f"{self.ends.shape[1]} {self.codec.grouping or 'tensor'}s"
            raise ValueError(f"The range was observed on {observed}; this tensor has {total}.")
        return grouping, self.ends.to(x.device)

    def round_trip(self, x: Tensor, key: Key, axis: int | None) -> Tensor:
        return dispatch.round_values(x, self.codec.element(x.dtype), key, *self._scaling(x, axis))

    def clipped(self, x: Tensor, axis: int | None = None) -> Tensor:
        return dispatch.find_clipped(x, self.codec.element(x.dtype), *self._scaling(x, axis))

    def round_and_find_clipped(self, x: Tensor, key: Key = None, axis: int | None = None) -> tuple[Tensor, Tensor]:
        self._check(x, key)
        return dispatch.round_and_find_clipped(x, self.codec.element(x.dtype), key, *self._scaling(x, axis))

    def _on_kernels(self, x: Tensor, axis: int | None) -> tuple[Element, Grouping | None, Tensor | None]:
        return self.codec.element(x.dtype), *self._scaling(x, axis)

    def size_bits(self, x: Tensor, axis: int | None = None) -> int:
        return self.codec.size_bits(x, axis)

    def encode(self, x: Tensor, key: Key = None, axis: int | None = None) -> Packed:
        # The scales are stored, so the plain codec can decode it.
        data, invalid = self.codec.pack_under(x, key, *self._scaling(x, axis))
        return Packed(self.codec, data, tuple(x.shape), x.dtype, axis, invalid)

    def spacing(self, x: Tensor, axis: int | None = None) -> tuple[Tensor, Tensor]:
        return self.codec.spacing_under(x, *self._scaling(x, axis))

    def rounding_to_nearest(self) -> Codec:
        return self.codec.rounding_to_nearest().with_range(self.ends)

    @property
    def grouping(self) -> str | None:
        return self.codec.grouping

    @property
    def has_fixed_range(self) -> bool:
        return False  # an observed or delayed range follows the loss scale

    @property
    def value_range(self) -> tuple[float, float] | None:
        return self.codec.value_range

    def __str__(self) -> str:
        return str(self.codec)
