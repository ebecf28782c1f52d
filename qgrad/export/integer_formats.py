"""The integers behind a site's values, or the reason why there are none."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qgrad.codecs.coding import Coding
from qgrad.export.integers import integers_of
from qgrad.nn.packing.storage import Storage
from qgrad.nn.quantizers.quantizer import Quantizer
from qgrad.nn.quantizers.straight_through import Axes
from qgrad.nn.rules.shared_grids import LEAST_STEP


class NoIntegers(Exception):
    """Why a tensor has no integer form, and the nearest thing that has."""


@dataclass(frozen=True, eq=False)
class IntegerFormat:
    """A value is (code - zero_point) * scale. Those two broadcast to the tensor, and all tensors are float64.

    Attributes:
        name: That of the codec; None for a sum that is not rounded.
        low, high: The lowest and the highest code.
    """

    name: str | None
    bits: int
    low: int
    high: int
    scale: Tensor
    zero_point: Tensor
    rounding: str = "nearest"
    overflow: str = "saturate"

    @classmethod
    def of_sums(cls, low: float, high: float, scale: Tensor) -> "IntegerFormat":
        """The narrowest in two's complement that holds all from `low` to `high`."""
        bits = max(max(int(high), 0).bit_length(), (max(-int(low), 1) - 1).bit_length()) + 1
        return cls(None, bits, int(low), int(high), scale, scale.new_zeros(()))

    @property
    def signed(self) -> bool:
        """Whether its codes are in two's complement."""
        return self.low < 0 or self.name is None

    @property
    def is_dyadic(self) -> bool:
        """Whether every scale is a power of two, so that float arithmetic on its values can be exact."""
        return is_power_of_two(self.scale)

    @property
    def reach(self) -> tuple[float, float]:
        """The lowest and the highest code less the zero point, of which there is one."""
        return self.low - float(self.zero_point), self.high - float(self.zero_point)

    def equals(self, other: "IntegerFormat") -> bool:
        """Whether both have the same values, under the same codes."""
        has_scales = torch.equal(self.scale, other.scale) and torch.equal(self.zero_point, other.zero_point)
        return has_scales and (self.low, self.high) == (other.low, other.high)

    def values(self, codes: Tensor) -> Tensor:
        """What `codes` stand for."""
        return (codes - self.zero_point) * self.scale

    def nearest_codes(self, values: Tensor) -> Tensor:
        """Those of values that are in this format."""
        return (values.double() / self.scale).round() + self.zero_point

    def rounded(self, values: Tensor) -> Tensor:
        """The codes of any values, in its rounding mode, as if it had no ends."""
        steps = values / self.scale
        whole = {
            "nearest": steps.round,
            "floor": steps.floor,
            "ceil": steps.ceil,
            "toward_zero": steps.trunc,
            "nearest_up": lambda: steps.floor() + (steps - steps.floor() >= 0.5),
            "nearest_away": lambda: steps.trunc() + steps.sign() * (steps.frac().abs() >= 0.5),
        }[self.rounding]()
        return whole + self.zero_point

    def within_range(self, codes: Tensor) -> Tensor:
        """`codes` after its overflow mode."""
        if self.overflow == "wrap":
            return (codes - self.low).remainder(2.0**self.bits) + self.low
        return codes.clamp(self.low, self.high)


def is_power_of_two(x: Tensor) -> bool:
    """Whether all of `x` are."""
    return bool((torch.frexp(x).mantissa == 0.5).all())


def address_of(site: Quantizer) -> str:
    """Such as "conv1 weight"."""
    return f"{site.path or '(model)'} {site.parameter_name or site.role}"


def randomness_of(codec: Any) -> str | None:
    """If `codec` is one of qgrad's that rounds at random, that and the way out."""
    if not (codec.element().draws_random_bits if codec.has_element_format else False):
        return None
    return f"{codec} rounds at random, which inference cannot repeat. Use {codec.rounding_to_nearest()}."


def _check(codec: Any, is_parameter: bool) -> None:
    if reason := randomness_of(codec):
        raise NoIntegers(reason)
    if not codec.has_element_format or not (codec.has_integer_codes or (is_parameter and codec.codes_signs)):
        kind = "a codebook" if codec.fields()["kind"] == "codebook" else "neither fixed point nor integers"
        nearest = f"int{min(max(round(codec.bits_per_code or 8), 2), 16)}{'@channel' * is_parameter}"
        raise NoIntegers(f"{codec} is {kind}. The nearest that will do is {nearest}.")


def with_scales(codec: Any, scale: Tensor, zero_point: Tensor) -> IntegerFormat:
    """The format of a codec with integer codes, under these scales."""
    element = codec.element(torch.float64)
    low, high = (round(end * 2.0 ** getattr(element, "frac_bits", 0)) for end in (element.low, element.high))
    low = 0 if element.scale_rule == "affine" else low
    scale = torch.where(scale == 0, LEAST_STEP, scale.double())
    return IntegerFormat(
        str(codec), element.bits, low, high, scale, zero_point.double(), element.rounding, element.overflow
    )


def format_of_activation(site: Quantizer) -> IntegerFormat:
    """The one format of all that `site` codes."""
    codec: Any = site.forward_codec
    _check(codec, is_parameter=False)
    if codec.element().positive_floor or codec.overflows_to_infinity:
        raise NoIntegers(f"{codec} has an option that integers lack. Drop :pos and :nosat.")
    if codec.grouping is not None:
        raise NoIntegers(f"{codec} has several scales in one sum. Use {replace(codec, scale='tensor')}.")
    in_force: Any = site.codec_in_force()
    if codec.scale is not None and in_force is codec:
        raise NoIntegers(f"{codec} takes its scale from each tensor. Fix it: call calibrate, or use method=ptq.")
    found = integers_of(address_of(site), in_force.encode(torch.zeros(1)), (1,))
    format_ = with_scales(codec, found["scale"].reshape(()), found["zero_point"].reshape(()))
    if not math.isfinite(format_.scale):
        raise NoIntegers("its range is not finite.")
    if float(found["scale"]) == 0:  # it has only ever seen zeros, and makes zeros of everything
        return replace(format_, low=int(format_.zero_point), high=int(format_.zero_point))
    return format_


def integers_of_parameter(site: Quantizer, x: Tensor, axes: Axes, coded: Tensor) -> tuple[Tensor, IntegerFormat]:
    """The codes and the format behind the values `coded`, which `site` has made of its parameter `x`."""
    codec: Any = site.forward_codec
    _check(codec, is_parameter=True)
    if not coded.isfinite().all() or not (site.packed is not None or x.isfinite().all()):
        raise NoIntegers("it is not finite.")
    axis = site.axis_for(codec, axes)
    if codec.codes_signs:
        scale = coded.abs()
        for at in range(coded.dim()):
            scale = scale.narrow(at, 0, 1) if torch.equal(scale, scale.narrow(at, 0, 1).expand_as(scale)) else scale
        return coded.sign().double(), replace(with_scales(codec, scale, scale.new_zeros(())), bits=2)
    in_force: Any = site.codec_in_force(x) if site.packed is None else codec
    with warnings.catch_warnings(action="ignore"):  # a weight that moves is refused below
        packed = Storage(Coding(codec, axis), in_force, site._already_coded).encode(address_of(site), x)
    if not torch.equal(packed.decode().view_as(coded).to(coded.dtype), coded):
        raise NoIntegers(f"it was stored in {codec} without its scales. Keep a float master, or use fixed point.")
    found = integers_of(address_of(site), packed, tuple(coded.shape))
    codes = torch.where(found["scale"] == 0, found["zero_point"], found["codes"])
    return codes.double(), with_scales(codec, found["scale"], found["zero_point"])
