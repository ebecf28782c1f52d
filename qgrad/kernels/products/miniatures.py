"""Small stand-ins for the arguments of the products' operations, on which the probe checks a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgrad.kernels.miniatures import KEY, sample_values, shorter
from qgrad.kernels.products.cards import SPAN
from qgrad.kernels.products.operands import Carried, Side, fast_axis


def _floats(shape: Sequence[int], dtype: torch.dtype, seed: int, is_wild: bool = False) -> Tensor:
    values = sample_values(torch.Size(shape).numel(), seed, is_wild).view(*shape)
    if dtype.itemsize == 1:  # a cast would turn what is too large into NaN
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return values.to(dtype)


def ordinary_factors(
    a_dtype: torch.dtype, b_dtype: torch.dtype, has_scales: bool, is_wild: bool = False, depth: int = 2 * SPAN + 48
) -> list[Any]:
    """The two factors, the addend and the scales of a small `card_matmul`."""
    rows, columns, spans = 5, 16, -(-depth // SPAN)
    factors = [_floats((1, rows, depth), a_dtype, 0, is_wild), _floats((1, depth, columns), b_dtype, 1)]
    if a_dtype is torch.float32:
        factors = [(x.view(torch.int32) & -(1 << 13)).view(torch.float32) for x in factors]  # TF32 holds these
    shapes = (1, rows, spans), (1, spans, columns)
    scales = [_floats(shape, torch.float32, 2).abs() if has_scales else None for shape in shapes]
    return [*factors, _floats((1, rows, columns), torch.float32, 3, is_wild), *scales]


def _describe_card_matmul(a: Tensor, b: Tensor, core: Any, addend: Any, a_scales: Any, b_scales: Any) -> Any:
    return a.dtype, b.dtype, core, a_scales is not None


def _build_card_matmul(described: Any, is_wild: bool) -> list[Any]:
    a, b, *rest = ordinary_factors(described[0], described[1], described[3], is_wild, SPAN + 20)
    return [a, b, described[2], *rest]


@functools.lru_cache(maxsize=4096)
def _shrunk(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Matrices that fill their tiles as these do, and their axis along memory."""
    return (*(min(size, 2) for size in shape[:-2]), *(shorter(size, 2, SPAN) for size in shape[-2:])), fast_axis(
        strides
    )


def _matrices(described: Any, dtype: torch.dtype, seed: int, is_wild: bool) -> Tensor:
    x = _floats(described[0], dtype, seed, is_wild)
    return x if described[1] == -1 else x.mT.contiguous().mT


def _describe_carry(x: Tensor, sides: Sequence[Side]) -> Any:
    described: list[Any] = [_shrunk(x.shape, x.stride()), x.dtype]
    for cast, summed, key, signs, given, latest in sides:
        keys = type(key) is not int and not key.is_cpu, type(signs) is not int and not signs.is_cpu  # type: ignore[union-attr]
        described.append((cast, summed, keys, None if given is None else given.dim(), latest is not None))
    return tuple(described)


def _build_carry(described: Any, is_wild: bool) -> list[Any]:
    sides = []
    for at, (cast, summed, keys, given, has_latest) in enumerate(described[2:]):
        key, signs = (torch.tensor(KEY + at) if is_tensor else KEY + at for is_tensor in keys)
        # A table of ranges takes the operations that `carry` is made of, which are checked without one.
        delayed = torch.tensor(-3.3 + at) if given == 0 else None
        sides.append(Side(cast, summed, key, signs, delayed, torch.tensor(0.01) if has_latest else None))
    return [_matrices(described[0], described[1], 0, is_wild), sides]


def _describe_histories(x: Tensor, other: Tensor | None, histories: Sequence[Tensor], readers: Any, event: str) -> Any:
    matrices = [each is not None and (_shrunk(each.shape, each.stride()), each.dtype) for each in (x, other)]
    return *matrices, tuple([min(each.numel(), 2048) for each in histories[::3]]), tuple(readers), event


def _build_histories(described: Any, is_wild: bool) -> list[Any]:
    """They are empty, about to file their first maximum, or full."""
    x, other = (_matrices(each[0], each[1], at, is_wild) if each else None for at, each in enumerate(described[:2]))
    histories = []
    for at, length in enumerate(described[2]):
        stage = (at + 2 * is_wild) % 3
        maxima = (_floats((length,), torch.float32, at).abs() + 0.5) * (stage == 2)
        histories += [maxima, torch.tensor(0.75 * stage), torch.tensor(at % 4 != 3)]
    return [x, other, histories, *described[3:]]


def _describe_scale_sums(sums: Tensor, a_scales: Any, b_scales: Any, bias: Any, dtype: torch.dtype) -> Any:
    scales = None if a_scales is None else a_scales.dim(), None if b_scales is None else b_scales.dim()
    return sums.shape[2], sums.dtype, scales, None if bias is None else bias.dtype, dtype


def _build_scale_sums(described: Any, is_wild: bool) -> list[Any]:
    columns, of_sums, dims, of_bias, dtype = described
    columns = shorter(columns, 256, 16)
    sums = _floats((2, 3, columns), torch.float32, 0, is_wild and of_sums is torch.float32)
    scales = [
        None if dim is None else _floats((2, length), torch.float32, length).abs()[(1, 1) if dim == 0 else ...]
        for dim, length in zip(dims, (3, columns), strict=True)
    ]
    bias = None if of_bias is None else _floats((2, columns), of_bias, 1)
    return [sums if of_sums is torch.float32 else (sums * 2**27).to(of_sums), *scales, bias, dtype]


_WAYS: dict[str, tuple[Callable[..., Any], Callable[[Any, bool], list[Any]]]] = {
    "card_matmul": (_describe_card_matmul, _build_card_matmul),
    "carry": (_describe_carry, _build_carry),
    "advance_histories": (_describe_histories, _build_histories),
    "scale_sums": (_describe_scale_sums, _build_scale_sums),
}


class ProductMiniature(NamedTuple):
    """Describes a small call, as `Miniature` does for the other operations."""

    operation: str
    described: Any

    @classmethod
    def of(cls, operation: str, arguments: Sequence[Any]) -> "ProductMiniature":
        """The miniature of a call."""
        return cls(operation, _WAYS[operation][0](*arguments))

    def arguments(self, is_wild: bool, device: torch.device) -> list[Any]:
        """Fresh arguments: ordinary values, or ones from all over the dtype's range."""
        with torch.device("cpu"):
            return moved(_WAYS[self.operation][1](self.described, is_wild), device)


def moved(value: Any, device: torch.device) -> Any:
    """`value` with all tensors in its lists, sides and operands on `device`."""
    if isinstance(value, Side | Carried):
        return type(value)(*moved(list(value), device))
    if isinstance(value, list):
        return [moved(each, device) for each in value]
    if not isinstance(value, Tensor):
        return value
    return value.detach().cpu() if device.type == "cpu" else value.to(device)


def tensors_in(value: Any) -> list[Tensor]:
    """All in its lists and tuples, in order."""
    if isinstance(value, list | tuple):
        return [x for each in value for x in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []
