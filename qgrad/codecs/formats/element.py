"""What the codecs that round each value onto a fixed set have in common: the scale."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qgrad import registry
from qgrad.codecs.base import DTYPES, Codec
from qgrad.codecs.formats.limits import smallest_of_dtype
from qgrad.codecs.formats.scale_rules import FOR_E2M1, SCALE_RULES, SCALE_SOURCES, own_ranges, rule_fields
from qgrad.codecs.packed import Packed
from qgrad.codecs.wrappers.ranged import Ranged
from qgrad.codecs.wrappers.square import Square
from qgrad.errors import SettingError, check_choice, check_flag, check_whole
from qgrad.kernels import dispatch
from qgrad.kernels.formats import EDEN_RUN, FULL_RANDOM_BITS, ROUNDINGS, SMALLEST_SCALE, Element, Float
from qgrad.kernels.layout import Grouping
from qgrad.kernels.random import Key
from qgrad.limits import LONGEST_SPAN

Scale = str | int | None

_NEWER_FIELDS = {"scale_from": "max", "full_range": False}
_CODING_METHODS = {
    *("__call__", "round_trip", "overwrite", "encode", "pack", "unpack", "size_bits"),
    *("clipped", "round_and_find_clipped", "grouping_of", "given_range", "pack_under"),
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
        rounding: nearest (ties to even), stochastic, nearest_away, nearest_up, toward_zero, floor or ceil.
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
    _plain_groupings: Mapping[int | None, Grouping | None] = {}
    """For the axes that every matrix has, if its scales follow from the groups' own ranges. A call then builds none."""

    codes_signs = False
    """Whether its values are plus and minus a scale, which a chip takes for the integers 1 and -1."""

    can_count_in_sums = False
    """Whether it is just a width, so that a bias in it can take the step of its layer's sums."""

    def _check_scale(self) -> None:
        if isinstance(self.scale, str):
            check_choice("scale", self.scale, ("tensor", "channel", "token"))
        elif self.scale is not None:
            check_whole("scale (a block length)", self.scale, 1, LONGEST_SPAN)

    def element(self, dtype: torch.dtype = torch.float32) -> Element:
        """The kernels' description of this format, for tensors of `dtype`."""
        return self._elements[dtype]

    def grouping_of(self, shape: Sequence[int], axis: int | None) -> Grouping | None:
        """What shares a scale in a tensor of this shape. Raises IndexError if it has no such axis."""
        scale = LONGEST_SPAN if self.scale == "token" else self.scale  # one block, however long the axis is
        return None if scale is None else Grouping(scale, axis).checked(shape)

    def given_range(self, x: Tensor, grouping: Grouping | None) -> Tensor | None:
        """What the scales are to follow from, if not from each group's own range."""
        return None

    @property
    def finds_own_range(self) -> bool:
        """Whether `given_range` may give one."""
        return self.scale is not None and not self._plain_groupings

    def scales_for(self, x: Tensor, axis: int | None = None) -> Tensor | None:
        """The scales that it gives `x`, if it has any. `with_range` takes them, to code other values under them."""
        grouping, given = self._scaling(x, axis)
        return None if grouping is None else dispatch.find_scales(x, self._elements[x.dtype], grouping, given)

    def with_range(self, ends: Tensor) -> Codec:
        return Ranged(self, ends)

    def under_power_of_two(self, is_never_negative: bool) -> Codec | None:
        """These integers without a zero point, and with their scale rounded up. None if it has no such form."""
        return None

    def _scaling(self, x: Tensor, axis: int | None) -> tuple[Grouping | None, Tensor | None]:
        if self.scale is None:
            return None, None
        if axis in self._plain_groupings and x.dim() > 1:
            return self._plain_groupings[axis], None
        grouping = self.grouping_of(x.shape, axis)
        return grouping, self.given_range(x, grouping)

    def round_trip(self, x: Tensor, key: Key, axis: int | None) -> Tensor:
        return dispatch.round_values(x, self._elements[x.dtype], key, *self._scaling(x, axis))

    def overwrite(self, x: Tensor, key: Key = None, axis: int | None = None) -> None:
        self._check(x, key)
        dispatch.overwrite(x, self._elements[x.dtype], key, *self._scaling(x, axis))

    def pack(self, x: Tensor, key: Key, axis: int | None) -> tuple[Tensor, bool | Tensor]:
        return self.pack_under(x, key, *self._scaling(x, axis))

    def pack_under(
        self, x: Tensor, key: Key, grouping: Grouping | None, given: Tensor | None
    ) -> tuple[Tensor, bool | Tensor]:
        """`pack`, with the scales of this grouping and range."""
        return dispatch.encode(x, self._elements[x.dtype], key, grouping, given)

    def in_kernel_layout(self, packed: Packed) -> Tensor:
        """The bytes as the kernels write them."""
        return packed.data

    @property
    def has_element_format(self) -> bool:
        return is_as_built(self)

    @property
    def has_kernel_layout(self) -> bool:
        """Whether those are its own."""
        return type(self).in_kernel_layout is KernelCodec.in_kernel_layout

    def unpack(self, packed: Packed) -> Tensor:
        return self._checked_unpacking(packed)()

    def _decoder(self, packed: Packed) -> Callable[[], Tensor]:
        is_all = type(self).unpack is ElementCodec.unpack and packed.invalid is False
        return self._checked_unpacking(packed) if is_all else packed.decode

    def _checked_unpacking(self, packed: Packed) -> Callable[[], Tensor]:
        element, shape = self._elements[packed.dtype], packed.shape
        grouping = self.grouping_of(shape, packed.axis)
        packed.expect(sum(element.section_bytes(math.prod(shape), grouping.total(shape) if grouping else 0)))
        return functools.partial(dispatch.decode, packed.data, element, grouping, shape, packed.dtype, packed.out)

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
        return "block" if isinstance(self.scale, int) else None if self.scale == "tensor" else self.scale

    @property
    def shares_statistics(self) -> bool:
        return self.scale == "tensor" or self.element().scale_rule == "two_level"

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
        scale: What shares a scale: None, "tensor", "channel", "token" or a block length.
        scale_rule: float32, pow2_floor and pow2_ceil (stored as E8M0), or two_level (e4m3 under a float32) and its
            variants two_level_normal, two_level_up, two_level_four6 and two_level_eden.
        keep_positive: Never decode a positive value to zero, as second moments require.
        scale_from: max (the group's largest magnitude), mse (the fraction of that with the least squared error), or a
            scale rule that you have registered.
    """

    scale: Scale = None
    scale_rule: str = "float32"
    keep_positive: bool = False
    scale_from: str = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_scale()
        check_flag("keep_positive", self.keep_positive)
        self._check_scale_rule()
        elements = {dtype: self._complete(dtype) for dtype in DTYPES}
        self._searcher: ElementCodec | None
        object.__setattr__(self, "_searcher", None)
        if self.rounding == "stochastic" and elements[torch.float32].trials:  # the error to go by is that of nearest
            object.__setattr__(self, "_searcher", self.rounding_to_nearest())
            elements = {dtype: replace(element, trials=()) for dtype, element in elements.items()}
        object.__setattr__(self, "_elements", elements)
        if is_as_built(self) and self.scale_from in SCALE_SOURCES and self._searcher is None:
            plain = {axis: self.grouping_of((1, 1), axis) for axis in (None, 0, 1, -1, -2)}
            object.__setattr__(self, "_plain_groupings", plain)

    def _check_scale_rule(self) -> None:
        own, rule = registry.names("scale_rule"), self.scale_rule
        if rule in own and rule not in SCALE_RULES:
            raise SettingError(f"scale_rule says how a scale is stored. Your own rule goes in scale_from={rule}.")
        check_choice("scale_rule", rule, SCALE_RULES)
        check_choice("scale_from", self.scale_from, [*SCALE_SOURCES, *own])
        for name, default in (("scale_rule", "float32"), ("scale_from", "max")):
            if self.scale is None and getattr(self, name) != default:
                raise SettingError(f"{name}={getattr(self, name)} needs a scale, such as a block length.")
        if rule in FOR_E2M1:
            bare: Any = self._bare_element(torch.float32)
            if (bare.bits, bare.high) != (4, 6) or not isinstance(bare, Float) or not bare.subnormals:
                raise SettingError(f"scale_rule={rule} is made for e2m1, as in nvfp4.")
        if rule == "two_level_eden":
            if not isinstance(self.scale, int) or EDEN_RUN % self.scale:
                raise SettingError(f"scale_rule={rule} needs blocks that divide {EDEN_RUN}, not scale={self.scale}.")
            if self.rounding != "nearest" or self.keep_positive or self.scale_from == "mse":
                raise SettingError(f"scale_rule={rule} rounds values to nearest, and takes neither :pos nor :mse.")

    def fields(self) -> dict[str, Any]:
        # Stored records are compared with these, so a field that they lack appears only where it is in use.
        return {name: value for name, value in super().fields().items() if (name, value) not in _NEWER_FIELDS.items()}

    def given_range(self, x: Tensor, grouping: Grouping | None) -> Tensor | None:
        if grouping is None or (self.scale_from in SCALE_SOURCES and self._searcher is None) or not x.numel():
            return None
        if self._searcher is not None:
            given = self._searcher.given_range(x, grouping)
            return dispatch.find_scales(x, self._searcher.element(x.dtype), grouping, given)
        return own_ranges(self.scale_from, x, grouping, self.element().scale_rule == "affine")

    @property
    def _scales_by_the_range(self) -> bool:
        return self.scale_from == "max" and self.scale_rule not in FOR_E2M1

    @property
    def may_draw_random_bits(self) -> bool:
        return self.element().draws_random_bits

    def rounding_to_nearest(self) -> Codec:
        rule = "two_level" if self.scale_rule == "two_level_eden" else self.scale_rule  # which has the same layout
        return replace(self, rounding="nearest", random_bits=None, scale_rule=rule)

    def in_squares(self) -> Codec | None:
        return None if self.scale_rule == "two_level_eden" else super().in_squares()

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
            limit = torch.finfo(dtype).max if bare.overflow == "saturate" else math.inf
            fields |= {"largest": largest, "limit": limit}
            fields |= rule_fields(
                self.scale_rule, self.scale_from, self.keep_positive or self.rounding in ("floor", "ceil")
            )
            fields["scale_rule"] = bare.scale_rule or fields["scale_rule"]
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
        return self.scale not in (None, "token") and self._scales_by_the_range

    @property
    def local_format(self) -> tuple[Element, int] | None:
        element = self.element()
        if not is_as_built(self) or isinstance(self.scale, str) or element.scale_rule == "two_level":
            return None
        return None if element.needs_float64 or not self._scales_by_the_range else (element, self.scale or 0)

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
