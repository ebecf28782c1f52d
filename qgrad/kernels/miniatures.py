"""Small stand-ins for the arguments of a call, with its formats, dtypes, memory order and alignment.

Their values are a function of the index, so making them draws nothing from torch's generators.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgrad.kernels import portable
from qgrad.kernels.formats import Format, parse_format
from qgrad.kernels.interface import PARAMETERS
from qgrad.kernels.layout import SCALE_ROWS, Grouping
from qgrad.kernels.random import random_words
from qgrad.kernels.steps import LONGEST_PIECE, Batch, Coefficients, Member, Recipe

KEY = 0x6A09E667F3BCC908
_VALUES = 8192  # two tiles of a GPU kernel
_ALIGNMENT = 16  # compilers specialise on sizes that are multiples of this
_LONGEST_BLOCK = 8192


class _Layout(NamedTuple):
    """A dense tensor, with its axes from the slowest in memory to the fastest."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    dtype: torch.dtype


class Miniature(NamedTuple):
    """Describes a small call. Calls that run the same kernel in the same way have the same description."""

    operation: str
    described: tuple[Any, ...]

    @classmethod
    def of(cls, operation: str, arguments: Sequence[Any]) -> "Miniature":
        """The miniature of a call."""
        named = dict(zip(PARAMETERS[operation], arguments, strict=True))
        grouping = Grouping(named["width"], named["axis"]) if "width" in named else named.get("grouping")
        return cls(operation, tuple([_describe(name, value, grouping) for name, value in named.items()]))

    def arguments(self, is_wild: bool, device: torch.device) -> list[Any]:
        """Fresh arguments: ordinary values, or ones from all over the dtype's range, special ones among them."""
        described = dict(zip(PARAMETERS[self.operation], self.described, strict=True))
        with torch.device("cpu"):
            if "batch" in described:
                return [_batch(described["batch"], is_wild).to(device)]
            built = _build(self.operation, described, is_wild)
            if described.get("key"):
                built["key"] = torch.tensor(KEY)
        return [value.to(device) if isinstance(value, Tensor) else value for value in built.values()]


def _describe(name: str, value: Any, grouping: Grouping | None) -> Any:
    if name == "batch":
        return value.recipe
    if name == "key":
        return isinstance(value, Tensor) and not value.is_cpu
    if name == "given":
        return 0 if value is None else len(value)
    if name in ("data", "out"):
        return value is not None
    if isinstance(value, Tensor):
        return _shrunk(value.shape, value.stride(), value.dtype, grouping, name in ("a", "b"))
    if name in ("shape", "count"):
        return _shrunk(tuple(value) if name == "shape" else (value,), None, torch.int32, grouping, False).shape
    if name == "chunk":
        return value and min(value, 3)
    return value.text if isinstance(value, Format) else value


@functools.lru_cache(maxsize=4096)
def _shrunk(
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: torch.dtype,
    grouping: Grouping | None,
    is_factor: bool,
) -> _Layout:
    axes = range(len(shape))
    order = tuple(axes) if strides is None else tuple(sorted(axes, key=lambda axis: -strides[axis]))
    if is_factor:  # both of a product shrink alike
        return _Layout((min(shape[0], 2), *(shorter(size, 1, _ALIGNMENT) for size in shape[1:])), order, dtype)
    blocked: Sequence[int | None] = ()
    if grouping is not None and isinstance(grouping.scale, int):
        blocked = axes[-2:] if grouping.square else [grouping.axis_in(len(shape))]
    sizes, room = list(shape), _VALUES
    for axis in reversed(order):
        if grouping is not None and axis in blocked and (block := int(grouping.scale)) <= _LONGEST_BLOCK:
            sizes[axis] = shorter(shape[axis], max(room, block + 1), math.lcm(block, _ALIGNMENT))
        elif room > 1:
            sizes[axis] = shorter(shape[axis], room, _ALIGNMENT)
        else:
            sizes[axis] = min(shape[axis], 2 + shape[axis] % 2)
        room = -(-room // max(sizes[axis], 1))
    return _Layout(tuple(sizes), order, dtype)


def shorter(size: int, least: int, period: int) -> int:
    """The smallest length from `least` on, and over 1, that leaves the same remainder; or `size` if that is less."""
    least = max(least, 2)
    return min(size, least + (size - least) % period)


def _build(operation: str, described: dict[str, Any], is_wild: bool) -> dict[str, Any]:
    built: dict[str, Any] = {}
    for seed, (name, value) in enumerate(described.items()):
        if isinstance(value, _Layout):
            value = _tensor(value, seed, is_wild)
        built[name] = parse_format(value) if isinstance(value, str) else value
    built |= {name: value for name, value in (("key", KEY), ("out", None)) if name in built}
    if built.get("given") == SCALE_ROWS:
        built["given"] = portable.find_scales(built["x"] * 0.75, built["element"], built["grouping"], None)
    elif "given" in built:
        groups = built["grouping"].total(built["x"].shape) if built["given"] else 0
        built["given"] = sample_values(2 * groups, 9, False).abs().view(2, groups) if groups else None
    if operation == "unpack_codes":
        (built["count"],) = built["count"]
        built["data"] = portable.pack_codes(random_words(0, torch.arange(built["count"])), built["bits"])
    elif "data" in built:
        x = sample_values(math.prod(built["shape"]), 0, is_wild).to(built["dtype"]).view(built["shape"])
        if operation == "decode":
            built["data"] = portable.encode(x, built["element"], KEY, built["grouping"], None)[0]
        else:
            encode = getattr(portable, operation.replace("decode", "encode"))
            built["data"] = encode(x, built.get("smaq") or built["element"], KEY)
    if operation == "smaq_encode" and built["x"].dtype is torch.float16:
        # An escape stores a NaN's bits, and devices differ in those that they widen a float16 NaN to.
        built["x"].masked_fill_(built["x"].isnan(), math.inf)
    if operation == "mark_invalid":
        built["invalid"] = torch.tensor(is_wild)
    if operation == "tally":  # the three have one shape
        for name in ("coded", "clipped"):
            built[name] = _tensor(described[name]._replace(shape=built["x"].shape), 1, is_wild)
    return built


def _batch(recipe: Recipe, is_wild: bool) -> Batch:
    """A parameter of whole and partial pieces, and a small one at its first step whose weights have been edited."""
    numbers = Coefficients(0.75, -1, 0.99, 0.01, 0.9, 0.1, 0.999, 0.001, 3.3, 1e-8)
    members = []
    for size, is_first in ((LONGEST_PIECE + 299, False), (37, True)):
        tensors = []
        for at, storage in enumerate(recipe.storages):
            x = sample_values(size, at, is_wild)
            x = x.abs() if at > recipe.first_buffer else x  # second moments
            if storage.element is not None and storage.is_packed:
                x = portable.encode(x, storage.element, KEY, storage.grouping, None)[0]
            tensors.append(x.to(storage.dtype))
        lost = [torch.tensor(False) if storage.is_packed else None for storage in recipe.storages]
        keys = [KEY + at for at in range(len(tensors))]
        untouched = None if recipe.master is None else torch.tensor(not is_first)
        members.append(Member(size, tensors, keys, lost, numbers._replace(is_first=is_first).rounded(), untouched))
    return Batch(recipe, members)


def _tensor(layout: _Layout, seed: int, is_wild: bool) -> Tensor:
    count = math.prod(layout.shape)
    if layout.dtype.is_floating_point:
        values = sample_values(count, seed, is_wild)
    else:
        values = random_words(seed, torch.arange(count)) >> (31 if layout.dtype is torch.bool else 1)
    values = values.to(layout.dtype).view([layout.shape[axis] for axis in layout.order])
    return values.permute([layout.order.index(axis) for axis in range(len(layout.order))])


def sample_values(count: int, seed: int, is_wild: bool) -> Tensor:
    """Float32s of both signs, with mantissas of every length, so that every format meets its ties."""
    index = torch.arange(count)
    words, more = random_words(seed, index), random_words(seed + 100, index)
    if is_wild:  # neighbours are of a size, or a block's scale would leave little of them
        exponent = (random_words(seed, index >> 6) % 288 - 16 + more % 8).clamp(0, 255)
    else:
        exponent = 128 - more % 4 - (more >> 2) % 2 * ((more >> 3) % 12)
    mantissa = (words & 0x7FFFFF) >> (cut := (more >> 8) % 24) << cut
    values = ((exponent << 23) | mantissa).int().view(torch.float32) * (1 - 2 * (words >> 31)).float()
    special = torch.tensor(
        [0.0, -0.0, *[math.inf, -math.inf, math.nan, 2.0**-149, 3e38] * is_wild], dtype=torch.float32
    )
    return torch.where(index % 37 == 5, special[index // 37 % len(special)], values)
