"""Each operation as a `torch.library` operator, so that a compiled or exported graph runs the same kernels.

Formats and groupings travel as text, so a saved graph needs nothing but `import qgrad`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qgrad.common import capture
from qgrad.common.torch_private import never_compiled, run_while_tracing
from qgrad.kernels.formats import HEADER_BYTES, Element, Format, parse_format
from qgrad.kernels.interface import PARAMETERS, TRACED
from qgrad.kernels.layout import SCALE_ROWS, Grouping
from qgrad.kernels.random import as_int64, draw_key
from qgrad.kernels.routing import execute

_library = torch.library.Library("qgrad", "DEF")
_serials = itertools.count(1)
_TYPES = {
    **dict.fromkeys(("x", "data", "codes", "a", "b", "coded", "clipped"), "Tensor"),
    **dict.fromkeys(("given", "key", "out"), "Tensor?"),
    **dict.fromkeys(("element", "held", "smaq"), "str"),
    **dict.fromkeys(("bits", "width", "axis"), "int"),
    **{"grouping": "str?", "shape": "SymInt[]", "count": "SymInt", "dtype": "ScalarType", "chunk": "int?"},
}
_RESULTS = {"overwrite": "()", "round_and_find_clipped": "(Tensor, Tensor)", "encode": "(Tensor, Tensor)"}
# A key is read on the host, so a CUDA graph would replay the random bits that it was recorded with.
TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)


def call(operation: str, in_float64: bool, *arguments: Any) -> Any:
    """What `execute` gives, by way of the operator."""
    traced = [_to_operator(name, value) for name, value in zip(PARAMETERS[operation], arguments, strict=True)]
    return getattr(torch.ops.qgrad, operation)(*traced, in_float64)


def _to_operator(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return None if name == "out" else value.detach()
    if isinstance(value, Format):
        return value.text
    if name == "grouping" and value is not None:
        return f"{value.scale} {value.axis} {value.square}"
    if name == "key":
        return key_operand(value)
    return value


def key_operand(key: int | Tensor) -> Tensor | None:
    """A key as an operator takes it. None stands for 0."""
    if isinstance(key, Tensor):
        return key
    return None if key == 0 else torch.full((), as_int64(key), dtype=torch.int64, device="cpu")


@functools.cache
def _parse_grouping(text: str) -> Grouping:
    scale, axis, square = text.split()
    return Grouping(int(scale) if scale.isdecimal() else scale, None if axis == "None" else int(axis), square == "True")


def _from_operator(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return _parse_grouping(value) if name == "grouping" else parse_format(value)
    return 0 if name == "key" and value is None else value


def _parsed(operation: str, arguments: Sequence[Any]) -> dict[str, Any]:
    return {name: _from_operator(name, value) for name, value in zip(PARAMETERS[operation], arguments, strict=False)}


@never_compiled  # where a graph breaks at an operator, the compiler would trace on into the kernels
def _run(operation: str, *arguments: Any) -> Any:
    result = execute(operation, arguments[-1], *_parsed(operation, arguments).values())
    if operation == "encode":  # an operator's results must be tensors with memory of their own
        return result[0], torch.as_tensor(result[1], device=result[0].device).clone()
    return result.to(arguments[0].device) if operation == "tally" and not arguments[0].is_mps else result


def _bytes(like: Tensor, count: Any) -> Tensor:
    return like.new_empty(count, dtype=torch.uint8)


def _fake_encode(x: Tensor, element: Element, grouping: Grouping | None, **_: Any) -> tuple[Tensor, Tensor]:
    sections = element.section_bytes(x.numel(), 0 if grouping is None else grouping.total(x.shape))
    return _bytes(x, sum(sections)), x.new_empty((), dtype=torch.bool)


def _fake_hadamard(x: Tensor, width: int, axis: int, **_: Any) -> Tensor:
    shape = list(x.shape)
    shape[axis] = (shape[axis] + width - 1) // width * width
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _values(x: Tensor, **_: Any) -> Tensor:
    return torch.empty_like(x)


def _mask(x: Tensor, **_: Any) -> Tensor:
    return torch.empty_like(x, dtype=torch.bool)


_FAKES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("round_values", "smaq_round", "s2fp8_round"), _values),
    **dict.fromkeys(("find_clipped", "smaq_clipped"), _mask),
    **dict.fromkeys(
        ("decode", "smaq_decode", "s2fp8_decode"), lambda data, shape, dtype, **_: data.new_empty(shape, dtype=dtype)
    ),
    "overwrite": lambda **_: None,
    "round_and_find_clipped": lambda x, **_: (_values(x), _mask(x)),
    "encode": _fake_encode,
    "find_scales": lambda x, grouping, **_: x.new_empty(SCALE_ROWS, grouping.total(x.shape), dtype=torch.float32),
    "mean_magnitudes": lambda x, grouping: x.new_empty(grouping.total(x.shape), dtype=torch.float32),
    "pack_codes": lambda codes, bits: _bytes(codes, (codes.numel() * bits + 7) // 8),
    "unpack_codes": lambda data, bits, count: data.new_empty(count, dtype=torch.int32),
    "fingerprint": lambda codes, **_: codes.new_empty((), dtype=torch.int64),
    "smaq_counts": lambda x, smaq: x.new_empty(2, dtype=torch.int64),
    "smaq_encode": lambda x, **_: _bytes(x, torch.library.get_ctx().new_dynamic_size()),
    "s2fp8_encode": lambda x, **_: _bytes(x, math.prod(x.shape) + HEADER_BYTES),
    "hadamard": _fake_hadamard,
    "matmul": lambda a, b, **_: a.new_empty(*a.shape[:2], b.shape[2]),
    "tally": lambda x, **_: x.new_empty(7, dtype=torch.float64),
}


def _define(operation: str) -> None:
    def fake(*arguments: Any) -> Any:
        return _FAKES[operation](**_parsed(operation, arguments))

    arguments = ", ".join(f"{_TYPES[name]} {name}" for name in PARAMETERS[operation])
    if operation == "overwrite":
        arguments = arguments.replace("Tensor x", "Tensor(a!) x")
    _library.define(f"{operation}({arguments}, bool in_float64) -> {_RESULTS.get(operation, 'Tensor')}", tags=TAGS)
    _library.impl(operation, functools.partial(_run, operation), "CompositeExplicitAutograd")
    torch.library.register_fake(f"qgrad::{operation}", fake, lib=_library)


for _operation in TRACED:
    _define(_operation)


@run_while_tracing
def next_serial() -> int:
    """A number that tells a traced draw from all others: torch 2.11 would merge two with the same arguments."""
    return next(_serials)


def _draw_key(after: Tensor, device: torch.device, serial: int = 0) -> Tensor:
    if capture.is_capturing(after.device):
        capture.refuse_frozen_key()
    return torch.tensor(draw_key(), device=device)


# Inductor would replace `randint` with a generator of its own. `device` tells a checkpoint whose state to restore.
_library.define(
    "draw_key(Tensor after, *, Device device, int serial=0) -> Tensor", tags=(*TAGS, torch.Tag.nondeterministic_seeded)
)
_library.impl("draw_key", _draw_key, "CompositeExplicitAutograd")
torch.library.register_fake(
    "qgrad::draw_key", lambda after, device, serial=0: torch.empty((), dtype=torch.int64, device=device), lib=_library
)
