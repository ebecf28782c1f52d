"""The products' operations as `torch.library` operators, so that a compiled graph runs the same kernels.

They change the histories of delayed scaling in place, but do not declare that. The compiler would otherwise hand the
backward pass its own copy from the forward pass, which is out of date where a layer has run twice. So the order of
these calls is kept by data: each takes as `after` the result of the `advance_histories` that must come before it.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qgrad.common.torch_private import backward_task, never_compiled, run_while_tracing, without_autocast
from qgrad.kernels.operators import TAGS, key_operand
from qgrad.kernels.portable.products.carrying import delayed_range
from qgrad.kernels.products.cards import TensorCore
from qgrad.kernels.products.carriers import Cast
from qgrad.kernels.products.multiply import card_sums, float_matmul, multiply
from qgrad.kernels.products.operands import Carried, Side, empty_operand, has_scales
from qgrad.kernels.products.precision import FLOAT32_PRODUCTS
from qgrad.kernels.routing import execute

_library = torch.library.Library("qgrad", "FRAGMENT")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = schema.partition("(")[0]
    _library.define(schema, tags=TAGS)
    _library.impl(name, never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"qgrad::{name}", fake, lib=_library)


def advance_histories(
    x: Tensor, other: Tensor | None, histories: Sequence[Tensor], readers: Sequence[int], event: str
) -> Tensor:
    """The operation, except that a checkpoint which recomputes a forward pass begins no step."""
    is_recomputing = event.startswith("begin") and backward_task() is not None
    return execute("advance_histories", False, x, other, histories, readers, "none" if is_recomputing else event)


_define(
    "advance_histories(Tensor x, Tensor? other, Tensor[] histories, int[] readers, str event) -> Tensor",
    advance_histories,
    lambda x, other, histories, readers, event: x.new_empty(len(readers), dtype=torch.float32),
)
_define(
    "delayed_range(Tensor x, Tensor maxima, Tensor latest, bool counts, Tensor? after) -> Tensor",
    lambda x, maxima, latest, counts, after: delayed_range(x, maxima, latest, counts).contiguous(),
    lambda x, *_: x.new_empty(2, 1, dtype=torch.float32),
)


@functools.cache
def _casts(text: str) -> list[Cast]:
    return [Cast(*fields) for fields in json.loads(text)]


def _flat(operands: Sequence[Carried]) -> list[Tensor]:
    return [x for operand in operands for x in operand if x is not None]


def _carry(x: Tensor, casts: str, summed: list[int], keys: list[Any], given: list[Any], latest: list[Any]) -> Any:
    keys = [0 if key is None else key for key in keys]
    sides = list(map(Side, _casts(casts), summed, keys[::2], keys[1::2], given, latest))
    return _flat(execute("carry", False, x, sides))


_define(
    "carry(Tensor x, str casts, int[] summed, Tensor?[] keys, Tensor?[] given, Tensor?[] latest) -> Tensor[]",
    _carry,
    lambda x, casts, summed, *_: _flat([empty_operand(x, *side) for side in zip(_casts(casts), summed, strict=True)]),
)


def traced_carry(x: Tensor, sides: Sequence[Side]) -> list[Carried]:
    """`carry`, by way of its operator."""
    text, has_own = _describe(*[tuple(side.cast) for side in sides])
    keys = [key_operand(key) for side in sides for key in (side.key, side.signs)]
    rest = [side.summed for side in sides], keys, [side.given for side in sides], [side.latest for side in sides]
    results = iter(torch.ops.qgrad.carry(x.detach(), text, *rest))
    return [Carried(next(results), next(results) if has else None) for has in has_own]


@run_while_tracing
def _describe(*casts: tuple[Any, ...]) -> tuple[str, tuple[bool, ...]]:
    return json.dumps(casts), tuple(has_scales(Cast(*cast)) for cast in casts)


def _multiply(a: Tensor, a_scales: Any, b: Tensor, b_scales: Any, bias: Any, *sizes: Any) -> Tensor:
    rows, columns, dtype, core, _ = sizes
    return multiply(Carried(a, a_scales), Carried(b, b_scales), bias, rows, columns, dtype, _core(core))


def _core(numbers: Sequence[int] | None) -> Any:
    return None if numbers is None else TensorCore(numbers[0], numbers[1], numbers[2], bool(numbers[3]))


_define(
    "multiply(Tensor a, Tensor? a_scales, Tensor b, Tensor? b_scales, Tensor? bias, SymInt rows, SymInt columns, "
    "ScalarType dtype, int[]? core, Tensor? after) -> Tensor",
    _multiply,
    lambda a, _, b, __, bias, rows, columns, dtype, *rest: a.new_empty(a.shape[0], rows, columns, dtype=dtype),
)
_define(
    "card_sums(Tensor a, Tensor b, int[] core, Tensor? addend) -> Tensor",
    lambda a, b, core, addend: card_sums(a, b, _core(core), addend),
    lambda a, b, *_: a.new_empty(*a.shape[:2], b.shape[2], dtype=torch.float32),
)
_define(
    "float_matmul(Tensor a, Tensor b, Tensor? after) -> Tensor",
    lambda a, b, after: float_matmul(a, b).contiguous(),
    lambda a, b, after: a.new_empty(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]),
)


def _in_float32(operation: Any, x: Tensor, *rest: Any) -> Any:
    """The operation with contiguous results, as the compiler has been told. torch may run a convolution as matmuls."""
    with FLOAT32_PRODUCTS[x.device.type, "conv"], FLOAT32_PRODUCTS[x.device.type, "matmul"], without_autocast():
        result = operation(x, *rest)
    return result.contiguous() if isinstance(result, Tensor) else [x.contiguous() for x in result if x is not None]


def _note_convolution(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, weight, bias, *ctx.settings = inputs
    ctx.bias_shape = None if bias is None else list(bias.shape)
    ctx.save_for_backward(x, weight)


def _convolution_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [bool(need) for need in ctx.needs_input_grad[:3]]
    found = iter(
        torch.ops.qgrad.convolution_backward(gradient, *ctx.saved_tensors, ctx.bias_shape, *ctx.settings, wanted)
    )
    return *(next(found) if need else None for need in wanted), *[None] * len(ctx.settings)


def _wanted_gradients(*arguments: Any) -> list[Tensor | None]:
    found = torch.ops.aten.convolution_backward(*arguments)
    return [x if need else None for x, need in zip(found, arguments[-1], strict=True)]


_SETTINGS = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups"
)
_convolution = functools.partial(_in_float32, torch.ops.aten.convolution)
_convolution_backward = functools.partial(_in_float32, _wanted_gradients)
_define(f"convolution(Tensor x, Tensor weight, Tensor? bias, {_SETTINGS}) -> Tensor", _convolution, _convolution)
_define(
    f"convolution_backward(Tensor gradient, Tensor x, Tensor weight, SymInt[]? bias_shape, {_SETTINGS}, bool[] wanted) "
    "-> Tensor[]",
    _convolution_backward,
    _convolution_backward,
)
torch.library.register_autograd(
    "qgrad::convolution", _convolution_gradients, setup_context=_note_convolution, lib=_library
)
