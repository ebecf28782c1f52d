"""Unpacks or packs many small buffers in one call, since a call for each would cost more than the stock step."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qgrad.codecs import Codec
from qgrad.kernels import dispatch
from qgrad.kernels.steps import Arithmetic, Batch, Member, Recipe, Storage
from qgrad.optim.packed_state import Arena, PackedState
from qgrad.optim.state.packed_tensor import PackedTensor
from qgrad.optim.steps.fusion import recipe_of, storage_of

_VALUES, _CPU = Storage(torch.float32), torch.device("cpu")


def packed_storage(codec: Codec | None) -> Storage | None:
    """How the kernels pack a buffer in `codec` a piece at a time, if they can."""
    return storage_of(codec, torch.float32, True) if codec is not None and codec.keeps_sign else None


class Transfers:
    """Collects the buffers of one step that the kernels can take together. `run` fills in their values or bytes."""

    def __init__(self, packed_state: PackedState) -> None:
        self._packed_state = packed_state
        self._recipes: dict[tuple[int, bool], tuple[Codec, Recipe | None]] = {}
        self._batches: dict[Recipe, list[Member]] = defaultdict(list)
        self._packed: list[tuple[Tensor, dict[str, Any], str, PackedTensor, Tensor, int]] = []
        self._lost = torch.zeros((), dtype=torch.bool, device="cpu")
        self._reading, self._writing = (self._lost, None), (None, self._lost)

    def _recipe(self, codec: Codec, packs: bool) -> Recipe | None:
        if (known := self._recipes.get((id(codec), packs))) is None:
            storage = packed_storage(codec)
            storages = (_VALUES, storage) if packs else (storage, _VALUES)
            known = self._recipes[id(codec), packs] = codec, storage and recipe_of(Arithmetic("copy"), storages)
        return known[1]

    def unpack(self, parameter: Tensor, state: dict[str, Any], arena: Arena | None) -> dict[str, Any]:
        """`PackedState.unpack`. The values may be there only after `run`."""
        entries, shape, size = self._packed_state.take(parameter, state), parameter.shape, parameter.numel()
        is_plain = size and parameter.is_cpu and parameter.is_contiguous() and dispatch.can_address(parameter)
        for name, entry in entries.items():
            if not isinstance(entry, PackedTensor):
                state[name] = [item.decode(parameter) for item in entry]
                continue
            packed, out = entry.packed, arena.take(name, parameter, size) if arena and entry.shape == shape else None
            is_usual = is_plain and entry.holds(packed.codec, shape, _CPU) and not packed.invalid
            if not is_usual or (recipe := self._recipe(packed.codec, False)) is None:
                state[name] = entry.decode(parameter, out)
                continue
            values = state[name] = torch.empty_like(parameter, dtype=torch.float32) if out is None else out.view(shape)
            self._batches[recipe].append(Member(size, (packed.data, values), (0, 0), self._reading))
        return entries

    def pack(self, parameter: Tensor, state: dict[str, Any], name: str, codec: Codec, key: int, spare: Any) -> bool:
        """Have `run` put bytes in the place of a buffer, those of `spare` if they fit. False if it cannot."""
        x = state[name]
        is_plain = type(x) is Tensor and x.dtype is torch.float32 and not x.is_sparse and x.is_cpu and x.is_contiguous()
        if not is_plain or not (size := x.numel()) or (recipe := self._recipe(codec, True)) is None:
            return False
        if (
            type(spare) is not PackedTensor
            or spare.packed.invalid is not False
            or not spare.holds(codec, x.shape, _CPU)
        ):
            data = x.new_empty(recipe.storages[1].nbytes(size), dtype=torch.uint8)
            spare = PackedTensor.of_bytes(codec, data, x.shape, False)
        self._batches[recipe].append(Member(size, (x, spare.packed.data), (0, key), self._writing))
        self._packed.append((parameter, state, name, spare, x, key))
        return True

    def run(self) -> None:
        """Do all that has been asked for since the last time."""
        for recipe, members in self._batches.items():
            dispatch.fused_step(Batch(recipe, members))
        is_any_lost = bool(self._packed) and bool(self._lost)
        for parameter, state, name, held, x, key in self._packed:
            if is_any_lost:  # they share the flag, so find out which
                held = replace(held, packed=held.packed.codec.encode(x.view(held.packed.shape), key))
            self._packed_state.put(parameter, state, name, held)
        self._batches.clear()
        self._packed.clear()
        self._lost.zero_()
