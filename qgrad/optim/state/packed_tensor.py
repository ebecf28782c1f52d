"""An optimizer's tensor between steps, as packed bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qgrad.codecs import Codec, Packed
from qgrad.codecs.serialization import packed_from, record_of
from qgrad.common.sharding import is_sharded, sharded_like, whole


@dataclass(frozen=True)
class PackedTensor:
    """A `Packed`, and what else it takes to get the simulated tensor back.

    Attributes:
        shape: Before any flattening. A complex tensor has a last axis of two.
        nonneg: Decode negative values as zero, since the tensor had none.
    """

    packed: Packed
    shape: tuple[int, ...]
    is_complex: bool = False
    nonneg: bool | Tensor = False

    @classmethod
    def of_bytes(cls, codec: Codec, data: Tensor, shape: Sequence[int], invalid: bool | Tensor) -> "PackedTensor":
        """A float32 tensor of `shape` that a kernel has packed, with blocks over its flat form."""
        coded_shape = (math.prod(shape),) if codec.grouping == "block" else tuple(shape)
        return cls(Packed(codec, data, coded_shape, torch.float32, None, invalid), tuple(shape))

    def holds(self, codec: Codec | None, like: Tensor) -> bool:
        """Whether it is what `of_bytes` makes of a tensor with the shape and the device of `like`."""
        packed = self.packed
        is_plain = packed.dtype is torch.float32 and packed.axis is None and self.nonneg is False
        is_alike = self.shape == like.shape and type(packed.data) is Tensor and packed.data.device == like.device
        return is_plain and is_alike and (packed.codec is codec or packed.codec == codec)

    def decode(self, parameter: Tensor, out: Tensor | None = None) -> Tensor:
        """The values, on the device of `parameter` and, if they have its shape, in its memory layout."""
        values = (
            replace(self.packed, data=whole(self.packed.data).to(parameter.device), out=out).decode().view(self.shape)
        )
        if self.nonneg is not False:
            values = torch.where(torch.as_tensor(self.nonneg).to(values.device), values.clamp(min=0), values)
        values = torch.view_as_complex(values) if self.is_complex else values
        if is_sharded(self.packed.data):
            return sharded_like(values, parameter)
        if values.shape == parameter.shape and not parameter.is_contiguous():  # fused optimizers insist on it
            return torch.empty_like(parameter, dtype=values.dtype).copy_(values)
        return values

    def record(self) -> dict[str, Any]:
        """All but the bytes, as plain data."""
        return record_of(self.packed) | {
            "held_shape": list(self.shape),
            "is_complex": self.is_complex,
            "nonneg": bool(self.nonneg),
        }

    @classmethod
    def restore(cls, record: dict[str, Any], data: Tensor, known: list[Codec]) -> "PackedTensor":
        """From a `record` and the bytes. Raises ValueError if they do not fit together."""
        packed = packed_from(record, data.clone(), known)
        replace(packed, data=whole(data)).decode()
        return cls(packed, tuple(record["held_shape"]), record["is_complex"], record["nonneg"])
