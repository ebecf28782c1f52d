"""Matrix products under a narrow accumulator, in float64 as `portable/matmul.py` explains."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from qgrad.kernels.formats import Element
from qgrad.kernels.random import KEY_STRIDE, as_int64
from qgrad.kernels.triton.device import formats, memory
from qgrad.kernels.triton.device.numbers import clamp, floats, number, with_sign_of, words
from qgrad.kernels.triton.device.random import read_key, thresholds
from qgrad.kernels.triton.records import record_of
from qgrad.kernels.triton.runtime import device_function, key_arguments, launch, readable

_SIDE = 32


@device_function
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if pointers.dtype.element_ty == tl.float64:
        return tl.load(pointers, mask, 0.0)
    else:
        return memory.load_floats(pointers, mask).to(tl.float64)


@device_function
def _add_to_odd(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    total = a + b
    b_part = total - a
    outward = ((a - (total - b_part)) + (b - b_part)) * total
    return floats((words(total) - (outward < 0).to(tl.int64)) | (tl.abs(outward) > 0).to(tl.int64))


@device_function
def _add(
    total: tl.tensor, term: tl.tensor, key: tl.tensor, index: tl.tensor, record: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    threshold = thresholds(key, index, record, FORM.rounding)
    if FORM.kind == "float":
        exact = _add_to_odd(total, term)
        return with_sign_of(formats.round_float(exact, threshold, record, FORM), exact)
    else:
        if FORM.overflow == "wrap":
            period, size = number(record, "period") * number(record, "step"), tl.abs(term)
            rest = size - tl.floor(size * (number(record, "per_period") * number(record, "per_step"))) * period
            term = tl.where(size >= 4 * period, with_sign_of(rest + 2 * period, term), term)
        return formats.round_grid(_add_to_odd(total, term), threshold, record, FORM)


@triton.jit(
    do_not_specialize=["rows", "depth", "columns", "chunk", "key"], do_not_specialize_on_alignment=["a", "b", "key_at"]
)
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    target: tl.tensor,
    rows: tl.int64,
    depth: tl.int64,
    columns: tl.int64,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    chunk: tl.int64,
    record: tl.tensor,
    held: tl.tensor,
    key: tl.int64,
    key_at: tl.tensor,
    KEY_STEP: tl.constexpr,
    SIDE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Each program forms SIDE by SIDE sums. A `chunk` of 0 stands for none."""
    steps = memory.unravel(memory.program(True), ((columns + SIDE - 1) // SIDE, (rows + SIDE - 1) // SIDE, 1))
    row, column = steps[1] * SIDE + tl.arange(0, SIDE)[:, None], steps[0] * SIDE + tl.arange(0, SIDE)[None, :]
    index = (steps[2] * rows + row) * columns + column
    counter = index.to(tl.uint32)  # there are fewer than 2^32 sums
    a_at, b_at = a + steps[2] * a_strides[0] + row * a_strides[1], b + steps[2] * b_strides[0] + column * b_strides[2]
    total = tl.full((SIDE, SIDE), 0.0, tl.float64)
    partial, step_key, done = total, read_key(key, key_at), 0 * depth
    chunk_end = tl.minimum(chunk, depth)
    while done < depth:
        product = _load(a_at, row < rows) * _load(b_at, column < columns)
        partial = _add(partial, product, step_key, counter, record, FORM)
        a_at, b_at, step_key, done = a_at + a_strides[2], b_at + b_strides[1], step_key + KEY_STEP, done + 1
        if done == chunk_end:
            total = _add(total, partial, step_key, counter, record, FORM)
            partial, step_key = tl.full((SIDE, SIDE), 0.0, tl.float64), step_key + KEY_STEP
            chunk_end = tl.minimum(chunk_end + chunk, depth)
    sums, exists = tl.where(chunk > 0, total, partial), (row < rows) & (column < columns)
    if target.dtype.element_ty == tl.float64:
        tl.store(target + index, sums, exists)
    else:
        narrow = sums.to(tl.float32)
        if FORM.overflow != "infinity":  # the dtype holds these limits, so the cast rounds no sum past them
            narrow = clamp(narrow, number(held, "low"), number(held, "high"))
        memory.store_floats(target + index, narrow, exists)


def matmul(a: Tensor, b: Tensor, element: Element, held: Element, chunk: int | None, key: int | Tensor) -> Tensor:
    """The product of (batches, rows, depth) and (batches, depth, columns)."""
    a, b = readable(a), readable(b)
    (batches, rows, depth), columns = a.shape, b.shape[2]
    form, record = record_of(element.text, a.device, np.float64)
    y, limits = a.new_empty(batches, rows, columns), record_of(held.text, a.device)[1]
    layout = rows, depth, columns, a.stride(), b.stride(), min(chunk or 0, depth)
    programs = batches * -(-rows // _SIDE) * -(-columns // _SIDE)
    constants = as_int64(KEY_STRIDE), _SIDE, form._replace(has_room=False)
    launch(matmul_kernel, programs, a, b, y, *layout, record, limits, *key_arguments(key, a), *constants)
    return y
