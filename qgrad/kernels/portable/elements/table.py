"""Codebooks."""

import functools

import torch
from torch import Tensor

from qgrad.common.torch_private import is_transforming
from qgrad.kernels.formats import Table, parse_format
from qgrad.kernels.random import Noise


def _column(table: Table, name: str, dtype: torch.dtype, like: Tensor) -> Tensor:
    """The table's values or thresholds, beside `like`. An accelerator gets them once, since the upload waits."""
    if like.is_cpu or type(like) is not Tensor or is_transforming():
        return torch.tensor(getattr(table, name), dtype=dtype, device="cpu").to(like.device)
    return _uploaded(table.text, name, dtype, like.device)


@functools.lru_cache(maxsize=256)
def _uploaded(text: str, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(getattr(parse_format(text), name), dtype=dtype, device=device)


def table_codes(x: Tensor, table: Table, noise: Noise) -> Tensor:
    """The index of the entry that each value rounds to; 0 for NaN."""
    x = torch.where(x.isnan(), table.low, x.clamp(table.low, table.high)).contiguous()
    codes = torch.bucketize(x, _column(table, "thresholds", x.dtype, x), right=True)
    if table.rounding != "stochastic":
        return codes
    below, above = table_values(codes, table, x.dtype), table_values(codes + 1, table, x.dtype)
    return codes + ((x - below) / (above - below) >= noise.thresholds(x, table.random_bits))


def table_values(codes: Tensor, table: Table, dtype: torch.dtype) -> Tensor:
    """What codes stand for. Those past the table's end stand for its last entry."""
    entries = _column(table, "values", dtype, codes)
    return entries.index_select(0, codes.clamp(max=len(table.values) - 1).flatten()).view(codes.shape)
