"""The multiply-adds of a model, and those times the bits of their operands, as one pass shows them."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from qgrad.codecs import Codec
from qgrad.common.tables import format_table
from qgrad.errors import SettingError
from qgrad.metrics import meter
from qgrad.nn.calls import attention
from qgrad.nn.calls.operations import BY_FUNCTION_NAME, CASTS, KEEP_THE_GRID, Call
from qgrad.nn.packing.packed_weight import PackedParameter
from qgrad.nn.products.recipes import OPERANDS
from qgrad.nn.quantizers.quantizer import Quantizer
from qgrad.nn.quantizers.watchers import CallWatcher, unwatched
from qgrad.nn.rules.selection import layers_of
from qgrad.optim.quantize import QuantizedOptimizer

FIGURES = ("macs", "bops", "macs_training", "bops_training")

_PASS_ON = {*KEEP_THE_GRID, *CASTS, "repeat_interleave", "expand_as", "unfold", "dropout", "dropout2d"}
_CONTRACTIONS = ("dot", "vdot", "inner", "outer", "tensordot")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@dataclass(frozen=True)
class Costs:
    """Per example. Printing it gives a table.

    Attributes:
        layers: By the path of each module that multiplies, its macs, bops, macs_training and bops_training.
    """

    layers: Mapping[str, Mapping[str, float]]

    def summary(self) -> dict[str, float]:
        """The totals, under the keys cost/macs and so on."""
        return {f"cost/{name}": _plain(sum(layer[name] for layer in self.layers.values())) for name in FIGURES}

    def by_layer(self) -> list[dict[str, Any]]:
        """A row for each layer, with its `path`."""
        return [{"path": path, **figures} for path, figures in self.layers.items()]

    def __str__(self) -> str:
        rows = [(path or "(model)", figures.values()) for path, figures in self.layers.items()]
        cells = [(name, *(f"{x:,.0f}" for x in row)) for name, row in (*rows, ("total", self.summary().values()))]
        return format_table(("layer", *FIGURES), cells)


def count_costs(model: nn.Module, inputs: Tensor | Mapping[str, Any], optimizer: Optimizer | None = None) -> Costs:
    """Run one batch through `model` in eval mode, and count its products. It changes no state and no generator.

    Args:
        inputs: A tensor, or the model's keyword arguments. The first axis of the first tensor counts the examples.
        optimizer: One from `quantize_optimizer`, if it stores weights in a codec that no layer has.

    >>> model = quantize_model(nn.Linear(3, 2), Rule(weight="int4", input="int8"))
    >>> costs = count_costs(model, torch.ones(5, 3)).summary()
    >>> costs["cost/macs"], costs["cost/bops"]
    (6, 192)
    """
    given = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    first = next((x for x in given if isinstance(x, Tensor)), None)
    if first is None or not first.dim() or not len(first):
        raise SettingError("inputs must be a batch of one example or more: a tensor, or a mapping that holds one.")
    counter, modes = _Counter(model), {module: module.training for module in model.modules()}
    for parameter, coding in optimizer.weight_codings().items() if isinstance(optimizer, QuantizedOptimizer) else ():
        counter.known[parameter] = _Known(_bits_of(coding.codec, parameter))
    devices = [] if first.device.type in ("cpu", "meta") else [first.device]
    generators = torch.random.fork_rng(devices, device_type=first.device.type if devices else "cuda")
    try:
        with torch.no_grad(), generators, meter.paused():
            model.eval()
            with counter.following():
                model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
    finally:
        for module in model.modules():  # a site that the pass has made follows its family
            module.training = modes.setdefault(module, model.training)
            modes |= {child: module.training for child in module.children() if child not in modes}
    layers: dict[str, dict[str, float]] = {}
    for product in counter.products:
        totals = layers.setdefault(product.path, dict.fromkeys(FIGURES, 0))
        for name, figure in zip(FIGURES, product.figures(), strict=True):
            totals[name] += figure
    return Costs({path: {name: _plain(x / len(first)) for name, x in own.items()} for path, own in layers.items()})


def _plain(figure: float) -> float:
    return int(figure) if figure == int(figure) else figure


def _bits_of(codec: Codec, x: Tensor) -> float:
    """Those that reach a multiplier. A code whose length depends on the data counts with its mean length."""
    if isinstance(x, PackedParameter):
        return codec.bits_per_code or float(x.held.reading.bits) / x.numel()
    return codec.bits_per_code or float(codec.size_bits(x.detach())) / max(x.numel(), 1)


@dataclass
class _Product:
    """A forward product, and the two that its backward pass has.

    Attributes:
        bits: Those of its input and its weight as it is given them, and of the gradient that will reach its result.
        recoded: By matmul and operand, the bits that a recipe gives instead.
    """

    path: str
    macs: int
    bits: dict[str, float]
    recoded: dict[tuple[str, str], float] = field(default_factory=dict)
    has_coded_gradient: bool = False

    def figures(self) -> tuple[float, ...]:
        bops = {
            matmul: self.macs * math.prod(self.recoded.get((matmul, name), self.bits[name]) for name in operands)
            for matmul, operands in OPERANDS.items()
        }
        return self.macs, bops["output"], len(bops) * self.macs, sum(bops.values())


@dataclass(frozen=True)
class _Known:
    """The bits of a tensor's values if they are coded, and the products that its gradient will reach unchanged."""

    bits: float | None = None
    products: tuple[_Product, ...] = ()
    is_identity: bool = False


class _Counter(CallWatcher):
    follows_rerouted = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.products: list[_Product] = []
        self.known = WeakIdKeyDictionary()
        self._paths = {layer.module: layer.paths[0] for layer in layers_of(model)}
        self._running, self._thread = [""], threading.get_ident()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Hooks on all modules at once reach the sites that only this pass makes, and leave the model untouched."""
        before = modules.register_module_forward_pre_hook(self._enter)
        with before, modules.register_module_forward_hook(self._leave), self:
            yield

    def _enter(self, module: nn.Module, _: object) -> None:
        if threading.get_ident() == self._thread:
            self._running.append(self._paths.get(module, self._running[-1]))

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread:
            self._running.pop()
            if isinstance(module, Quantizer) and args and not module._is_off:
                unwatched(self._saw_site, module, args[0], result)

    def _saw_site(self, site: Quantizer, x: Tensor, coded: Tensor) -> None:
        known = self._of(x)
        for product in known.products:
            if site.backward_codec is not None and not product.has_coded_gradient:  # the nearest codes it last
                product.bits["grad"], product.has_coded_gradient = _bits_of(site.backward_codec, x), True
        bits = known.bits if site.forward_codec is None else _bits_of(site.forward_codec, x)
        self.known[coded] = _Known(bits, known.products)

    def saw_matmuls(self, matmuls: Any, x: Tensor, weight: Tensor, result: Tensor, summed: int) -> None:
        product = self._count(result.numel() * summed, x, weight, result)
        for matmul, operands in OPERANDS.items():
            for name in operands:
                if (site := matmuls._modules.get(f"{matmul}_{name}")) is not None:
                    like = {"input": x, "weight": weight, "grad": result}[name]
                    product.recoded[matmul, name] = _bits_of(site.forward_codec or site.backward_codec, like)
                elif matmul in matmuls._hadamard_widths:  # rotated, it is no longer on any grid
                    product.recoded[matmul, name] = 8 * result.element_size()
                elif matmul != "output" and name in matmuls._from_forward:
                    product.recoded[matmul, name] = product.recoded["output", name]

    def _of(self, x: Any) -> _Known:
        return self.known.get(x, _Known()) if isinstance(x, Tensor) else _Known()

    def _bits(self, x: Tensor | None, like: Tensor) -> float:
        return min(self._of(x).bits or math.inf, 8 * (like if x is None else x).element_size())

    def _count(self, macs: int, x: Tensor | None, weight: Tensor, result: Tensor, is_last: bool = True) -> _Product:
        """`x` is None for a float tensor within a fused function. Only the last product's result comes out of one."""
        bits = {"input": self._bits(x, result), "weight": self._bits(weight, result), "grad": 8 * result.element_size()}
        self.products.append(product := _Product(self._running[-1], macs, bits))
        if is_last:
            self.known[result] = _Known(None, (product,))
        return product

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = "" if self.depth else getattr(function, "__name__", ""), kwargs or {}
        if name == "multi_head_attention_forward":  # torch's own would hide its products
            with self:
                return attention.multi_head(attention.Coders(None, None, None, None), *args, **kwargs)
        result = function(*args, **kwargs)
        if name and isinstance(result, Tensor | tuple | list):
            self._note(name, function, args, kwargs, result)
        return result

    def _note(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
        operation, tensors = BY_FUNCTION_NAME.get(name), [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if operation in ("matmul", "linear", "conv", "einsum"):
            self._note_product(Call(function, name, args, kwargs), result)
        elif name == "scaled_dot_product_attention":
            query, key, value = (
                args[at] if at < len(args) else kwargs[x] for at, x in enumerate(attention.TENSORS[:3])
            )
            pairs = result.numel() // max(value.shape[-1], 1) * key.shape[-2]
            self._count(pairs * query.shape[-1], query, key, result, is_last=False)
            self._count(pairs * value.shape[-1], None, value, result)
        elif name in _TRANSPOSED:
            self._count(tensors[0].numel() * math.prod(tensors[1].shape[1:]), tensors[0], tensors[1], result)
        elif name in _CONTRACTIONS:  # each summed value is in both operands, and each other in one and the result
            a, b = tensors[:2]
            self._count(math.isqrt(a.numel() * b.numel() * result.numel()), a, b, result)
        elif name in ("grouped_mm", "_grouped_mm"):
            self._count(result.numel() * tensors[0].shape[-1], tensors[0], tensors[1], result)
        elif name == "bilinear":
            self._count(result.numel() * math.prod(tensors[2].shape[1:]), tensors[0], tensors[2], result)
        elif name.removesuffix("_cell") in _RECURRENT:
            self._note_recurrence(name, args, result)
        elif name == "eye":
            self.known[result] = _Known(is_identity=True)
        elif name in _PASS_ON or name == "embedding" or operation in ("relu", "max_pool", "cat"):
            self._pass_on(args[1] if name == "embedding" else args[0] if args else None, result)
        elif name == "copy_":
            self.known[result] = self._of(args[1])
        elif args and result is args[0] and isinstance(result, Tensor) and name.endswith("_"):  # changed in place
            self.known.pop(result, None)

    def _pass_on(self, source: Any, result: Any) -> None:
        parts = [self._of(x) for x in (source if isinstance(source, list | tuple) else [source])]
        bits = [part.bits for part in parts if part.bits is not None]
        products = tuple(product for part in parts for product in part.products)
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, Tensor) and x is not source:
                self.known[x] = _Known(max(bits) if bits and len(bits) == len(parts) else None, products)

    def _note_product(self, call: Call, result: Tensor) -> None:
        if len(call.factors) != 2:
            return
        a, b = (factor.tensor for factor in call.factors)
        if call.operation == "linear" and self._of(b).is_identity:  # a quantized attention layer's stand-in
            self._pass_on(a, result)
        elif call.operation == "einsum":
            self._count(result.numel() * _summed_by(call.args[0], a, b), a, b, result)
        else:
            self._count(
                result.numel() * (math.prod(b.shape[1:]) if call.operation == "conv" else a.shape[-1]), a, b, result
            )

    def _note_recurrence(self, name: str, args: Any, result: Any) -> None:
        """Each matrix multiplies one vector a step. Only the sequence that goes in can be coded."""
        x, output = args[0], result if isinstance(result, Tensor) else result[0]
        if name.endswith("_cell"):
            matrices, firsts = args[2:4], [0]
        else:
            at = 3 if isinstance(args[1], Tensor) and not args[1].is_floating_point() else 2  # after a pack's sizes
            matrices, layers, directions = [w for w in args[at] if w.dim() == 2], args[at + 2], 1 + args[at + 5]
            firsts = [way * len(matrices) // (layers * directions) for way in range(directions)]
        for number, matrix in enumerate(matrices):
            steps = math.prod(x.shape[:-1])
            self._count(steps * matrix.numel(), x if number in firsts else None, matrix, output, is_last=False)


def _summed_by(equation: Any, a: Tensor, b: Tensor) -> int:
    """The terms in each value of an einsum's result."""
    if not isinstance(equation, str):  # torch turns lists of numbers into an equation before it multiplies
        return 0
    terms, _, kept = equation.replace(" ", "").partition("->")
    sizes = []
    for term, x in zip(terms.split(","), (a, b), strict=True):
        before, _, after = term.partition("...")
        sizes.append(dict(zip(before, x.shape, strict=False)) | dict(zip(after[::-1], x.shape[::-1], strict=False)))
    return math.prod(max(own[letter] for own in sizes) for letter in sizes[0].keys() & sizes[1].keys() - set(kept))
