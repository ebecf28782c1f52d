"""Formats and codes as an .npz file holds them."""

from typing import Any

import numpy as np
from torch import Tensor

from qgrad.export.integer_formats import IntegerFormat

Arrays = dict[str, Any]


def as_integers(codes: Tensor, format_: IntegerFormat) -> np.ndarray:
    """In the narrowest signed dtype that holds the format, so that subtracting a zero point cannot wrap."""
    width = format_.bits + (not format_.signed)
    return codes.numpy().astype(next(f"int{bits}" for bits in (8, 16, 32, 64) if bits >= width))


def describe_format(format_: IntegerFormat, name: str, arrays: Arrays) -> dict[str, Any]:
    """Plain data. A scale or zero point that is more than one number goes into `arrays`, and its key stands for it."""
    scale: Any = float(format_.scale) if format_.scale.numel() == 1 else f"{name}.scale"
    zero_point: Any = int(format_.zero_point) if format_.zero_point.numel() == 1 else f"{name}.zero_point"
    if isinstance(scale, str):
        arrays[scale] = format_.scale.contiguous().numpy()
    if isinstance(zero_point, str):
        arrays[zero_point] = as_integers(format_.zero_point, format_)
    return {
        **{"format": format_.name, "bits": format_.bits, "signed": format_.signed},
        **{"low": format_.low, "high": format_.high, "scale": scale, "zero_point": zero_point},
        **{"rounding": format_.rounding, "overflow": format_.overflow},
    }
