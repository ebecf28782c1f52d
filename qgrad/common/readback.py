"""Figures that stay on their device until someone needs the numbers, and are then read together."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Name = TypeVar("Name")


def whole_bytes(bits: int | Tensor) -> int | Tensor:
    """The bytes that hold `bits`, which is a tensor if it depends on the data."""
    return ((bits.long() if isinstance(bits, Tensor) else int(bits)) + 7) // 8


def copied_at_once(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`tensors` on the CPU, by one transfer. They travel as bytes, since MPS has no dtype that holds all others."""
    if not (remote := [x.detach() for x in tensors if not x.is_cpu]):
        return list(tensors)
    flat = torch.cat([x.flatten().contiguous().view(torch.uint8).to(remote[0].device) for x in remote])
    parts = iter(flat.cpu().split([x.nbytes for x in remote]))
    return [x if x.is_cpu else next(parts).clone().view(x.dtype).view(x.shape) for x in tensors]


def read_together(figures: Mapping[Name, Tensor | float]) -> dict[Name, Any]:
    """`figures` with Python's numbers in place of one-element tensors. It waits for an accelerator once."""
    copies = iter(copied_at_once([x for x in figures.values() if isinstance(x, Tensor)]))
    return {name: next(copies).item() if isinstance(x, Tensor) else x for name, x in figures.items()}
