"""The operations as the rest of qgrad calls them; `interface.Backend` says what each does.

Here a key may be None, to be drawn from torch's global generator. The element operations take empty tensors too.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, float64
from torch.compiler import is_dynamo_compiling

from qgrad.common import capture
from qgrad.common.torch_private import count_dispatch_modes, is_jit_tracing, is_traced_tensor, is_transforming
from qgrad.errors import SettingError
from qgrad.kernels import operators, portable
from qgrad.kernels.formats import Element, Float, Grid, Smaq
from qgrad.kernels.layout import SCALE_ROWS, Grouping
from qgrad.kernels.portable import plain, steps
from qgrad.kernels.portable.elements import values
from qgrad.kernels.portable.fingerprint import FINGERPRINT_KEY
from qgrad.kernels.portable.hadamard import SIGNS_KEY
from qgrad.kernels.random import Key, draw_key, draw_key_tensor, key_from
from qgrad.kernels.routing import execute
from qgrad.kernels.steps import Arithmetic, Batch, Coefficients

_PLAIN = (Tensor, torch.nn.Parameter)
_WORDS = {torch.float16: torch.int16, torch.bfloat16: torch.int16}
_EAGER, _OPERATOR, _TORCH_OPS, _ONNX_OPS = range(4)


def _way(x: Tensor) -> int:
    """Kernels write through raw pointers, which no tracer, transform or tensor subclass sees."""
    if is_dynamo_compiling():
        return _OPERATOR if type(x) in _PLAIN else _TORCH_OPS
    if is_jit_tracing() or is_transforming():
        return _ONNX_OPS if is_exporting_to_onnx() else _TORCH_OPS
    if type(x) in _PLAIN and not count_dispatch_modes():
        return _EAGER
    if is_exporting_to_onnx():
        return _ONNX_OPS
    return _OPERATOR if type(x) in _PLAIN or is_traced_tensor(x) else _TORCH_OPS


def is_exporting_to_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing. It does not import that package, which is slow."""
    return not is_dynamo_compiling() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_plain(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor, and nothing traces or transforms it."""
    return _way(x) == _EAGER


def takes_kernels(x: Tensor) -> bool:
    """Whether the kernels can run on `x`, now or in the graph that is being traced."""
    return _way(x) <= _OPERATOR


def can_read_for_free(x: Tensor) -> bool:
    """Whether Python can look at the values of `x` without waiting for a device or breaking a trace."""
    return _way(x) == _EAGER and x.is_cpu


def _run(way: int, operation: str, in_float64: bool, *arguments: Any) -> Any:
    if way == _EAGER:
        return execute(operation, in_float64, *arguments)
    if way == _OPERATOR:
        return operators.call(operation, in_float64, *arguments)
    if way == _ONNX_OPS and operation != "hadamard":
        if operation not in plain.OPERATIONS:
            raise SettingError(f"ONNX has no form of qgrad's {operation}. qgrad.export_onnx says more, and may do.")
        return getattr(plain, operation)(*arguments)
    return getattr(portable, operation)(*arguments)


def _key(way: int, key: Key, is_random: bool, x: Tensor) -> int | Tensor:
    if not is_random:
        return 0
    if way != _EAGER and key is not None:
        return key
    if way in (_TORCH_OPS, _ONNX_OPS):
        return draw_key_tensor()
    if way == _OPERATOR and (is_dynamo_compiling() or capture.feed is None):
        return torch.ops.qgrad.draw_key(x.detach(), device=torch.device("cpu"), serial=operators.next_serial())
    if key is None and capture.feed is not None:
        return capture.feed.slot(draw_key)
    is_on_host = key is None or (isinstance(key, Tensor) and key.device != x.device)
    if is_on_host and capture.is_capturing(x.device):
        capture.refuse_frozen_key()
    return draw_key() if key is None else key


def fresh_key(x: Tensor) -> int | Tensor:
    """The next key from torch's global generator, for several operations on `x` and its like to share."""
    return _key(_way(x), None, True, x)


def _code(operation: str, x: Tensor, element: Element, key: Key, *scaling: Any) -> Any:
    way = _way(x)
    # Even for an empty tensor, so that later draws do not depend on that.
    key = _key(way, key, True, x) if element.draws_random_bits else 0
    in_float64 = x.dtype is float64 or element.needs_float64
    if way == _EAGER and x.numel():
        return execute(operation, in_float64, x, element, key, *scaling)
    return _run(way if way == _ONNX_OPS or x.numel() else _TORCH_OPS, operation, in_float64, x, element, key, *scaling)


# Each takes (x, element, key, grouping, given). As partials they cost no Python call.
round_values: Callable[..., Tensor] = functools.partial(_code, "round_values")
"""The round trip."""
overwrite: Callable[..., None] = functools.partial(_code, "overwrite")
"""The round trip, in place."""
round_and_find_clipped: Callable[..., tuple[Tensor, Tensor]] = functools.partial(_code, "round_and_find_clipped")
"""The round trip, and a mask of the values out of range."""


def find_clipped(x: Tensor, element: Element, grouping: Grouping | None, given: Tensor | None) -> Tensor:
    """A mask of the values out of range."""
    way, in_float64 = _way(x) if x.numel() else _TORCH_OPS, x.dtype is float64 or element.needs_float64
    return _run(way, "find_clipped", in_float64, x, element, grouping, given)


def encode(
    x: Tensor, element: Element, key: Key, grouping: Grouping | None, given: Tensor | None
) -> tuple[Tensor, bool | Tensor]:
    """The packed bytes, and whether some value had no code."""
    return _code("encode", x, element, key, grouping, given)


def decode(
    data: Tensor,
    element: Element,
    grouping: Grouping | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    """The values of packed bytes."""
    if not math.prod(shape):
        return data.new_empty(shape, dtype=dtype)
    in_float64 = dtype is float64 or element.needs_float64
    return _run(_way(data), "decode", in_float64, data, element, grouping, shape, dtype, out)


def mark_invalid(x: Tensor, invalid: Tensor) -> Tensor:
    """`x`, which is filled with NaN if the flag on its device is set. Otherwise no value is read or written."""
    if _way(x) == _EAGER and x.is_contiguous() and x.numel() and invalid.dim() == 0 and invalid.dtype is torch.bool:
        execute("mark_invalid", x.dtype is float64, x, invalid)
        return x
    return x.masked_fill_(invalid, math.nan)


def find_scales(x: Tensor, element: Element, grouping: Grouping, given: Tensor | None) -> Tensor:
    """The table of the scales that `x` is rounded under."""
    if not x.numel():
        return x.new_empty((SCALE_ROWS, 0), dtype=torch.float32)
    return _run(_way(x), "find_scales", x.dtype is float64, x, element, grouping, given)


def mean_magnitudes(x: Tensor, grouping: Grouping) -> Tensor:
    """The mean of each group's finite magnitudes. `x` is no float64."""
    return _run(_way(x), "mean_magnitudes", False, x, grouping)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """The low `bits` of each integer, back to back."""
    return _run(_way(codes), "pack_codes", False, codes, bits)


def unpack_codes(data: Tensor, bits: int, count: int) -> Tensor:
    """`count` codes of fewer than 32 bits."""
    return _run(_way(data), "unpack_codes", False, data, bits, count)


def fingerprint(x: Tensor, start: int = 0) -> Tensor:
    """An int64 that depends on every bit of a float tensor, and on its place.

    With `start`, it is the share of a piece that begins at that flat index. The shares add up to the whole's.
    """
    if not x.numel():
        return x.new_zeros((), dtype=torch.int64)
    x = x.resolve_neg()
    if x.dtype is float64:  # each is two words, which needs a last axis of stride 1
        x = x.unsqueeze(-1)
    codes = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).view(_WORDS.get(x.dtype, torch.int32))
    key = key_from(FINGERPRINT_KEY, start * (codes.numel() // x.numel())) if start else FINGERPRINT_KEY
    return _run(_way(codes), "fingerprint", False, codes, key)


def smaq_round(x: Tensor, smaq: Smaq, key: Key) -> Tensor:
    """SmaQ's round trip. Here and below, `x` is no float64."""
    way = _way(x)
    return _run(way, "smaq_round", False, x, smaq, _key(way, key, smaq.rounding == "stochastic", x))


def smaq_clipped(x: Tensor, smaq: Smaq) -> Tensor:
    """A mask of the values beyond the outlier threshold."""
    return _run(_way(x), "smaq_clipped", False, x, smaq)


def smaq_counts(x: Tensor, smaq: Smaq) -> Tensor:
    """How many values are outliers, and how many escapes."""
    return _run(_way(x), "smaq_counts", False, x, smaq)


def smaq_encode(x: Tensor, smaq: Smaq, key: Key) -> Tensor:
    """SmaQ's packed bytes."""
    way = _way(x)
    return _run(way, "smaq_encode", False, x, smaq, _key(way, key, smaq.rounding == "stochastic", x))


def smaq_decode(data: Tensor, smaq: Smaq, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The values of SmaQ's bytes."""
    return _run(_way(data), "smaq_decode", False, data, smaq, shape, dtype)


def s2fp8_round(x: Tensor, element: Float, key: Key) -> Tensor:
    """S2FP8's round trip."""
    return _code("s2fp8_round", x, element, key)


def s2fp8_encode(x: Tensor, element: Float, key: Key) -> Tensor:
    """S2FP8's packed bytes."""
    return _code("s2fp8_encode", x, element, key)


def s2fp8_decode(data: Tensor, element: Float, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The values of S2FP8's bytes."""
    return _run(_way(data), "s2fp8_decode", dtype is float64, data, element, shape, dtype)


def hadamard(x: Tensor, width: int, axis: int, key: int | Tensor = SIGNS_KEY) -> Tensor:
    """The random Hadamard transform of each run of `width` values along axis -1 or -2."""
    return _run(_way(x) if x.numel() else _TORCH_OPS, "hadamard", x.dtype is float64, x, width, axis, key)


def matmul(a: Tensor, b: Tensor, element: Element, held: Element, chunk: int | None, key: Key) -> Tensor:
    """A batched product, with running sums in a narrow format."""
    way = max(_way(a), _way(b))
    key = _key(way, key, element.draws_random_bits, a)
    if not (a.numel() and b.numel()):
        return a.new_zeros(*a.shape[:2], b.shape[2])
    return _run(way, "matmul", False, a, b, element, held, chunk, key)


def tally(x: Tensor, coded: Tensor, clipped: Tensor) -> Tensor:
    """The Meter's statistics. Its sums go in the order in which `x` lies in memory."""
    if not x.is_contiguous():
        order = sorted(range(x.dim()), key=x.stride, reverse=True)
        x, coded, clipped = (each.permute(order) for each in (x, coded, clipped))
    return _run(max(_way(x), _way(coded)), "tally", float64 in (x.dtype, coded.dtype), x, coded, clipped)


def is_recording() -> bool:
    """Whether a compiler, a tracer or a transform is at work, none of which would see a `fused_step`."""
    return is_dynamo_compiling() or is_jit_tracing() or is_transforming()


def can_address(x: Tensor) -> bool:
    """Whether the values of `x` lie in its own memory, as `fused_step` needs."""
    return type(x) in _PLAIN and not x.is_meta


def fused_step(batch: Batch) -> None:
    """One optimizer step of several parameters, in place."""
    execute("fused_step", False, batch)


def stepped(
    weights: Tensor,
    gradient: Tensor,
    buffers: Sequence[Tensor | None],
    keep: steps.Keep,
    arithmetic: Arithmetic,
    numbers: Coefficients,
) -> Tensor:
    """The arithmetic of `fused_step` alone, on float32 tensors of any kind."""
    return steps.stepped(weights, gradient, buffers, keep, arithmetic, numbers)


def scales_of(x: Tensor, element: Element, grouping: Grouping | None, given: Tensor | None) -> Tensor | None:
    """What takes each value from the element format back, in a shape that broadcasts to `x`. None without a scale."""
    if _way(x) == _ONNX_OPS:
        return plain.scales_of(x, element, grouping, given)
    # Where a compiler has met two formats, it cannot trace the Python floats behind a scale.
    if grouping is not None and (element.trials or (element.scale_bits < 32 and torch.compiler.is_compiling())):
        given = find_scales(x, element, grouping, given)
    return values.scales_of(x, element, grouping, given)


def read_scales(data: Tensor, element: Element, grouping: Grouping, shape: Sequence[int]) -> Tensor:
    """The table of the scales in packed bytes, as `find_scales` gives it."""
    return values.read_scale_table(data, element, grouping.total(shape))


def read_integers(
    data: Tensor, grid: Grid, grouping: Grouping | None, shape: Sequence[int]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The signed codes in a grid's packed bytes, and each group's scale and zero point, on the CPU."""
    return values.read_integers(data.cpu(), grid, grouping, shape)
