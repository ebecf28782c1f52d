"""What the codecs that round each value onto a fixed set have in common: the scale."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qgrad.codecs.base import DTYPES, Codec
from qgrad.codecs.formats.limits import smallest_of_dtype
from qgrad.codecs.packed import Packed
from qgrad.codecs.wrappers.ranged import Ranged
from qgrad.codecs.wrappers.square import Square
from qgrad.errors import SettingError, check_choice, check_flag, check_whole
from qgrad.kernels import dispatch
from qgrad.kernels.formats import (
    FULL_RANDOM_BITS,
    ROUNDINGS,
    SMALLEST_E4M3,
    SMALLEST_NORMAL_E4M3,
    SMALLEST_SCALE,
    Element,
)
from qgrad.kernels.layout import Grouping
from qgrad.kernels.random import Key
from qgrad.limits import LONGEST_SPAN

Scale = str | int | None

SCALE_RULES = ("float32", "pow2_floor", "pow2_ceil", "two_level", "two_level_normal")
_CODING_METHODS = {
    *("__call__", "round_trip", "overwrite", "encode", "pack", "unpack", "size_bits"),
    *("clipped", "round_and_find_clipped", "grouping_of", "given_range"),
}


def is_as_built(codec: Codec) -> bool:
    """Whether no user's class overrides how it codes, so that a kernel which knows only the format can stand in."""
    return _has_only_our_methods(type(codec).__mro__)


@functools.cache
def _has_only_our_methods(bases: tuple[type, ...]) -> bool:
    owners = (next(base for base in bases if name in vars(base)) for name in _CODING_METHODS)
    return all(owner.__module__.startswith("qgrad.") for owner in owners)


@dataclass(frozen=True, kw_only=True)
class RoundingCodec(Codec):
    """A codec with a rounding mode.

    Args:
        rounding: nearest (ties to even), stochastic, nearest_away, toward_zero, floor or ceil.
        random_bits: How many random bits stochastic rounding takes, 1 to 23; by default all 23.
    """

    rounding: str = "nearest"
    random_bits: int | None = None

    def __post_init__(self) -> None:
        check_choice("rounding", self.rounding, ROUNDINGS)
        if self.random_bits is not None:
            check_whole("random_bits", self.random_bits, 1, FULL_RANDOM_BITS)
            if self.rounding != "stochastic":
                raise SettingError(f"random_bits needs rounding=stochastic, not {self.rounding}.")

    @property
    def may_draw_random_bits(self) -> bool:
        return self.rounding == "stochastic"

    def rounding_to_nearest(self) -> Codec:
        return replace(self, rounding="nearest", random_bits=None)

    def _rounding_fields(self) -> dict[str, Any]:
        return {"rounding": self.rounding, "random_bits": self.random_bits or FULL_RANDOM_BITS}


class KernelCodec(Codec):
    """Runs an element format, under a scale or not, on the kernels."""

    scale: Scale
    _elements: dict[torch.dtype, Element]

    def _check_scale(self) -> None:
        if isinstance(self.scale, str):
            check_choice("scale", self.scale, ("tensor", "channel"))
        elif self.scale is not None:
            check_whole("scale (a block length)", self.scale, 1, LONGEST_SPAN)

    def element(self, dtype: torch.dtype = torch.float32) -> Element:
        """The kernels' description of this format, for tensors of `dtype`."""
        return self._elements[dtype]

    def grouping_of(self, shape: Sequence[int], axis: int | None) -> Grouping | None:
        """What shares a scale in a tensor of this shape. Raises IndexError if it has no such axis."""
        return None if self.scale is None else Grouping(self.scale, axis).checked(shape)

    def given_range(self, x: Tensor, grouping: Grouping | None) -> Tensor | None:
        """What the scales are to follow from, if not from each group's own range."""
        return None

    def _scaling(self, x: Tensor, axis: int | None) -> tuple[Grouping | None, Tensor | None]:
        if self.scale is None:
            return None, None
        grouping = self.grouping_of(x.shape, axis)
        return grouping, self.given_range(x, grouping)

    def round_trip(self, x: Tensor, key: Key, axis: int | None) -> Tensor:
        return dispatch.round_values(x, self._elements[x.dtype], key, *self._scaling(x, axis))

    def overwrite(self, x: Tensor, key: Key = None, axis: int | None = None) -> None:
        self._check(x, key)
        dispatch.overwrite(x, self._elements[x.dtype], key, *self._scaling(x, axis))

    def pack(self, x: Tensor, key: Key, axis: int | None) -> tuple[Tensor, bool | Tensor]:
        return dispatch.encode(x, self._elements[x.dtype], key, *self._scaling(x, axis))

    def unpack(self, packed: Packed) -> Tensor:
        element, shape = self._elements[packed.dtype], packed.shape
        grouping = self.grouping_of(shape, packed.axis)
        packed.expect(sum(element.section_bytes(math.prod(shape), grouping.total(shape) if grouping else 0)))
        return dispatch.decode(packed.data, element, grouping, shape, packed.dtype, packed.out)

    def size_bits(self, x: Tensor, axis: int | None = None) -> int:
        grouping = self.grouping_of(x.shape, axis)
        return sum(self.element().section_bits(x.numel(), grouping.total(x.shape) if grouping else 0))

    def spacing(self, x: Tensor, axis: int | None = None) -> tuple[Tensor, Tensor]:
        return self.spacing_under(x, *self._scaling(x, axis))

    def spacing_under(self, x: Tensor, grouping: Grouping | None, given: Tensor | None) -> tuple[Tensor, Tensor]:
        """`spacing`, with the scales of this grouping and range."""
        element, wide = self._elements[x.dtype], x.detach().to(torch.promote_types(x.dtype, torch.float32))
        scales = dispatch.scales_of(x, element, grouping, given)
        scales = wide.new_ones(()) if scales is None else scales
        extent = element.high - (0.0 if element.scale_rule == "affine" else element.low)
        return self._step_around(wide / scales.clamp(min=SMALLEST_SCALE)) * scales, extent * scales

    def _step_around(self, x: Tensor) -> Tensor | float:
        """The distance between the element format's values around each of `x`; beyond its ends, the last one."""
        raise NotImplementedError

    def in_squares(self) -> Codec | None:
        return Square(self) if self.grouping == "block" else None

    @property
    def has_fixed_range(self) -> bool:
        return self.scale is None

    @property
    def is_differentiable(self) -> bool:
        return type(self).round_trip is not KernelCodec.round_trip

    @property
    def grouping(self) -> str | None:
        return "block" if isinstance(self.scale, int) else "channel" if self.scale == "channel" else None

    @property
    def bits_per_value(self) -> float:
        _, scale, zero_point, code = self.element().section_bits(1, 1)
        return code + (scale + zero_point) / self.scale if isinstance(self.scale, int) else code

    @property
    def bits_per_code(self) -> float:
        return self.element().section_bits(1, 1)[3]


@dataclass(frozen=True, kw_only=True)
class ElementCodec(RoundingCodec, KernelCodec):
    """Rounds each value onto a fixed set of values, which a scale may stretch.

    Args:
        scale: What shares a scale: None, "tensor", "channel" or a block length.
        scale_rule: float32, pow2_floor and pow2_ceil (stored as E8M0), two_level (e4m3 under a float32), or
            two_level_normal (the same without subnormal e4m3s).
        keep_positive: Never decode a positive value to zero, as second moments require.
    """

    scale: Scale = None
    scale_rule: str = "float32"
    keep_positive: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_scale()
        check_choice("scale_rule", self.scale_rule, SCALE_RULES)
        check_flag("keep_positive", self.keep_positive)
        if self.scale is None and self.scale_rule != "float32":
            raise SettingError(f"scale_rule={self.scale_rule} needs a scale, such as a block length.")
        object.__setattr__(self, "_elements", {dtype: self._complete(dtype) for dtype in DTYPES})

    def _bare_element(self, dtype: torch.dtype) -> Element:
        """The format without rounding mode and scale, with the limits that hold for `dtype`."""
        raise NotImplementedError

    @property
    def smallest(self) -> float:
        """The smallest positive value, before any scale."""
        raise NotImplementedError

    def _complete(self, dtype: torch.dtype) -> Element:
        scaled = self.scale is not None
        bare = self._bare_element(torch.float32 if scaled and dtype is not torch.float64 else dtype)
        fields = self._rounding_fields()
        if self.keep_positive:
            # A range under float16's smallest value is no reason to refuse the format for wider tensors.
            if (bare.high <= 0 and dtype is torch.float32) or bare.overflow == "wrap":
                raise SettingError("keep_positive needs a format with positive values that does not wrap.")
            fields["positive_floor"] = self.smallest if scaled else max(self.smallest, smallest_of_dtype(dtype))
        if scaled:
            largest = self._largest(self._bare_element(torch.float32))
            if bare.needs_float64 or not largest >= 2.0**-100:
                raise SettingError("A scale needs a format with positive values and at most float32's range.")
            if bare.overflow == "wrap":
                raise SettingError("Wrapping does not go with a scale, which already fits the range.")
            rule = bare.scale_rule or ("absmax" if self.scale_rule == "float32" else self.scale_rule)
            limit = torch.finfo(dtype).max if bare.overflow == "saturate" else math.inf
            fields |= {"scale_rule": rule, "largest": largest, "limit": limit}
            if rule == "two_level_normal":
                fields |= {"scale_rule": "two_level", "scale_floor": SMALLEST_NORMAL_E4M3}
            elif rule == "two_level" and (self.keep_positive or self.rounding in ("floor", "ceil")):
                fields["scale_floor"] = SMALLEST_E4M3  # a scale of 0 would round toward zero
            if self.keep_positive and dtype.itemsize == 2:
                fields["least"] = smallest_of_dtype(dtype)
        return replace(bare, **fields)

    def _largest(self, bare: Element) -> float:
        return bare.high

    def clipped(self, x: Tensor, axis: int | None = None) -> Tensor:
        return dispatch.find_clipped(x, self._elements[x.dtype], *self._scaling(x, axis))

    def round_and_find_clipped(self, x: Tensor, key: Key = None, axis: int | None = None) -> tuple[Tensor, Tensor]:
        self._check(x, key)
        return dispatch.round_and_find_clipped(x, self._elements[x.dtype], key, *self._scaling(x, axis))

    def _on_kernels(self, x: Tensor, axis: int | None) -> tuple[Element, Grouping | None, Tensor | None] | None:
        if not is_as_built(self) or x.dtype not in DTYPES:
            return None
        return self._elements[x.dtype], *self._scaling(x, axis)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # One pass would skip an override of these, be it the class's own or a mixin's.
        names = {"round_and_find_clipped", "__call__", "round_trip", "clipped"}
        nearest = next(vars(base) for base in cls.__mro__ if names & vars(base).keys())
        if "round_and_find_clipped" not in nearest:
            cls.round_and_find_clipped = Codec.round_and_find_clipped  # type: ignore[method-assign]

    def _step_around(self, x: Tensor) -> Tensor | float:
        return self.smallest

    @property
    def value_range(self) -> tuple[float, float]:
        return self.smallest, self._elements[torch.float64].high

    @property
    def takes_a_range(self) -> bool:
        return self.scale is not None

    @property
    def local_format(self) -> tuple[Element, int] | None:
        element = self.element()
        if not is_as_built(self) or isinstance(self.scale, str) or element.scale_rule == "two_level":
            return None
        return None if element.needs_float64 else (element, self.scale or 0)

    def with_range(self, ends: Tensor) -> Codec:
        return Ranged(self, ends)

    @property
    def may_zero_positives(self) -> bool:
        return not self.keep_positive and self.rounding != "ceil" and self.smallest > 1e-30

    def keeping_positives(self) -> Codec:
        element = self.element()
        is_possible = element.high > 0 and element.overflow != "wrap"
        return replace(self, keep_positive=True) if self.may_zero_positives and is_possible else self

    @property
    def overflows_to_infinity(self) -> bool:
        return self.element().overflow == "infinity"

    @property
    def idempotent(self) -> bool:
        return self.scale is None

    @property
    def keeps_sign(self) -> bool:
        return self.element().overflow != "wrap"
