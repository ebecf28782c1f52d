"""Hands contiguous float32 memory to the C++ extension.

Each function does what its namesake in `portable` does.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, empty_like, float32, get_num_threads

import qgrad.kernels._native as _native
from qgrad.kernels.formats import Element, Smaq
from qgrad.kernels.layout import Grouping, groups_in, laid_out_like
from qgrad.kernels.portable.elements.values import by_blocks, kept_positive
from qgrad.kernels.portable.fingerprint import FINGERPRINT_KEY
from qgrad.kernels.portable.hadamard import SIGNS_KEY, padded
from qgrad.kernels.portable.matmul import narrowed
from qgrad.kernels.portable.statistics import SUM_SPAN
from qgrad.kernels.random import Noise


def _is_plain(x: Tensor) -> bool:
    return x.dtype is float32 and x.is_contiguous() and not x.is_neg()


def _plain(x: Tensor) -> Tensor:
    return x if _is_plain(x) else x.detach().resolve_neg().to(float32).contiguous()


def _empty(shape: int | Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _buffer(x: Tensor) -> tuple[int, int]:
    if not (x.is_cpu and x.is_contiguous()):
        raise ValueError("A native kernel needs contiguous CPU memory.")
    return x.data_ptr(), x.nbytes


def _key(key: int | Tensor) -> int:
    return int(key) % (1 << 64)


def _run(
    kernel: Any,
    element: Element,
    key: int | Tensor,
    grouping: Grouping | None,
    given: Tensor | None,
    shape: Sequence[int],
    source: Tensor,
    target: Tensor,
) -> Any:
    scaling: tuple[Any, ...] = ()
    if (groups := groups_in(shape, grouping)) is not None:
        scratch, given = _empty(3 * groups.total, float32), None if given is None else _plain(given)
        scaling = (*groups, *_buffer(scratch), *((None,) if given is None else _buffer(given)))
    work = math.prod(shape), _key(key), get_num_threads()
    return kernel(*work, element.record, *scaling, *_buffer(source), *_buffer(target))


def _rounded(
    x: Tensor, element: Element, key: int | Tensor, grouping: Grouping | None, given: Tensor | None, in_place: bool
) -> Tensor:
    """The float32 round trip: over the source if that is our own copy or the caller allows it."""
    source = _plain(x)
    target = source if in_place or source.data_ptr() != x.data_ptr() else empty_like(source)
    _run(_native.round_values, element, key, grouping, given, x.shape, source, target)
    return kept_positive(target, element)


def round_values(
    x: Tensor, element: Element, key: int | Tensor, grouping: Grouping | None, given: Tensor | None
) -> Tensor:
    """The round trip."""
    if grouping is None and _is_plain(x):  # small tensors feel every call
        target, size = empty_like(x), x.nbytes
        _native.round_values(
            size >> 2, _key(key), get_num_threads(), element.record, x.data_ptr(), size, target.data_ptr(), size
        )
        return target
    return laid_out_like(by_blocks(lambda x, by: _rounded(x, element, key, by, given, False), x, grouping), x)


def overwrite(x: Tensor, element: Element, key: int | Tensor, grouping: Grouping | None, given: Tensor | None) -> None:
    """The round trip, in place."""
    result = _rounded(x, element, key, grouping, given, True)
    if result.data_ptr() != x.data_ptr():
        x.detach().copy_(result)
    else:
        torch.autograd.graph.increment_version(x)


def find_clipped(x: Tensor, element: Element, grouping: Grouping | None, given: Tensor | None) -> Tensor:
    """A mask of the values out of range."""

    def find(x: Tensor, grouping: Grouping | None) -> Tensor:
        mask = _empty(x.shape, torch.bool)
        _run(_native.find_clipped, element, 0, grouping, given, x.shape, _plain(x), mask)
        return mask

    return laid_out_like(by_blocks(find, x, grouping), x, torch.bool)


def round_and_find_clipped(
    x: Tensor, element: Element, key: int | Tensor, grouping: Grouping | None, given: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Both. The second pass mostly reads the cache."""
    return round_values(x, element, key, grouping, given), find_clipped(x, element, grouping, given)


def encode(
    x: Tensor, element: Element, key: int | Tensor, grouping: Grouping | None, given: Tensor | None
) -> tuple[Tensor, bool]:
    """The packed bytes, and whether some value had no code."""
    data = _empty(sum(element.section_bytes(x.numel(), grouping.total(x.shape) if grouping else 0)), torch.uint8)
    return data, _run(_native.encode, element, key, grouping, given, x.shape, _plain(x), data)


def unscaled_codes(x: Tensor, element: Element, noise: Noise) -> Tensor:
    """One byte for each value, in an 8-bit format without a scale."""
    return encode(x, element, noise.key, None, None)[0]


def decode(
    data: Tensor,
    element: Element,
    grouping: Grouping | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    """The values of packed bytes, in the float32 `out` if that is given."""
    values = _empty(shape, float32) if out is None else out.view(shape)
    _run(_native.decode, element, 0, grouping, None, shape, data.contiguous(), values)
    return values if dtype is float32 else kept_positive(values, element).to(dtype)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """The low `bits` of each code, back to back."""
    codes, data = codes.to(torch.int32).contiguous(), _empty((codes.numel() * bits + 7) // 8, torch.uint8)
    _native.pack_codes(codes.numel(), 0, get_num_threads(), bits, *_buffer(codes), *_buffer(data))
    return data


def unpack_codes(data: Tensor, bits: int, count: int) -> Tensor:
    """`count` codes of fewer than 32 bits."""
    data, codes = data.contiguous(), _empty(count, torch.int32)
    _native.unpack_codes(count, 0, get_num_threads(), bits, *_buffer(data), *_buffer(codes))
    return codes


def fingerprint(codes: Tensor) -> Tensor:
    """Of 16-bit or 32-bit integers."""
    codes, result = codes.to(torch.int32).contiguous(), _empty((), torch.int64)
    _native.fingerprint(codes.numel(), FINGERPRINT_KEY, get_num_threads(), *_buffer(codes), *_buffer(result))
    return result


def moments(rows: Tensor, of_magnitudes: bool) -> Tensor:
    """Count, sum and sum of squares of each row's finite values."""
    source, (count, length) = _plain(rows), rows.shape
    partial, sums = _empty(3 * count * -(-length // SUM_SPAN), torch.float64), _empty((3, count), torch.float64)
    buffers = *_buffer(source), *_buffer(partial), *_buffer(sums)
    _native.moments(rows.numel(), 0, get_num_threads(), count, of_magnitudes, *buffers)
    return sums


def tally(x: Tensor, coded: Tensor, clipped: Tensor) -> Tensor:
    """The Meter's statistics."""
    sources = _plain(x), _plain(coded), clipped.contiguous()
    partial, sums = _empty(7 * -(-x.numel() // SUM_SPAN), torch.float64), _empty(7, torch.float64)
    _native.tally(
        x.numel(), 0, get_num_threads(), *(part for each in (*sources, partial, sums) for part in _buffer(each))
    )
    return sums


def hadamard(x: Tensor, width: int, axis: int) -> Tensor:
    """The random Hadamard transform along axis -1 or -2."""
    source = _plain(padded(x.detach(), width, axis))
    target = source if source.data_ptr() != x.data_ptr() else _empty(source.shape, float32)
    inner = 1 if axis == -1 else x.shape[-1]
    _native.hadamard(source.numel(), SIGNS_KEY, get_num_threads(), width, inner, *_buffer(source), *_buffer(target))
    return target


def matmul(a: Tensor, b: Tensor, element: Element, held: Element, chunk: int | None, key: int | Tensor) -> Tensor:
    """The product of (batches, rows, depth) and (batches, depth, columns)."""
    dtype, a, b, target = a.dtype, _plain(a), _plain(b), _empty((*a.shape[:2], b.shape[2]), float32)
    work = target.numel(), _key(key), get_num_threads()
    sizes, buffers = (*a.shape, b.shape[2], chunk or 0), (*_buffer(a), *_buffer(b), *_buffer(target))
    _native.matmul(*work, element.record, *sizes, element.low, element.high, *buffers)
    return narrowed(target, held, dtype)


def _smaq(kernel: Any, source: Tensor, smaq: Smaq, statistics: Tensor, key: int | Tensor, dtype: torch.dtype) -> Tensor:
    statistics, target = _plain(statistics), _empty(source.shape, dtype)
    kernel(
        source.numel(),
        _key(key),
        get_num_threads(),
        smaq.record,
        *_buffer(statistics),
        *_buffer(source),
        *_buffer(target),
    )
    return target


def smaq_rounded(x: Tensor, smaq: Smaq, statistics: Tensor, noise: Noise) -> Tensor:
    """SmaQ's round trip of a float32 tensor."""
    return _smaq(_native.smaq_round, _plain(x), smaq, statistics, noise.key, float32)


def smaq_codes(x: Tensor, smaq: Smaq, statistics: Tensor, noise: Noise) -> Tensor:
    """SmaQ's codes of a float32 tensor."""
    return _smaq(_native.smaq_codes, _plain(x), smaq, statistics, noise.key, torch.int32)


def smaq_values(codes: Tensor, smaq: Smaq, statistics: Tensor) -> Tensor:
    """What SmaQ's codes stand for."""
    return _smaq(_native.smaq_values, codes.to(torch.int32).contiguous(), smaq, statistics, 0, float32)
