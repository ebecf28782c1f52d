"""Keeps an optimizer's buffers packed between steps, and unpacks a few parameters' at a time."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.common.sharding import is_sharded
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.state.inventory import is_known
from qgrad.optim.state.packed_tensor import PackedTensor

# So many values are unpacked at once, or one parameter's if that has more.
_BATCH_VALUES = 2**20
_LEAST_IN_ARENA = 2**12  # the allocator has smaller pieces at hand


def updates_independently(optimizer: Optimizer, stock_class: type[Optimizer]) -> bool:
    """Whether stepping the parameters a few at a time is the same as stepping them all."""
    return getattr(optimizer, "independent_parameters", is_known(stock_class) and stock_class is not torch.optim.LBFGS)


def warn_of_limits(
    optimizer: Optimizer, stock_class: type[Optimizer], members: list[ParameterSettings], is_fused: bool
) -> None:
    """Say where `packed=True` saves less than it seems to promise."""
    if not (is_fused or updates_independently(optimizer, stock_class)):
        reason = (
            "couples its parameters" if stock_class is torch.optim.LBFGS else "is not known to update them one by one"
        )
        warnings.warn(
            f"{stock_class.__name__} {reason}, so each step unpacks its whole state. An optimizer can declare "
            "`independent_parameters = True`.",
            stacklevel=3,
        )
    for code in {code for member in members for code in member.state_codecs() if not code.can_pack}:
        warnings.warn(f"{code} defines no `pack`, so what it codes is held at full width.", stacklevel=3)


def in_batches(members: list[ParameterSettings]) -> Iterator[list[ParameterSettings]]:
    """The members that have a gradient, a few at a time."""
    # The optimizer meets every listing of a parameter that it is shown, so they must be in one batch.
    listings: dict[int, list[ParameterSettings]] = {}
    for member in members:
        if member.parameter.grad is not None:
            listings.setdefault(id(member.parameter), []).append(member)
    batch: list[ParameterSettings] = []
    values = 0
    for listed in listings.values():
        size = listed[0].parameter.numel() * len(listed)
        if batch and values + size > _BATCH_VALUES:
            yield batch
            batch, values = [], 0
        batch += listed
        values += size
    if batch:
        yield batch


@contextmanager
def showing_only(optimizer: Optimizer, members: list[ParameterSettings]) -> Iterator[None]:
    """Hide all other parameters from the optimizer."""
    shown, lists = {member.parameter for member in members}, [group["params"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter in shown]
    try:
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = parameters


class PackedState:
    """Which entries of `optimizer.state` hold bytes. An entry is a tensor, or a list of them."""

    def __init__(self) -> None:
        self._held: dict[Tensor, dict[str, PackedTensor | list[PackedTensor]]] = {}
        self._lent: set[Tensor] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_lent": set()} | state)

    def lend(self) -> None:
        """Note that a `state_dict` shares the bytes that are held now, and is to keep their values."""
        self._lent = set(self._held)

    def claim(self, parameter: Tensor) -> bool:
        """Whether a step may write over the parameter's bytes. If not, it must put new ones in their place."""
        if not self._lent or parameter not in self._lent:
            return True
        self._lent.remove(parameter)
        return False

    def entries(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, PackedTensor | list[PackedTensor]]:
        """The entries of `state` that are packed. One that something else has since replaced is not."""
        held = self._held.get(parameter)
        return {name: entry for name, entry in held.items() if holds_bytes(state.get(name))} if held else {}

    def put(
        self, parameter: Tensor, state: dict[str, Any], name: str, entry: PackedTensor | list[PackedTensor]
    ) -> None:
        """Put bytes in the place of a buffer."""
        self._held.setdefault(parameter, {})[name] = entry
        state[name] = entry.packed.data if isinstance(entry, PackedTensor) else [item.packed.data for item in entry]

    def take(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, PackedTensor | list[PackedTensor]]:
        """The `entries`, for one who is about to put values in their place."""
        entries = self.entries(parameter, state)
        self._held.pop(parameter, None)
        return entries

    def unpack(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, PackedTensor | list[PackedTensor]]:
        """Put values in the place of the bytes, and return what was held."""
        entries = self.take(parameter, state)
        for name, entry in entries.items():
            if isinstance(entry, PackedTensor):
                state[name] = entry.decode(parameter)
            else:
                state[name] = [item.decode(parameter) for item in entry]
        return entries


class Arena:
    """Memory that each batch of one step unpacks into. On the CPU, fresh pages cost more than the decoding does."""

    def __init__(self, batches: list[list[ParameterSettings]], least: int = 0) -> None:
        self._size = max([least, *(sum(_padded(member.parameter.numel()) for member in batch) for batch in batches)])
        self._memory: dict[str, Tensor] = {}
        self._used: dict[str, int] = {}

    def take(self, name: str, parameter: Tensor, count: int) -> Tensor | None:
        """Memory for the buffer `name`, until `clear`."""
        if count < _LEAST_IN_ARENA or not parameter.is_cpu or parameter.dtype is not torch.float32:
            return None
        if is_sharded(parameter):
            return None
        if name not in self._memory:
            self._memory[name] = parameter.new_empty(self._size)
        start = self._used.get(name, 0)
        self._used[name] = start + _padded(count)
        return self._memory[name][start : start + count]

    def clear(self) -> None:
        """Hand the same memory out again."""
        self._used.clear()


def _padded(count: int) -> int:
    return -(-count // 16) * 16  # to whole cache lines, as torch aligns a tensor


def holds_bytes(value: Any) -> bool:
    """Whether an entry of the state is packed."""
    first = value[0] if type(value) is list and value else value
    return getattr(first, "dtype", None) is torch.uint8
