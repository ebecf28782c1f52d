"""Gathers the tensors of a fused step into the kernels' batches. A kernel trusts its pointers, so all is checked."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.codecs import Codec
from qgrad.common.sharding import Shard, is_sharded, local, shard_of
from qgrad.kernels import dispatch
from qgrad.kernels.random import key_from
from qgrad.kernels.steps import GRADIENT, MASTER, Batch, Coefficients, Member, Recipe, Storage
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.state.packed_tensor import PackedTensor
from qgrad.optim.stepper import Stepper
from qgrad.optim.steps.fusion import MOST_VALUES, Fusion
from qgrad.optim.steps.repeat import Entry, LastPass
from qgrad.optim.stream import stream_key

Held = Tensor | PackedTensor


class OnePass:
    """The parameters of one step that the kernels take. Under FSDP2 they take each rank's part of them."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self._batches: dict[tuple[Recipe, torch.device], list[Member]] = defaultdict(list)
        self._entries: dict[tuple[Recipe, torch.device], list[Entry]] = defaultdict(list)
        self._with_records: list[tuple[ParameterSettings, Fusion]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        """Tensors that are not contiguous, each with the copy that the kernel works on."""
        self._sharded: list[Tensor] = []

    def enter(self, entry: Entry, numbers: Coefficients) -> bool:
        """Put the parameter in its batch, if all its tensors are in the form that the recipe expects."""
        member, _, fusion, state = entry
        parameter, recipe, stepper, shard = member.parameter, fusion.recipe, self.stepper, None
        if recipe is None or parameter.numel() > MOST_VALUES:
            return False
        own = parameter
        if not dispatch.can_address(parameter):
            if (shard := shard_of(parameter, max(storage.block or 1 for storage in recipe.storages))) is None:
                return False
            own = local(parameter)
        form = _Form(parameter, own, shard)
        if not isinstance(gradient := form.usable(parameter.grad, recipe.storages[GRADIENT], None), Tensor):
            return False
        if not gradient.is_contiguous() and member.grads is None and numbers.factor == 1:
            gradient = gradient.contiguous()  # it is only read, and an expanded one could not be written back
        held: list[Held] = [parameter, gradient]
        untouched = None
        if member.accumulator is not None:
            master = stepper.accumulators.get(parameter)
            kept = form.usable(master and master.kept, recipe.storages[MASTER], member.accumulator.codec)
            if master is None or kept is None or master.is_kahan != member.is_kahan:
                return False
            master.kept, untouched = kept, master.written.fits(parameter)
            held.append(kept)
        elif stepper.accumulators:  # its group may have opted out
            stepper.accumulators.pop(parameter, None)
        if names := fusion.formula.buffers:
            if state.get(names[0]) is None and all(state.get(name) is None for name in names):
                numbers = numbers._replace(is_first=1.0)
            if not self._add_buffers(held, form, fusion, recipe, state, bool(numbers.is_first)):
                return False
        if member.weights is not None or member.accumulator is not None:
            self._with_records.append((member, fusion))
        seed, steps, index = stepper.seed, stepper.steps, member.index
        keys = [0 if purpose is None else stream_key(seed, steps, index, purpose) for purpose in fusion.purposes]
        if shard is not None:
            self._sharded.append(parameter)
            keys = [key_from(key, shard.start) for key in keys]
            held = [x if isinstance(x, PackedTensor) else local(x) for x in held]
        if size := own.numel():
            self._batches[recipe, form.device].append(self._member(size, held, keys, numbers, untouched))
            self._entries[recipe, form.device].append(entry)
        return True

    def _add_buffers(
        self, held: list[Held], form: "_Form", fusion: Fusion, recipe: Recipe, state: dict[str, Any], is_first: bool
    ) -> bool:
        packed_state = self.stepper.packed_state
        packed = packed_state.entries(form.parameter, state)
        for name, codec in zip(fusion.formula.buffers, fusion.codecs, strict=True):
            entry, storage = packed.get(name) or state.get(name), recipe.storages[len(held)]
            usable = form.blank(storage, codec) if is_first else form.usable(entry, storage, codec)
            if usable is None:
                return False
            if usable is not entry and isinstance(usable, PackedTensor):
                packed_state.put(form.parameter, state, name, usable)
            elif usable is not entry:
                state[name] = usable
            held.append(usable)
        return True

    def _member(
        self, size: int, held: list[Any], keys: list[int], numbers: Coefficients, untouched: Tensor | None
    ) -> Member:
        tensors: list[Tensor] = []
        lost: list[Any] = []
        for x in held:
            flag = None
            if type(x) is PackedTensor:
                flag, x = x.packed.invalid, x.packed.data
            if not x.is_contiguous():
                self._copies.append((x, x := x.contiguous()))
            tensors.append(x)
            lost.append(flag)
        return Member(size, tensors, keys, lost, numbers, untouched)

    def run(self) -> None:
        """Step all that have entered."""
        for (recipe, _), members in self._batches.items():
            dispatch.fused_step(Batch(recipe, members))
        for x, copy in self._copies:
            x.copy_(copy)
        torch.autograd.graph.increment_version(self._sharded)
        for member, fusion in self._with_records:
            if fusion.codes_weights_after and member.weights is not None:
                self.stepper.coder(member, member.weights, "weight").overwrite(member.parameter.detach())
            self.stepper.note_written(member)

    def for_repeating(self, optimizer: Optimizer) -> LastPass | None:
        """What has run, unless it took more than the kernels on the tensors as they lay."""
        if not self._batches or self._copies or self._sharded or not LastPass.can_follow(optimizer):
            return None
        for member, fusion in self._with_records:
            is_recorded = member.weights is not None and not member.weights.codec.idempotent
            if member.accumulator is not None or fusion.codes_weights_after or is_recorded:
                return None
        batches = [(key[0], members, self._entries[key]) for key, members in self._batches.items()]
        return LastPass(self.stepper, optimizer, batches)


class _Form:
    """What each of a parameter's tensors must be like. `own` is this rank's part of it."""

    __slots__ = ("device", "own", "parameter", "shape", "shard")

    def __init__(self, parameter: Tensor, own: Tensor, shard: Shard | None) -> None:
        self.parameter, self.own, self.shard, self.shape, self.device = parameter, own, shard, own.shape, own.device

    def usable(self, entry: Any, storage: Storage, codec: Codec | None) -> Held | None:
        """`entry` as the kernel can update it in place, if it is held as `storage` says."""
        if type(entry) is PackedTensor:
            if storage.dtype is not torch.uint8 or not entry.holds(codec, self.shape, self.device, self.shard):
                return None
            if type(flag := entry.packed.invalid) is Tensor and flag.device == self.device:
                return entry
            return replace(entry, packed=replace(entry.packed, invalid=torch.tensor(bool(flag), device=self.device)))
        x = entry
        if self.shard is not None:
            x = local(x) if x is not None and is_sharded(x) and shard_of(x) == self.shard else None
        is_dense = type(x) is Tensor and x.dtype is storage.dtype and x.is_floating_point() and not x.is_neg()
        return entry if is_dense and x.shape == self.shape and x.device == self.device else None

    def blank(self, storage: Storage, codec: Codec | None) -> Held:
        """A new buffer."""
        if codec is None or not storage.is_packed:
            return torch.zeros_like(self.parameter, dtype=storage.dtype)
        data = self.own.new_zeros(storage.nbytes(self.own.numel()), dtype=torch.uint8)
        return PackedTensor.of_bytes(codec, data, self.shape, data.new_zeros((), dtype=torch.bool), self.shard)
