"""Triton kernels that only tests run."""

import triton
import triton.language as tl

from qgrad.kernels.triton.device import memory
from qgrad.kernels.triton.device.random import random_words


@triton.jit
def random_words_kernel(indices, key: tl.int64):
    at = indices + tl.arange(0, 4)
    tl.store(at, random_words(tl.cast(key, tl.int64), tl.load(at)).to(tl.int64))


@triton.jit
def floors_kernel(
    source,
    target,
    clipped,
    record,
    ranges,
    stored,
    second_row,
    top,
    key,
    key_at,
    walk,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
):
    """Takes the place of `round_kernel`, and rounds down whatever it is asked."""
    at = memory.coordinates(walk, TILE)
    inside, there = memory.inside(at, walk, 1), memory.place(at, walk.source, 1)
    memory.store_floats(target + there, tl.floor(memory.load_floats(source + there, inside)), inside)


@triton.jit
def broken_kernel(
    source,
    target,
    clipped,
    record,
    ranges,
    stored,
    second_row,
    top,
    key,
    key_at,
    walk,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
):
    """Does not compile."""
    tl.store(target + tl.arange(0, 3), 0.0)
