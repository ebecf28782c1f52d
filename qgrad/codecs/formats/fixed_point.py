"""Fixed point."""

import math
from dataclasses import KW_ONLY, dataclass

import torch

from qgrad.codecs.formats.element import ElementCodec
from qgrad.codecs.formats.limits import floor_to_dtype
from qgrad.errors import SettingError, check_choice, check_flag, check_whole
from qgrad.kernels.formats import OVERFLOWS, Grid
from qgrad.registry import register

# Keeps the step and the range well inside float32.
_FARTHEST_POINT = 100


@register("codec", "fixed_point")
@dataclass(frozen=True)
class FixedPoint(ElementCodec):
    """Multiples of 2^-frac_bits in [-2^(int_bits-1), 2^(int_bits-1)), or in [0, 2^int_bits) if unsigned.

    Args:
        int_bits: Bits before the binary point, the sign among them. May be negative.
        frac_bits: Bits after it. May be negative; the two add up to 1 to 32.
        overflow: saturate, wrap (two's complement) or infinity.

    >>> FixedPoint(int_bits=2, frac_bits=2)(torch.tensor([-3.0, 0.375, 2.0]))
    tensor([-2.0000,  0.5000,  1.7500])
    """

    int_bits: int = 4
    frac_bits: int = 12
    _: KW_ONLY
    signed: bool = True
    overflow: str = "saturate"

    def __post_init__(self) -> None:
        check_whole("int_bits", self.int_bits, -_FARTHEST_POINT, _FARTHEST_POINT)
        check_whole("frac_bits", self.frac_bits, -_FARTHEST_POINT, _FARTHEST_POINT)
        if not 1 <= self.bits <= 32:
            raise SettingError(
                f"int_bits={self.int_bits} and frac_bits={self.frac_bits} make {self.bits} bits; "
                "their sum must be from 1 to 32."
            )
        check_flag("signed", self.signed)
        check_choice("overflow", self.overflow, OVERFLOWS)
        super().__post_init__()

    @property
    def bits(self) -> int:
        """The width of one code."""
        return self.int_bits + self.frac_bits

    @property
    def smallest(self) -> float:
        return 2.0**-self.frac_bits

    @property
    def significant_bits(self) -> int:
        return self.bits - self.signed

    @property
    def fixed_point_step(self) -> float | None:
        return self.smallest if self.scale is None else None

    @property
    def has_integer_codes(self) -> bool:
        return True

    @property
    def can_hold_sums(self) -> bool:
        return self.scale is None and not self.keep_positive

    def _bare_element(self, dtype: torch.dtype) -> Grid:
        step = 2.0**-self.frac_bits
        end = 2.0 ** (self.int_bits - self.signed)

        def held(size: float) -> float:
            return math.floor(floor_to_dtype(size, dtype) / step) * step

        return Grid(
            bits=self.bits,
            frac_bits=self.frac_bits,
            signed=self.signed,
            low=-held(end) if self.signed else 0.0,
            high=held(end - step),
            overflow=self.overflow,
        )
