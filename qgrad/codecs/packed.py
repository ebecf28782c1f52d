"""A tensor in its packed form."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qgrad.kernels import dispatch

if TYPE_CHECKING:
    from qgrad.codecs.base import Codec


@dataclass(frozen=True, eq=False)
class Packed:
    """What `Codec.encode` returns.

    Attributes:
        data: The bytes: headers, scales and bit-packed codes, on the device of the original.
        invalid: Set if the original held a NaN, or overflowed to an infinity, that the code has no room for.
            It then decodes to all NaN, so that divergence is never hidden.
        out: Internal. Float32 CPU memory, one value each, that `decode` may use instead of fresh memory.
    """

    codec: "Codec"
    data: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int | None = None
    invalid: bool | Tensor = False
    out: Tensor | None = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        """The memory that the code takes."""
        return self.data.numel()

    def decode(self) -> Tensor:
        """The values: those of the round trip under the same key. Raises ValueError if the parts do not fit."""
        if not isinstance(self.data, Tensor) or self.data.dtype is not torch.uint8 or self.data.dim() != 1:
            raise ValueError("The data of a Packed must be a 1-D uint8 tensor.")
        if not self.dtype.is_floating_point or any(size < 0 for size in self.shape):
            raise ValueError(f"A Packed cannot hold a {self.dtype} tensor of shape {tuple(self.shape)}.")
        values = self.codec.unpack(self)
        if isinstance(self.invalid, Tensor):
            return dispatch.mark_invalid(values, self.invalid.to(values.device))
        return values.fill_(math.nan) if self.invalid else values

    def expect(self, nbytes: int, or_more: bool = False) -> None:
        """For a codec's `unpack`: raise unless the data has this length."""
        if self.nbytes < nbytes or (self.nbytes > nbytes and not or_more):
            raise ValueError(
                f"A tensor of shape {tuple(self.shape)} takes {'at least ' * or_more}{nbytes} bytes in {self.codec}, "
                f"but this Packed has {self.nbytes}. It is truncated, or from another codec or shape."
            )
