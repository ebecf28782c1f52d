"""The interface of every codec."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from qgrad import registry
from qgrad.codecs.names import spelling
from qgrad.codecs.packed import Packed
from qgrad.kernels.formats import Element
from qgrad.kernels.layout import Grouping
from qgrad.kernels.random import Key

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
FLOAT_BITS = 32


class Codec:
    """A frozen description of a lossy code. Calling it makes the round trip.

    A subclass is a frozen dataclass that defines `round_trip` and `size_bits`. To really save
    memory it also defines `pack` and `unpack`. All else that qgrad asks of a codec is declared here, each with the
    default that is safe for a codec of which nothing is known.
    """

    def __call__(self, x: Tensor, key: Key = None, axis: int | None = None) -> Tensor:
        """Return `x` as it would be decoded: a new tensor of the same shape, dtype and device.

        `key` fixes the random bits; without one it is drawn from torch's global generator. `axis` is the
        axis that blocks run along (by default the last) or that counts channels (by default the first).
        """
        self._check(x, key)
        return self.round_trip(x, key, axis)

    def encode(self, x: Tensor, key: Key = None, axis: int | None = None) -> Packed:
        """Pack `x`. Its `decode()` equals the round trip under the same key or seed."""
        self._check(x, key)
        data, invalid = self.pack(x, key, axis)
        return Packed(self, data, tuple(x.shape), x.dtype, axis, invalid)

    def round_trip(self, x: Tensor, key: Key, axis: int | None) -> Tensor:
        """The decoded values of a checked tensor. It must neither change nor return `x`."""
        raise NotImplementedError(f"{type(self).__name__} must define round_trip(x, key, axis).")

    def size_bits(self, x: Tensor, axis: int | None = None) -> int | Tensor:
        """The bits that the code of `x` takes, with scales and headers."""
        raise NotImplementedError(f"{type(self).__name__} must define size_bits(x, axis).")

    def pack(self, x: Tensor, key: Key, axis: int | None) -> tuple[Tensor, bool | Tensor]:
        """The bytes of a checked tensor, and `Packed.invalid`. By default, the round trip at its full width."""
        return self.round_trip(x, key, axis).contiguous().flatten().view(torch.uint8), False

    def unpack(self, packed: Packed) -> Tensor:
        """A new tensor with the values that `pack` stored."""
        packed.expect(math.prod(packed.shape) * packed.dtype.itemsize)
        return packed.data.clone().view(packed.dtype).view(packed.shape)

    def _decoder(self, packed: Packed) -> Callable[[], Tensor]:
        """`packed.decode`, for one who calls it again and again. A codec may do its checks now."""
        return packed.decode

    def clipped(self, x: Tensor, axis: int | None = None) -> Tensor:
        """A mask of the values of `x` that lie outside the code's range."""
        return torch.zeros_like(x, dtype=torch.bool)

    def round_and_find_clipped(self, x: Tensor, key: Key = None, axis: int | None = None) -> tuple[Tensor, Tensor]:
        """The round trip and `clipped`. A codec may have a way to get both from one pass."""
        return self(x, key, axis), self.clipped(x, axis)

    def overwrite(self, x: Tensor, key: Key = None, axis: int | None = None) -> None:
        """Make the round trip in place."""
        x.detach().copy_(self(x, key, axis))

    @property
    def idempotent(self) -> bool:
        """Whether a second round trip is sure to change nothing."""
        return False

    @property
    def keeps_sign(self) -> bool:
        """Whether non-negative values are sure to decode non-negative."""
        return False

    @property
    def grouping(self) -> str | None:
        """What shares a scale, if the axis matters to that: "channel", "token" or "block"."""
        return None

    @property
    def takes_an_axis(self) -> bool:
        """Whether it is told the `axis`. If not, a matmul's operand is turned so that the summed axis is the last."""
        return True

    @property
    def bits_per_value(self) -> float | None:
        """The bits of one value with its share of block scales, or None if they depend on the data."""
        return None

    @property
    def bits_per_code(self) -> float | None:
        """Those without the scales, which is what a multiplier takes."""
        return self.bits_per_value

    @property
    def can_pack(self) -> bool:
        """Whether `encode` holds less than the round trip at full width."""
        return type(self).pack is not Codec.pack

    @property
    def may_draw_random_bits(self) -> bool:
        """Whether the result may depend on the key."""
        return True

    def rounding_to_nearest(self) -> "Codec":
        """The same code for values that are on its grid already, which must not be rounded at random again."""
        return self

    @property
    def may_zero_positives(self) -> bool:
        """Whether it may round a value as small as a squared gradient to zero, which ruins a second moment."""
        return True

    def keeping_positives(self) -> "Codec":
        """A variant that never does, if there is one; otherwise this codec."""
        return self

    @property
    def has_fixed_range(self) -> bool:
        """Whether a smaller tensor has fewer `clipped` values, so that a dynamic loss scale must avoid them."""
        return True

    @property
    def overflows_to_infinity(self) -> bool:
        """Whether a value beyond the range comes out not finite, rather than saturated."""
        return False

    @property
    def significant_bits(self) -> int | None:
        """Those of its finest value, if that is known."""
        return None

    @property
    def value_range(self) -> tuple[float, float] | None:
        """Its smallest positive and its largest value before any scale, if those are known. Plots draw them in."""
        return None

    @property
    def fixed_point_step(self) -> float | None:
        """The step, if this is fixed point without a scale."""
        return None

    @property
    def has_integer_codes(self) -> bool:
        """Whether it is one of qgrad's formats whose values are integers times a scale, as `export_integers` needs."""
        return False

    @property
    def has_element_format(self) -> bool:
        """Whether it is one of qgrad's formats that round each value alone once the scales are known, as GPTQ needs."""
        return False

    @property
    def can_hold_sums(self) -> bool:
        """Whether it is one of qgrad's formats that the narrow accumulator runs in."""
        return False

    @property
    def undoes_batch_norm(self) -> bool:
        """Whether a BatchNorm's output is to be coded with the layer's gain and shift undone."""
        return False

    @property
    def takes_a_range(self) -> bool:
        """Whether it is one of qgrad's formats whose scales follow from a range, so that `with_range` can fix them."""
        return False

    def with_range(self, ends: Tensor) -> "Codec":
        """This code with its scales fixed: `ends` is how far each group goes under zero (row 0) and over it (row 1).

        One of qgrad's scaled formats also takes what its `scales_for` returns.
        """
        raise NotImplementedError(f"{self} takes no range.")

    @property
    def shares_statistics(self) -> bool:
        """Whether one value's result may depend on any other's in the tensor, whatever its `grouping`."""
        return False

    def in_squares(self) -> "Codec | None":
        """This block code with one scale for each square of the last two axes, if it can do that."""
        return None

    @property
    def local_format(self) -> tuple[Element, int] | None:
        """Its float32 format and block length, or 0, if it is one of qgrad's whose scales are local to a block."""
        return None

    @property
    def tells_clipped(self) -> bool:
        """Whether it defines `clipped`."""
        return type(self).clipped is not Codec.clipped

    @property
    def has_spacing(self) -> bool:
        """Whether it defines `spacing`."""
        return type(self).spacing is not Codec.spacing

    def spacing(self, x: Tensor, axis: int | None = None) -> tuple[Tensor, Tensor]:
        """For each value, the step between the codes around it, and the distance from the lowest code to the highest.

        Both broadcast to `x`. The estimators `trust` and `ewgs` need them.
        """
        raise NotImplementedError(f"{self} does not know its steps.")

    @property
    def is_differentiable(self) -> bool:
        """Whether autograd may be able to follow `as_written`."""
        return True

    def as_written(self, x: Tensor, axis: int | None = None) -> Tensor:
        """The round trip with whatever gradient its own code gives it, for the estimator `autograd`."""
        return self.round_trip(x, None, axis)

    @property
    def learnable_module(self) -> nn.Module | None:
        """The module that it runs, whose parameters the estimator `autograd` trains."""
        return None

    def fields(self) -> dict[str, Any]:
        """The kind and fields, as plain data that `qgrad.codec` turns back into this codec."""
        own = {name: list(value) if isinstance(value, tuple) else value for name, value in self._own_fields().items()}
        return {"kind": registry.name_of("codec", type(self)) or type(self).__name__} | own

    def __str__(self) -> str:
        """The short name, where there is one."""
        if "_name" not in vars(self):
            vars(self)["_name"] = spelling.short_name(self.fields()) or repr(self)
        return vars(self)["_name"]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not dataclasses.is_dataclass(self):
            return super().__reduce_ex__(protocol)
        # Only the fields, so that a pickle does not depend on how the kernels describe a format.
        return _construct, (type(self), self._own_fields())

    def _on_kernels(self, x: Tensor, axis: int | None) -> tuple[Element, Grouping | None, Tensor | None] | None:
        """The format, groups and range, if its round trip and `clipped` are just the kernels' under those."""
        return None

    def _own_fields(self) -> dict[str, Any]:
        own: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        return {field.name: getattr(self, field.name) for field in own if field.init}

    def _check(self, x: Tensor, key: Key) -> None:
        if not isinstance(x, Tensor) or x.dtype not in DTYPES:
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(
                f"{self} codes float16, bfloat16, float32 and float64 tensors, not {found}. Convert it "
                "first, with .float() or, if it is complex, torch.view_as_real."
            )
        if not is_dynamo_compiling() and (x.layout is not torch.strided or x.is_nested):  # it bans these in a backward
            raise TypeError(f"{self} codes dense tensors. Code the .values() of a sparse or nested one.")
        if key is None or isinstance(key, int):
            return
        if not isinstance(key, Tensor) or key.dtype is not torch.int64 or key.dim():
            raise TypeError(f"A key must be an int or a 0-d int64 tensor, not {key!r}.")


def _construct(cls: type[Codec], fields: dict[str, Any]) -> Codec:
    return cls(**fields)
