"""Runs the three matmuls of one layer, with coded operands and under a narrow accumulator."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qgrad.kernels import dispatch
from qgrad.metrics import meter
from qgrad.nn.accumulation import Accumulator
from qgrad.nn.lowering import Dense, Factor, Patches
from qgrad.nn.operands import History, MatmulSite, OperandSite
from qgrad.nn.recipes import OPERANDS, Matmuls

MATMULS = "matmuls"
"""The slot of a layer's `quantizers` that holds its `LayerMatmuls`."""


class LayerMatmuls(nn.Module):
    """Stands in for a layer's own linear map or convolution. Its children are the sites."""

    def __init__(self, path: str, matmuls: Matmuls, accumulator: Accumulator | None) -> None:
        super().__init__()
        self.path, self.accumulator, self.has_run = path, accumulator, False
        self._hadamard_widths = {name: op.hadamard for name, _, op in matmuls.operands() if op.hadamard}
        for name, tensor, operand in matmuls.operands():
            if operand.codec is not None:
                self.add_module(f"{name}_{tensor}", OperandSite(path, name, tensor, operand))
        if accumulator is not None:
            options = f"chunk {accumulator.chunk}" if accumulator.chunk else ""
            self.accumulate = MatmulSite(path, "accumulate", accumulator.codec, accumulator.codec, options)
        self._histories = [module for module in self.modules() if isinstance(module, History)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_mixers" in state:  # version 1 pickled the matrices
            state["_hadamard_widths"] = {name: len(matrix) for name, matrix in state.pop("_mixers").items()}
        super().__setstate__(state)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs_first: bool = False) -> Tensor:
        """`functional.linear`; with `inputs_first`, for a weight of shape (inputs, outputs)."""
        if not x.dim() or x.shape[-1] != weight.shape[not inputs_first]:
            raise ValueError(f"'{self.path}' takes {weight.shape[not inputs_first]} features, not {tuple(x.shape)}.")
        rows = x[None] if x.dim() == 1 else x.flatten(0, -2)
        y = self._run(Dense(inputs_first), rows, weight, bias)
        return y.view(*x.shape[:-1], y.shape[-1])

    def convolve(self, layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The convolution of `layer`."""
        if x.dim() == weight.dim() - 1:
            return self.convolve(layer, x[None], weight, bias)[0]
        if x.dim() != weight.dim() or x.shape[1] != weight.shape[1] * layer.groups:
            raise ValueError(f"'{self.path}' cannot convolve {tuple(x.shape)} with a weight of {tuple(weight.shape)}.")
        if any(padding := layer._reversed_padding_repeated_twice):
            x = functional.pad(x, padding, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
        return self._run(Patches(layer.stride, layer.dilation, layer.groups), x, weight, bias)

    def _run(self, layout: Dense | Patches, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.has_run:
            self._note_first_run()
        if self._histories and self.training:
            self._begin_step(any(tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)))
        device = x.device.type
        follows_autocast = x.dtype is not torch.float64 and _is_autocasting(device)
        y = _ThreeMatmuls.apply(x, weight, bias, self, layout)
        return y.to(torch.get_autocast_dtype(device) if follows_autocast else x.dtype)

    def _note_first_run(self) -> None:
        self.has_run = True
        for site in self.children():
            site.fired = True  # type: ignore[assignment]

    @torch._disable_dynamo
    def _begin_step(self, has_backward: bool) -> None:
        if meter.backward_pass() is None:  # otherwise a checkpoint is recomputing
            for history in self._histories:
                history.begin_step()
            if torch.is_grad_enabled() and not has_backward:  # a frozen layer's step is its forward pass
                self.end_step()

    def end_step(self) -> None:
        """Let the next forward pass file this step's maxima."""
        for history in self._histories:
            history.ended.fill_(True)

    def multiply(self, matmul: str, factors: tuple[Factor, Factor], weight: Tensor, training: bool) -> Tensor:
        """The product of the coded `factors`, in float32 or wider: hardware never holds decoded values in 16 bits."""
        dtype, coded = torch.promote_types(weight.dtype, torch.float32), []
        for tensor, (matrix, summed), wanted in zip(OPERANDS[matmul], factors, (-1, -2), strict=True):
            if matmul in self._hadamard_widths:
                wide = matrix.double() if dtype is torch.float64 else matrix
                matrix = dispatch.hadamard(wide, self._hadamard_widths[matmul], summed)
            matrix = matrix.to(dtype)
            site: Any = self._modules.get(f"{matmul}_{tensor}")
            if site is not None:
                matrix = site.code(matrix, summed, weight, training)
            coded.append(matrix if summed == wanted else matrix.mT)
        return torch.matmul(*coded) if self.accumulator is None else self.accumulator.multiply(*coded)

    def load_histories(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Take the histories out of `state_dict`. Where it has none, as a float model's, they start afresh."""
        for name, buffer in self.named_buffers():
            saved = state_dict.pop(prefix + name, None)
            if saved is not None and saved.shape != buffer.shape:
                raise RuntimeError(f"{prefix}{name}: the saved history has {len(saved)} steps, not {len(buffer)}.")
            buffer.zero_() if saved is None else buffer.copy_(saved)

    def extra_repr(self) -> str:
        return ", ".join(f"{site.role}=({site.extra_repr()})" for site in self.children())


def _is_autocasting(device: str) -> bool:
    has_autocast = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)  # torch 2.9 cannot trace that
    return has_autocast and torch.is_autocast_enabled(device)


def _product(ctx: Any, matmul: str, x: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
    if _is_autocasting(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return _product(ctx, matmul, x, weight, gradient)
    product = ctx.matmuls.multiply(matmul, ctx.layout.factors(matmul, x, weight, gradient), weight, ctx.training)
    return ctx.layout.arrange(matmul, product, x, weight)


class _ThreeMatmuls(torch.autograd.Function):
    """Each matmul codes its operands afresh, from the values that the layer was given."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matmuls: LayerMatmuls, layout: Dense | Patches
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.matmuls, ctx.layout, ctx.training = matmuls, layout, matmuls.training
        y = _product(ctx, "output", x, weight, x)
        if bias is not None:
            y += bias.view(-1, *[1] * (y.dim() - 2))
        return y.detach()  # a view made in here would refuse a following in-place op

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"'{ctx.matmuls.path}' has matmuls or accumulate, so it has no second derivatives.")
        x, weight = ctx.saved_tensors
        for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
        if ctx.training:
            ctx.matmuls.end_step()
        return (
            _product(ctx, "input_grad", x, weight, gradient) if for_input else None,
            _product(ctx, "weight_grad", x, weight, gradient) if for_weight else None,
            gradient.sum((0, *range(2, gradient.dim()))) if for_bias else None,
            None,
            None,
        )
