"""Histograms of the exponents in a tensor, from an evenly spread sample of it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

SAMPLE = 1024
# Bin 0 is for zeros, the last for what is not finite, and those between for the exponents -127 to 127.
BINS, _BIN_OF_ONE = 257, 128


class Sample(NamedTuple):
    """A float32 copy of every `stride`-th value of a tensor."""

    values: Tensor
    stride: int


@functools.lru_cache(maxsize=4096)
def stride_for(count: int, most: int) -> int:
    """A step that takes at most `most` of `count` values. It divides no axis, or it would meet only some channels."""
    stride = -(-count // most)
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride


def sample_of(x: Tensor) -> Sample:
    """Up to `SAMPLE` values of the non-empty and detached `x`."""
    if not x.is_contiguous():  # in the order of memory, a tensor without gaps needs no copy
        x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).contiguous()
    count = x.numel()
    stride = stride_for(count, SAMPLE)
    return Sample(x.as_strided((-(-count // stride),), (stride,)).to(torch.float32, copy=True), stride)


def histograms(samples: Sequence[Tensor], strides: Sequence[int]) -> np.ndarray:
    """A row of `BINS` counts for each sample on the CPU. A value counts for all those that its stride passed over."""
    if not samples:
        return np.zeros((0, BINS), np.int64)
    magnitudes = torch.cat(list(samples)).numpy().view(np.int32) & 0x7FFFFFFF
    bins = np.repeat(np.arange(len(samples)) * BINS, [sample.numel() for sample in samples])
    bins += (magnitudes >> 23) + (magnitudes > 0)
    return np.bincount(bins, minlength=len(samples) * BINS).reshape(-1, BINS) * np.array(strides)[:, None]


def to_plain(counts: np.ndarray) -> tuple[int, int, list[int], int]:
    """The zeros, the lowest exponent that occurs, the counts from it to the highest, and the values not finite."""
    used = counts[1:-1].nonzero()[0]
    first, end = (int(used[0]) + 1, int(used[-1]) + 2) if len(used) else (1, 1)
    return int(counts[0]), first - _BIN_OF_ONE, counts[first:end].tolist(), int(counts[-1])


def from_plain(zeros: int, first: int, between: list[int], not_finite: int) -> np.ndarray:
    """The inverse of `to_plain`."""
    counts = np.zeros(BINS, np.int64)
    counts[0], counts[-1] = zeros, not_finite
    counts[first + _BIN_OF_ONE : first + _BIN_OF_ONE + len(between)] = between
    return counts


def figures_of(counts: np.ndarray) -> dict[str, Any]:
    """A histogram as the columns of a site's row."""
    zeros, first, between, not_finite = to_plain(counts)
    return {
        "not_finite": not_finite / max(zeros + sum(between) + not_finite, 1),
        "first_exponent": first if between else None,
        "exponent_counts": between,
    }
