"""The fused step: one pass over each parameter, and one call for all that share their formats."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.codecs import Codec
from qgrad.common.torch_private import never_compiled
from qgrad.kernels import dispatch
from qgrad.kernels.steps import MASTER, Batch, Coefficients, Member, Recipe, Storage
from qgrad.metrics import meter
from qgrad.optim.packed_state import showing_only
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.state.packed_tensor import PackedTensor
from qgrad.optim.stepper import Stepper
from qgrad.optim.steps.formulas import Group, coefficients_of
from qgrad.optim.steps.fusion import Fusion, routes_of
from qgrad.optim.steps.reference import ReferenceStep
from qgrad.optim.steps.staged import step_in_stages
from qgrad.optim.stream import stream_key

_MOST_VALUES = 2**32  # the kernels count random bits in 32 bits


class FusedStep:
    """One step of SGD, Adam or AdamW. Parameters that it cannot take go to the `ReferenceStep`."""

    def __init__(self, stepper: Stepper, optimizer: Optimizer) -> None:
        self.stepper, self.optimizer = stepper, optimizer
        self._numbers: dict[tuple[int, float, float], Coefficients] = {}
        self._batches: dict[tuple[Recipe, torch.device], list[Member]] = defaultdict(list)
        self._copies: list[tuple[Tensor, Tensor]] = []
        """Tensors that are not contiguous, each with the copy that the kernel works on."""

    @never_compiled
    def take(
        self, members: list[ParameterSettings], stock_step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        """See `Strategy`."""
        if closure is not None and all(isinstance(way, str) for _, _, way in self._routes(members)):
            return ReferenceStep(self.stepper, self.optimizer).take(members, stock_step, closure)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        routes = self._routes(members)
        if all(isinstance(way, str) for _, _, way in routes) and closure is None:
            return ReferenceStep(self.stepper, self.optimizer).take(members, stock_step, None)
        if others := [member for member, _, way in routes if isinstance(way, str)]:
            with showing_only(self.optimizer, others):
                stock = stock_step if closure is None else lambda: stock_step(None)
                ReferenceStep(self.stepper, self.optimizer).take(others, stock, None)
        with torch.no_grad():
            self._fuse([(m, group, way) for m, group, way in routes if isinstance(way, Fusion)])
        return loss

    def _routes(self, members: list[ParameterSettings]) -> list[Any]:
        return list(routes_of(self.stepper, self.optimizer, members))

    def _fuse(self, routes: list[tuple[ParameterSettings, Group, Fusion]]) -> None:
        passed = []
        for member, group, fusion in routes:
            if member.parameter.grad is None:
                continue
            numbers = self._count_step(member, group, fusion)
            if not meter.active and self._enter(member, fusion, numbers):
                passed.append((member, fusion))
            else:
                step_in_stages(self.stepper, self.optimizer, member, fusion, numbers)
        for (recipe, _), members in self._batches.items():
            dispatch.fused_step(Batch(recipe, members))
        for x, copy in self._copies:
            x.copy_(copy)
        for member, fusion in passed:
            if fusion.codes_weights_after and member.weights is not None:
                self.stepper.coder(member, member.weights, "weight").overwrite(member.parameter.detach())
            self.stepper.note_written(member)

    def _count_step(self, member: ParameterSettings, group: Group, fusion: Fusion) -> Coefficients:
        count = 0.0
        if fusion.formula.arithmetic.rule == "adam":
            state = self.optimizer.state[member.parameter]
            step = state.get("step")
            if step is None or not step.is_cpu:  # reading it from a device would wait for that at every step
                step = state["step"] = torch.tensor(float(step or 0), dtype=torch.float32, device="cpu")
            step.fill_(count := step.item() + 1)
        key = id(group), count, member.grad_scale / self.stepper.loss_scale
        if key not in self._numbers:
            self._numbers[key] = coefficients_of(fusion.formula, group, *key[1:])
        return self._numbers[key]

    def _enter(self, member: ParameterSettings, fusion: Fusion, numbers: Coefficients) -> bool:
        """Put the parameter in its batch, if all its tensors are in the form that the recipe expects."""
        parameter, recipe, stepper = member.parameter, fusion.recipe, self.stepper
        gradient, size = parameter.grad, parameter.numel()
        if recipe is None or gradient is None or not 0 < size <= _MOST_VALUES:
            return False
        if not (dispatch.can_address(parameter) and _holds_values(gradient, recipe.storages[1], parameter)):
            return False
        held: list[Any] = [parameter, gradient]
        untouched = None
        if member.accumulator is not None:
            master = stepper.accumulators.get(parameter)
            kept = master and _usable(master.kept, recipe.storages[MASTER], member.accumulator.codec, parameter)
            if master is None or kept is None or master.is_kahan != member.is_kahan:
                return False
            master.kept, untouched = kept, master.written.fits(parameter)
            held.append(kept)
        if fusion.formula.buffers:
            buffers, is_first = self._buffers(parameter, fusion, recipe.storages[recipe.first_buffer :])
            if buffers is None:
                return False
            held += buffers
            numbers = numbers._replace(is_first=1.0) if is_first else numbers
        tensors, lost = [], []
        for x in held:
            is_packed = type(x) is PackedTensor
            tensors.append(x.packed.data if is_packed else x if x.is_contiguous() else self._contiguous(x))
            lost.append(x.packed.invalid if is_packed else None)
        seed, steps = stepper.seed, stepper.steps
        keys = [0 if purpose is None else stream_key(seed, steps, member.index, purpose) for purpose in fusion.purposes]
        self._batches[recipe, parameter.device].append(Member(size, tensors, keys, lost, numbers, untouched))
        return True

    def _buffers(
        self, parameter: Tensor, fusion: Fusion, storages: tuple[Storage, ...]
    ) -> tuple[list[Tensor | PackedTensor] | None, bool]:
        """The buffers, or None if some is in another form; and whether they have just been made."""
        state, packed_state = self.optimizer.state[parameter], self.stepper.packed_state
        names, packed = fusion.formula.buffers, packed_state.entries(parameter, state)
        is_first = all(state.get(name) is None for name in names)
        buffers = []
        for name, storage, codec in zip(names, storages, fusion.codecs, strict=True):
            entry = packed.get(name) or state.get(name)
            usable = _blank(storage, codec, parameter) if is_first else _usable(entry, storage, codec, parameter)
            if usable is None:
                return None, False
            if usable is not entry and isinstance(usable, PackedTensor):
                packed_state.put(parameter, state, name, usable)
            elif usable is not entry:
                state[name] = usable
            buffers.append(usable)
        return buffers, is_first

    def _contiguous(self, x: Tensor) -> Tensor:
        self._copies.append((x, x.contiguous()))
        return self._copies[-1][1]


def _holds_values(x: Any, storage: Storage, parameter: Tensor) -> bool:
    is_dense = type(x) is Tensor and x.dtype is storage.dtype and not x.is_neg()
    return is_dense and x.shape == parameter.shape and x.device == parameter.device


def _usable(entry: Any, storage: Storage, codec: Codec | None, parameter: Tensor) -> Tensor | PackedTensor | None:
    """`entry` as the kernel can update it in place, if it is held as `storage` says."""
    if not storage.is_packed:
        return entry if _holds_values(entry, storage, parameter) else None
    if type(entry) is not PackedTensor or not entry.holds(codec, parameter):
        return None
    if isinstance(flag := entry.packed.invalid, Tensor) and flag.device == parameter.device:
        return entry
    return replace(entry, packed=replace(entry.packed, invalid=torch.tensor(bool(flag), device=parameter.device)))


def _blank(storage: Storage, codec: Codec | None, parameter: Tensor) -> Tensor | PackedTensor:
    if codec is None or not storage.is_packed:
        return torch.zeros_like(parameter, dtype=storage.dtype)
    data = parameter.new_zeros(storage.nbytes(parameter.numel()), dtype=torch.uint8)
    return PackedTensor.of_bytes(codec, data, parameter.shape, data.new_zeros((), dtype=torch.bool))
