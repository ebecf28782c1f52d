"""How a quantizer takes part in autograd."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from qgrad.kernels import dispatch
from qgrad.kernels.layout import groups_of

Axes = tuple[int | None, int | None]
"""The axis that blocks run along, and the axis that counts channels."""

Affine = tuple[Tensor, Tensor]
"""A gain and a shift that are undone before coding and redone after it."""


def normalised(x: Tensor, affine: Affine) -> Tensor:
    """`x` with the gain and the shift undone."""
    gain, shift = affine
    return (x - shift) / torch.where(gain == 0, 1.0, gain)


class StraightThrough(torch.autograd.Function):
    """Codes values and gradients. A learned `step` gets LSQ's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Tensor | None, quantizer: Any, axes: Axes, affine: Affine | None) -> Tensor:
        ctx.quantizer, ctx.axes = quantizer, axes
        ctx.parameter = x if quantizer.parameter_name is not None and not is_compiling() else None
        finds_clipped = quantizer.zero_clipped_grad or step is not None
        coded, clipped = quantizer._code_values(x, axes, affine, finds_clipped)
        slope = None
        if clipped is not None:
            if step is not None:
                slope = torch.where(clipped, coded, coded - x)  # of the result against the step, times the step
            if dispatch.can_read_for_free(clipped) and not clipped.view(torch.uint8).any():  # as is usual
                clipped = None
        ctx.save_for_backward(clipped, slope, step)
        return coded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        clipped, slope, step = ctx.saved_tensors
        gradient = ctx.quantizer.code_gradient(gradient, ctx.axes, ctx.parameter)
        step_gradient = (
            None if step is None else _step_gradient(ctx.quantizer, ctx.axes, gradient.to_dense() * slope, step)
        )
        if clipped is not None:
            gradient = gradient * ~clipped if gradient.is_sparse else torch.where(clipped, 0.0, gradient)
        return gradient, step_gradient, None, None, None


def _step_gradient(quantizer: Any, axes: Axes, products: Tensor, step: Tensor) -> Tensor:
    codec = quantizer.forward_codec
    groups = groups_of(products.shape, codec.scale, quantizer.axis_for(codec, axes))
    if groups is None:
        return torch.zeros_like(step)
    # LSQ damps it by the values that share the step (per example, for activations) and the largest code.
    examples = 1 if quantizer.parameter_name is not None or products.dim() < 2 else len(products)
    damping = math.sqrt(max(products.numel() / groups.total / examples, 1) * codec.element().largest)
    return groups.split(products.float(), 0.0).sum((0, 2)).flatten() / (step * damping)
