"""Runs the three matmuls of one layer, with coded operands and under a narrow accumulator."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from qgrad.codecs.base import Codec
from qgrad.common.torch_private import never_compiled, padding_of
from qgrad.kernels import dispatch
from qgrad.metrics.reporting import parameter_listeners
from qgrad.nn.packing.deferred import Deferred, values_of
from qgrad.nn.products.accumulation import Accumulators, NarrowAccumulator
from qgrad.nn.products.lowering import Batched, Dense, Factor, Layout, Patches
from qgrad.nn.products.operands import MatmulSite, OperandSite, SumSite
from qgrad.nn.products.recipes import OPERANDS, Matmuls
from qgrad.nn.quantizers.ranges import histories_of
from qgrad.nn.quantizers.watchers import unwatched, watchers

MATMULS = "matmuls"
"""The key of a layer's `quantizers` that holds its `LayerMatmuls`."""


class LayerMatmuls(nn.Module):
    """Stands in for a layer's own linear map or convolution. Its children are the sites."""

    _is_off = False
    _fresh_signs: frozenset[str] = frozenset()
    _from_forward: frozenset[str] = frozenset()
    """The tensors, of input and weight, that the backward matmuls take as the forward one coded them."""

    def __init__(self, path: str, matmuls: Matmuls, accumulator: Accumulators | None) -> None:
        super().__init__()
        self.path, self.accumulator, self.has_run = path, accumulator, False
        self._hadamard_widths = {name: op.hadamard for name, _, op in matmuls.operands() if op.hadamard}
        self._fresh_signs = frozenset(name for name, _, op in matmuls.operands() if op.fresh_signs)
        self._from_forward = frozenset(tensor for _, tensor, op in matmuls.operands() if op.from_forward)
        for name, tensor, operand in matmuls.operands():
            if operand.codec is not None:
                self.add_module(f"{name}_{tensor}", OperandSite(path, name, tensor, operand))
        if isinstance(accumulator, dict):
            for name, own in accumulator.items():
                self.add_module(f"{name}_accumulate", SumSite(path, name, own.codec, _options_of(own)))
        elif accumulator is not None:
            codec = accumulator.codec
            self.accumulate = MatmulSite(path, "accumulate", codec, codec, _options_of(accumulator))
        self._histories = histories_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_mixers" in state:  # version 1 pickled the matrices
            state["_hadamard_widths"] = {name: len(matrix) for name, matrix in state.pop("_mixers").items()}
        super().__setstate__(state)

    def copy_for(self, path: str, role: str) -> "LayerMatmuls":
        """An independent copy for one call in the module at `path`; `role` is such as matmul0.matmuls."""
        twin = copy.deepcopy(self)
        twin.path = path
        site: Any
        for site in twin.children():
            site.path, site.role = path, f"{role.rpartition('.')[0]}.{site.role}"
        return twin

    @property
    def has_state(self) -> bool:
        """Whether it keeps histories."""
        return bool(self._histories)

    @property
    def forward_weight_codec(self) -> Codec | None:
        """The codec that the forward matmul reads the weight in, in squares if it does so."""
        site: Any = self._modules.get("output_weight")
        return None if site is None else site.codec

    @property
    def codes_forward_operands(self) -> bool:
        """Whether the forward matmul codes or rotates what the layer gives it."""
        return bool(self._modules.keys() & {"output_input", "output_weight"}) or "output" in self._hadamard_widths

    def accumulator_of(self, matmul: str) -> NarrowAccumulator | None:
        """That of one matmul, in the codec that its site has now."""
        given = self.accumulator.get(matmul) if isinstance(self.accumulator, dict) else self.accumulator
        if given is None:
            return None
        codec: Any = self._site_of_sums(matmul).forward_codec or self._site_of_sums(matmul).backward_codec
        return given if codec is given.codec else replace(given, codec=codec)

    def _site_of_sums(self, matmul: str) -> Any:
        return self._modules[f"{matmul}_accumulate" if isinstance(self.accumulator, dict) else "accumulate"]

    def sums_the_bias(self, matmul: str) -> bool:
        """Whether the accumulator of the output takes in the bias, or that of `weight_grad` forms its gradient."""
        return (accumulator := self.accumulator_of(matmul)) is not None and accumulator.starts_at_the_bias

    def stored_weight_codec(self, weight: Tensor) -> Codec | None:
        """`forward_weight_codec` with its delayed range. None if the weight is rotated first."""
        site: Any = self._modules.get("output_weight")
        if site is None or "output" in self._hadamard_widths:
            return None
        ends = None if site.history is None else site.history.range_for(weight, training=False)
        return site.codec if ends is None else site.codec.with_range(ends)

    def product(self, a: Tensor, b: Tensor, is_parameter: bool) -> Tensor:
        """`a @ b`, where `a` takes the place of the input and `b` that of the weight, which it may be."""
        if b.dim() <= 2:
            y = self.linear(a, b[:, None] if b.dim() == 1 else b, None, True, is_parameter)
            return y.squeeze(-1) if b.dim() == 1 else y
        left = a[None] if a.dim() == 1 else a
        batch = torch.broadcast_shapes(left.shape[:-2], b.shape[:-2])
        y = self._run(Batched(), left.expand(*batch, -1, -1), b.expand(*batch, -1, -1), None, is_parameter)
        return y.squeeze(-2) if a.dim() == 1 else y

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs_first: bool = False, is_parameter: bool = True
    ) -> Tensor:
        """`functional.linear`; with `inputs_first`, for a weight of shape (inputs, outputs)."""
        if not x.dim() or x.shape[-1] != weight.shape[not inputs_first]:
            raise ValueError(f"'{self.path}' takes {weight.shape[not inputs_first]} features, not {tuple(x.shape)}.")
        rows = x[None] if x.dim() == 1 else x.flatten(0, -2)
        y = self._run(Dense(inputs_first), rows, weight, bias, is_parameter)
        return y.view(*x.shape[:-1], y.shape[-1])

    def convolve(self, layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The convolution of `layer`."""
        if x.dim() == weight.dim() - 1:
            return self.convolve(layer, x[None], weight, bias)[0]
        if x.dim() != weight.dim() or x.shape[1] != weight.shape[1] * layer.groups:
            raise ValueError(f"'{self.path}' cannot convolve {tuple(x.shape)} with a weight of {tuple(weight.shape)}.")
        if any(padding := padding_of(layer)):
            x = functional.pad(x, padding, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
        return self._run(Patches(layer.stride, layer.dilation, layer.groups), x, weight, bias)

    def _run(self, layout: Layout, x: Tensor, weight: Tensor, bias: Tensor | None, is_parameter: bool = True) -> Tensor:
        if not self.has_run:
            self._note_first_run()
        if self._histories and self.training:
            unwatched(
                self._begin_step, any(tensor is not None and tensor.requires_grad for tensor in (x, weight, bias))
            )
        device = x.device.type
        follows_autocast = x.dtype is not torch.float64 and _is_autocasting(device)
        y = unwatched(_ThreeMatmuls.apply, x, weight, bias, self, layout, is_parameter)
        for watcher in watchers():
            summed = weight.shape[1:].numel() if isinstance(layout, Patches) else x.shape[-1]
            unwatched(watcher.saw_matmuls, self, x, weight, y, summed)
        return y.to(torch.get_autocast_dtype(device) if follows_autocast else x.dtype)

    def _note_first_run(self) -> None:
        self.has_run = True
        for site in self.children():
            site.fired = True  # type: ignore[assignment]

    @never_compiled
    def _begin_step(self, has_backward: bool) -> None:
        for history in self._histories:
            history.begin_step(has_backward)

    def end_step(self) -> None:
        """Let the next forward pass file this step's maxima."""
        for history in self._histories:
            history.ended.fill_(True)

    def code_operands(
        self, matmul: str, factors: tuple[Factor, Factor], weight: Tensor, training: bool, is_parameter: bool
    ) -> list[Factor]:
        """The `factors` rotated and coded, in float32 or wider: hardware never holds decoded values in 16 bits."""
        dtype, coded = torch.promote_types(weight.dtype, torch.float32), []
        signs = (dispatch.fresh_key(factors[0].matrix),) if matmul in self._fresh_signs else ()
        for tensor, (matrix, summed) in zip(OPERANDS[matmul], factors, strict=True):
            if matmul in self._hadamard_widths:
                wide = matrix.double() if dtype is torch.float64 else matrix
                matrix = dispatch.hadamard(wide, self._hadamard_widths[matmul], summed, *signs)
            matrix = matrix.to(dtype)
            site: Any = self._modules.get(f"{matmul}_{tensor}")
            if site is not None:
                matrix = site.code(matrix, summed, weight if is_parameter else None, training)
            coded.append(Factor(matrix, summed))
        return coded

    @property
    def can_code_again(self) -> bool:
        """Whether the backward pass starts from the forward matmul's weight, and can make that again to the bit."""
        site: Any = self._modules.get("output_weight")
        return "weight" in self._from_forward and site.history is None and not site.codec.may_draw_random_bits

    def as_the_output_read(self, layout: Layout, x: Tensor, weight: Tensor) -> Tensor:
        """That weight, in its own shape."""
        site: Any = self._modules["output_weight"]
        matrix, summed = layout.factors("output", x, weight, x)[1]
        wide = matrix.to(torch.promote_types(weight.dtype, torch.float32))
        return layout.as_weight(site.code(wide, summed, weight, training=False), weight)

    def multiply(self, matmul: str, factors: list[Factor], bias: Tensor | None = None) -> Tensor:
        """The product of coded factors. Its sums start at `bias`, if that is given."""
        coded = [
            matrix if summed == wanted else matrix.mT
            for (matrix, summed), wanted in zip(factors, (-1, -2), strict=True)
        ]
        if (accumulator := self.accumulator_of(matmul)) is None:
            return torch.matmul(*coded)
        a, b = coded
        if bias is not None:
            accumulator, a, b = accumulator.after(values_of(bias).reshape(*b.shape[:-2], 1, -1), a, b)
        return accumulator.multiply(a, b, matmul, owner=self._site_of_sums(matmul))

    def bias_gradient(self, gradient: Tensor) -> Tensor:
        """The sum over all but the features, which are on axis 1."""
        if not self.sums_the_bias("weight_grad"):
            return gradient.sum((0, *range(2, gradient.dim())))
        rows = gradient.transpose(0, 1).flatten(1).to(torch.promote_types(gradient.dtype, torch.float32))
        return self.multiply("weight_grad", [Factor(rows, -1), Factor(rows.new_ones(rows.shape[1], 1), -2)])[:, 0]

    def _load_site(
        self, state_dict: dict[str, Any], prefix: str, device: torch.device | None, missing: list[str]
    ) -> None:
        """Take the histories out of `state_dict`. Where it has none, as a float model's, they start afresh."""
        for name, buffer in self.named_buffers():
            saved = state_dict.pop(prefix + name, None)
            if saved is not None and saved.shape != buffer.shape:
                raise RuntimeError(f"{prefix}{name}: the saved history has {len(saved)} steps, not {len(buffer)}.")
            buffer.zero_() if saved is None else buffer.copy_(saved)

    def extra_repr(self) -> str:
        return ", ".join(f"{site.role}=({site.extra_repr()})" for site in self.children())


def _options_of(accumulator: NarrowAccumulator) -> str:
    options = [accumulator.chunk and f"chunk {accumulator.chunk}", accumulator.starts_at_the_bias and "with the bias"]
    return ", ".join(map(str, filter(None, options)))


def _is_autocasting(device: str) -> bool:
    has_autocast = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)  # torch 2.9 cannot trace that
    return has_autocast and torch.is_autocast_enabled(device)


def _product(
    ctx: Any, matmul: str, factors: tuple[Factor, Factor], x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, list[Factor]]:
    """The result of one matmul in the layer's own shape, and its coded factors."""
    if _is_autocasting(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return _product(ctx, matmul, factors, x, weight, bias)
    coded = ctx.matmuls.code_operands(matmul, factors, weight, ctx.training, ctx.is_parameter)
    return ctx.layout.arrange(matmul, ctx.matmuls.multiply(matmul, coded, bias), x, weight), coded


class _ThreeMatmuls(torch.autograd.Function):
    """Each matmul codes its operands afresh: from the values that the layer was given, or from the forward one's."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        matmuls: LayerMatmuls,
        layout: Layout,
        is_parameter: bool,
    ) -> Tensor:
        ctx.matmuls, ctx.layout, ctx.training, ctx.is_parameter = matmuls, layout, matmuls.training, is_parameter
        values = values_of(weight)
        first, last = (bias, None) if matmuls.sums_the_bias("output") else (None, bias)
        factors = layout.factors("output", x, values, x)
        y, (coded_input, coded_weight) = _product(ctx, "output", factors, x, values, first)
        rows = as_coded = None
        if "input" in matmuls._from_forward:
            rows = coded_input.matrix.detach()
        ctx.codes_again = isinstance(weight, Deferred) and matmuls.can_code_again  # packed, so keep no float copy
        if "weight" in matmuls._from_forward and not ctx.codes_again:
            as_coded = layout.as_weight(coded_weight.matrix, values)
        if not is_compiling():  # tell `compress_saved` an activation from a parameter
            rows = rows if rows is None else rows.requires_grad_(x.requires_grad)
            if as_coded is not None and is_parameter:
                for listener in parameter_listeners:
                    listener(as_coded)
        if rows is not None and not isinstance(layout, Patches):  # they are the input itself, so keep only them
            ctx.save_for_backward(rows, weight, None, as_coded)
        else:
            ctx.save_for_backward(x, weight, rows, as_coded)
        if last is not None:
            y += last.view(-1, *[1] * (y.dim() - 2))
        return y.detach()  # a view made in here would refuse a following in-place op

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"'{ctx.matmuls.path}' has matmuls or accumulate, so it has no second derivatives.")
        x, weight, patches, as_coded = ctx.saved_tensors
        x, weight = values_of(x), values_of(weight)
        for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
        if ctx.codes_again and for_input:
            as_coded = ctx.matmuls.as_the_output_read(ctx.layout, x, weight)
        if ctx.training:
            ctx.matmuls.end_step()

        def product(matmul: str) -> Tensor:
            factors = ctx.layout.factors(matmul, x, weight if as_coded is None else as_coded, gradient)
            if patches is not None and matmul == "weight_grad":
                factors = factors[0], Factor(patches.mT, -1)
            return _product(ctx, matmul, factors, x, weight)[0]

        return (
            product("input_grad") if for_input else None,
            product("weight_grad") if for_weight else None,
            ctx.matmuls.bias_gradient(gradient) if for_bias else None,
            None,
            None,
            None,
        )
