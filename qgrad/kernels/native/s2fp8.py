"""S2FP8 on the extension. Each function does what its namesake in `portable/s2fp8.py` does."""

from collections.abc import Sequence

import torch
from torch import Tensor

import qgrad.kernels._native as _native
from qgrad.kernels.formats import HEADER_BYTES, Float
from qgrad.kernels.layout import laid_out_like
from qgrad.kernels.native.memory import addresses, buffer, empty, in_logical_order, in_memory, work
from qgrad.kernels.native.sums import partial_sums


def s2fp8_round(x: Tensor, element: Float, key: int | Tensor) -> Tensor:
    """The round trip."""
    (source, values), partial = in_logical_order(x), partial_sums(3, x.numel())
    target = torch.empty_like(x) if source is x else source
    _native.s2fp8_round(*work(x.numel(), key), element.record, *values, *buffer(partial), target.data_ptr(), x.nbytes)
    return target if source is x else laid_out_like(target, x)


def s2fp8_encode(x: Tensor, element: Float, key: int | Tensor) -> Tensor:
    """a and b, then the e5m2 codes."""
    x, values = in_logical_order(x)
    partial, data = partial_sums(3, x.numel()), empty(HEADER_BYTES + x.numel(), torch.uint8)
    _native.s2fp8_encode(*work(x.numel(), key), element.record, *values, *addresses(partial, data))
    return data


def s2fp8_decode(data: Tensor, element: Float, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The values of packed bytes."""
    data, values = data.contiguous(), empty(shape, dtype)
    _native.s2fp8_decode(*work(values.numel()), element.record, *buffer(data), *in_memory(values))
    return values
