"""How a quantizer takes part in autograd."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from qgrad.kernels import dispatch
from qgrad.nn.quantizers.estimators import zero_clipped
from qgrad.nn.quantizers.learned_scale import step_gradient

if TYPE_CHECKING:
    from qgrad.nn.quantizers.quantizer import Quantizer

Axes = tuple[int | None, int | None]
"""The axis that blocks run along, and the axis that counts channels."""

Affine = tuple[Tensor, Tensor]
"""A gain and a shift that are undone before coding and redone after it."""


def normalised(x: Tensor, affine: Affine) -> Tensor:
    """`x` with the gain and the shift undone."""
    gain, shift = affine
    return (x - shift) / torch.where(gain == 0, 1.0, gain)


class Estimated(torch.autograd.Function):
    """Codes values, and gradients, which then go through the estimator. A learned `step` gets LSQ's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, step: Tensor | None, quantizer: "Quantizer", axes: Axes, affine: Affine | None
    ) -> Tensor:
        estimator = ctx.estimator = quantizer.estimator
        ctx.quantizer, ctx.axes = quantizer, axes
        ctx.parameter = x if quantizer.is_parameter and not is_compiling() else None
        masks = quantizer.zero_clipped_grad or step is not None or estimator.function is zero_clipped
        coded, clipped, codec = quantizer._code_values(x, axes, affine, masks or "clipped" in estimator.needs)
        supplied: list[Tensor | None] = []
        if not estimator.only_masks:
            assert codec is not None
            # Detached, so that `compress_saved` keeps them exact; and copied, since an in-place op may follow.
            known = {
                "x": x.detach().clone() if "x" in estimator.needs and not quantizer.is_parameter else x.detach(),
                "coded": coded.clone() if "coded" in estimator.needs else None,
                "clipped": clipped,
            }
            if "step" in estimator.needs or "span" in estimator.needs:
                known["step"], known["span"] = codec.spacing(x, quantizer.axis_for(codec, axes))
            supplied = [known[name] for name in estimator.needs]
        slope = None
        if clipped is not None and step is not None:
            slope = torch.where(clipped, coded, coded - x)  # of the result against the step, times the step
        if not masks or (
            clipped is not None and dispatch.can_read_for_free(clipped) and not clipped.view(torch.uint8).any()
        ):
            clipped = None  # as is usual
        ctx.save_for_backward(clipped, slope, step, *supplied)
        return coded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (clipped, slope, step, *supplied), quantizer, estimator = ctx.saved_tensors, ctx.quantizer, ctx.estimator
        gradient, of_step = quantizer.code_gradient(gradient, ctx.axes, ctx.parameter), None
        if quantizer.observer is not None:
            quantizer.observer.end_step()
        if step is not None:
            codec, products = quantizer.forward_codec, gradient.to_dense() * slope
            of_step = step_gradient(codec, quantizer.axis_for(codec, ctx.axes), products, step, quantizer.is_parameter)
        if not estimator.only_masks:
            named = dict(zip(estimator.needs, supplied, strict=True))
            estimate = estimator(gradient.to_dense(), named)
            gradient = estimate.sparse_mask(gradient.coalesce()) if gradient.is_sparse else estimate
        return gradient if clipped is None else zero_clipped(gradient, clipped), of_step, None, None, None


class CodedGradient(torch.autograd.Function):
    """Only the backward codec, after a forward codec that autograd follows by itself."""

    @staticmethod
    def forward(ctx: Any, coded: Tensor, quantizer: "Quantizer", axes: Axes, parameter: list[Tensor]) -> Tensor:
        ctx.quantizer, ctx.axes, ctx.parameter = quantizer, axes, parameter[0] if parameter else None
        return coded.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.quantizer.code_gradient(gradient, ctx.axes, ctx.parameter), None, None, None
