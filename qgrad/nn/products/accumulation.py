"""Matrix products whose running sums are held in a narrow format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qgrad.codecs.formats.element import KernelCodec
from qgrad.codecs.names.building import CodecLike, codec
from qgrad.errors import SettingError, check_choice, check_whole, within
from qgrad.kernels import dispatch
from qgrad.kernels.random import Key, offset_key
from qgrad.metrics.reporting import is_heard, report_sums
from qgrad.metrics.site import Site
from qgrad.nn.products.operands import MatmulSite
from qgrad.nn.products.recipes import OPERANDS

_MOST_SUMS = 2**32 - 1  # each has its own 32-bit counter of random bits
_BACKWARD_STEPS = 1 << 40, 1 << 41  # where the keys of the two gradients start, far past the product's own


@dataclass(frozen=True)
class NarrowAccumulator:
    """The format of a running sum, and the length of the sums that are formed first.

    Attributes:
        starts_at_the_bias: A layer's bias is the first term of its sums, and its gradient is such a sum too.
    """

    codec: KernelCodec
    chunk: int | None
    starts_at_the_bias: bool = False

    def after(self, bias: Tensor, a: Tensor, b: Tensor) -> tuple["NarrowAccumulator", Tensor, Tensor]:
        """An accumulator and factors whose sums begin with the (..., 1, columns) `bias`, in a chunk of its own."""
        chunk = self.chunk and min(self.chunk, max(a.shape[-1], 1))
        a = functional.pad(a, (chunk or 1, 0), value=1.0)
        b = torch.cat([functional.pad(bias.to(b.dtype), (0, 0, 0, (chunk or 1) - 1)), b], -2)
        return NarrowAccumulator(self.codec, chunk), a, b

    def multiply(self, a: Tensor, b: Tensor, matmul: str, key: Key = None, owner: MatmulSite | None = None) -> Tensor:
        """The product of matrices whose batch axes broadcast, outside autograd.

        The Meter learns which of a product's three matmuls this is, and at the site of which `owner`.
        """
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = (*batch, a.shape[-2], b.shape[-1])
        if math.prod(shape) > _MOST_SUMS:
            raise ValueError(f"A product of shape {shape} has over {_MOST_SUMS} values. Split it.")
        if math.prod(b.shape[:-2]) == 1:  # one tall product, without a copy of b for each batch
            a, b = a.reshape(1, math.prod(shape[:-1]), a.shape[-1]), b.reshape(1, *b.shape[-2:])
        else:
            a, b = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
        formats = self.codec.element(torch.float64), self.codec.element(a.dtype)
        sums = dispatch.matmul(a, b, *formats, self.chunk, key)
        if is_heard():
            site = Site("", "accumulate") if owner is None else owner.site
            report_sums(site, matmul, self.codec, self.chunk, a, b, sums)
        return sums.view(shape).detach()


def as_accumulator(accumulate: CodecLike, chunk: int | None) -> NarrowAccumulator:
    """The accumulator for the checked options `accumulate` and `chunk`."""
    with within("accumulate"):
        code: Any = codec(accumulate)
        if not code.can_hold_sums:
            raise SettingError(
                f"A running sum needs plain fixed point or a minifloat, without a scale, such as fp16 or q16.16; "
                f"{code} is not one."
            )
    if chunk is not None:
        check_whole("chunk", chunk, 1, 2**32)
    return NarrowAccumulator(code, chunk)


Accumulators = NarrowAccumulator | dict[str, NarrowAccumulator]
"""One for all three matmuls of a layer, or by the name of each that has one."""


def as_accumulators(
    accumulate: CodecLike | Mapping[str, CodecLike | None], chunk: int | None, bias_in_sum: bool
) -> Accumulators:
    """Those of a rule, which may give each matmul a format of its own."""
    if not isinstance(accumulate, Mapping) or "kind" in accumulate:
        return replace(as_accumulator(accumulate, chunk), starts_at_the_bias=bias_in_sum)
    found = {}
    for matmul, own in accumulate.items():
        check_choice("accumulate", matmul, OPERANDS)
        if own is not None:
            with within(matmul):
                found[matmul] = replace(as_accumulator(own, chunk), starts_at_the_bias=bias_in_sum)
    if not found or (bias_in_sum and "output" not in found):
        raise SettingError(f"accumulate={dict(accumulate)} needs a format for {'output' if found else 'some matmul'}.")
    return found


class _Product(torch.autograd.Function):
    """Of tensors with equally many axes, at least two."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, accumulator: NarrowAccumulator, key: Key, matmul: str) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.accumulator, ctx.key = accumulator, key
        return accumulator.multiply(a, b, matmul, key)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        keys = [None if ctx.key is None else offset_key(ctx.key, step) for step in _BACKWARD_STEPS]
        return (
            _gradient_of(a, gradient, b.mT, ctx.accumulator, keys[0], "input_grad")
            if ctx.needs_input_grad[0]
            else None,
            _gradient_of(b, a.mT, gradient, ctx.accumulator, keys[1], "weight_grad")
            if ctx.needs_input_grad[1]
            else None,
            None,
            None,
            None,
        )


def _gradient_of(
    x: Tensor, left: Tensor, right: Tensor, accumulator: NarrowAccumulator, key: Key, matmul: str
) -> Tensor:
    """left @ right in the shape of `x`. The axes that `x` was broadcast over join the running sum, outermost first."""
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    summed = [axis for axis, length in enumerate(batch) if length != x.shape[axis]]
    kept = [axis for axis in range(len(batch)) if axis not in summed]
    left, right = (
        side.expand(*batch, -1, -1).permute(*kept, *summed, -2, -1).flatten(len(kept), -2) for side in (left.mT, right)
    )
    return _Product.apply(left.mT, right, accumulator, key, matmul).reshape(x.shape)


def matmul(a: Tensor, b: Tensor, accumulate: CodecLike, chunk: int | None = None, *, key: Key = None) -> Tensor:
    """`a @ b`, with each running sum rounded to `accumulate` after every product, in index order.

    A product is exact, and is added with one rounding, as by a fused multiply-add. Shapes and broadcasting are
    those of `torch.matmul`. The two products of the backward pass use the same accumulator. Only float64 operands
    give a result that holds every bit of a wide one; their products are exact up to 53 bits.

    Args:
        accumulate: Fixed point or a minifloat without a scale, in any rounding and overflow mode.
        chunk: Form sums of this many products first, and then add those in the same way.
        key: Fixes the random bits; without one it is drawn from torch's global generator.

    >>> ones = torch.ones(4096)
    >>> matmul(ones, ones, "fp16").item(), matmul(ones, ones, "fp16", chunk=64).item()
    (2048.0, 4096.0)
    """
    accumulator = as_accumulator(accumulate, chunk)
    _check_operands(a, b, accumulator, key)
    left, right = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    left, right = (x[(None,) * (max(left.dim(), right.dim()) - x.dim())] for x in (left, right))
    product = _Product.apply(left, right, accumulator, key, "output")
    product = product.squeeze(-2) if a.dim() == 1 else product
    return product.squeeze(-1) if b.dim() == 1 else product


def _check_operands(a: Tensor, b: Tensor, accumulator: NarrowAccumulator, key: Key) -> None:
    for x in (a, b):
        accumulator.codec._check(x, key)
    if a.dtype != b.dtype or a.device != b.device:
        raise TypeError(f"matmul needs one dtype and device, not {a.dtype} on {a.device} and {b.dtype} on {b.device}.")
    batches = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]), strict=False)
    if (
        not (a.dim() and b.dim())
        or a.shape[-1] != b.shape[-min(b.dim(), 2)]
        or any(m != n and 1 not in (m, n) for m, n in batches)
    ):
        raise ValueError(f"matmul cannot multiply the shapes {tuple(a.shape)} and {tuple(b.shape)}.")
