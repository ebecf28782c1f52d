"""Cuts a tensor into runs of consecutive values. Torch ops make up to 100 temporary bytes for each value at hand."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from qgrad.common.torch_private import base_of

_SHORTEST = 1 << 16  # a multiple of 8, so that a piece packs into whole bytes, and of the span of ordered sums
_MOST_PIECES = 128  # each costs a few dozen launches


def piece_length(count: int) -> int:
    """How many of `count` values to work on at once."""
    return _SHORTEST * max(-(-count // (_SHORTEST * _MOST_PIECES)), 1)


def spans(count: int, length: int) -> Iterator[tuple[int, int]]:
    """Where each piece starts and stops."""
    return ((start, min(start + length, count)) for start in range(0, count, length))


def pieces(x: Tensor, length: int) -> Iterator[tuple[int, Tensor]]:
    """The flat pieces of `x` in logical order, each after the index of its first value."""
    return ((start, _flat(x.detach(), start, stop)) for start, stop in spans(x.numel(), length))


def _flat(x: Tensor, start: int, stop: int) -> Tensor:
    """`x.flatten()[start:stop]`, without a copy of the rest."""
    if x.is_contiguous() or x.dim() == 1 or stop - start == x.numel():
        return x.reshape(-1)[start:stop]
    row = math.prod(x.shape[1:])
    first, last = start // row, (stop - 1) // row
    if row <= stop - start:
        return x[first : last + 1].reshape(-1)[start - first * row : stop - first * row]
    ends = [(at, max(start - at * row, 0), min(stop - at * row, row)) for at in range(first, last + 1)]
    return torch.cat([_flat(x[at], begin, end) for at, begin, end in ends])


def joined(parts: Iterable[Tensor], count: int) -> Tensor:
    """`torch.cat` of flat parts with `count` values in all, which holds only one of them at a time."""
    whole, start = None, 0
    for part in parts:
        if whole is None and len(part) == count and base_of(part) is part:
            return part
        if whole is None:
            whole = part.new_empty(count)
        whole[start : start + len(part)] = part
        start += len(part)
    assert whole is not None and start == count
    return whole
