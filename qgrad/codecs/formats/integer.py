"""Integers under a scale."""

from dataclasses import KW_ONLY, dataclass

import torch

from qgrad.codecs.formats.element import ElementCodec, Scale
from qgrad.errors import SettingError, check_flag, check_whole
from qgrad.kernels.formats import Grid
from qgrad.registry import register


@register("codec", "integer")
@dataclass(frozen=True)
class Integer(ElementCodec):
    """Integers of up to 16 bits times a scale. With a power-of-two `scale_rule` this is block floating point.

    Args:
        signed: Symmetric, with scale = max |x| / (2^(bits-1) - 1). Otherwise affine over a range that includes
            zero, with a zero point of `bits` bits.

    >>> Integer(bits=3)(torch.tensor([-6.0, 2.9, 3.1]))
    tensor([-6.,  2.,  4.])
    """

    bits: int = 8
    _: KW_ONLY
    signed: bool = True
    scale: Scale = "tensor"

    def __post_init__(self) -> None:
        check_flag("signed", self.signed)
        check_whole("bits", self.bits, 2 if self.signed else 1, 16)
        if self.scale is None:
            raise SettingError(f"An integer code needs a scale. Without one it is fixed point: q{self.bits}.0.")
        if not self.signed and self.scale_rule != "float32":
            raise SettingError(f"An affine code needs scale_rule=float32, not {self.scale_rule}.")
        super().__post_init__()

    @property
    def smallest(self) -> float:
        return 1.0

    @property
    def significant_bits(self) -> int:
        return self.bits - self.signed

    @property
    def has_integer_codes(self) -> bool:
        return True

    def _bare_element(self, dtype: torch.dtype) -> Grid:
        # An affine code is rounded relative to its zero point, so it can fall as far below zero as above.
        high = 2.0 ** (self.bits - self.signed) - 1
        return Grid(
            bits=self.bits, signed=self.signed, low=-high, high=high, scale_rule=None if self.signed else "affine"
        )
