"""A fused step that finds all as the last one left it takes that one's tables again, with new gradients and numbers.

Checking a parameter afresh takes the host longer than a small one's kernel. So all here goes over lists at C's speed.
"""

import itertools
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.common import capture
from qgrad.common.torch_private import never_compiled
from qgrad.kernels import dispatch
from qgrad.kernels.steps import GRADIENT, WEIGHTS, Batch, Coefficients, Member, Recipe, Table
from qgrad.metrics import meter
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.state.packed_tensor import PackedTensor
from qgrad.optim.stepper import Stepper
from qgrad.optim.steps.formulas import Group, coefficients_of, formula_of
from qgrad.optim.steps.fusion import Fusion
from qgrad.optim.stream import stream_keys, stream_suffix

_GRADIENT_OF, _DTYPE_OF, _SIZE_OF = map(operator.attrgetter, ("grad", "dtype", "nbytes"))


class Entry(NamedTuple):
    """One parameter's part in a pass."""

    member: ParameterSettings
    group: Group
    fusion: Fusion
    state: dict[str, Any]


def _outline(tensors: Sequence[Tensor]) -> list[Any]:
    """What a kernel relies on, beside their addresses."""
    facts: Any = type, _DTYPE_OF, Tensor.is_contiguous, Tensor.is_neg
    return [list(map(fact, tensors)) for fact in facts]


class _Part:
    """The parameters of one batch. It keeps no gradient alive."""

    def __init__(self, recipe: Recipe, members: list[Member], entries: list[Entry]) -> None:
        self.recipe, self.entries, self.rows = recipe, entries, Table.of(recipe, members).rows.copy()
        self.parameters = [entry.member.parameter for entry in entries]
        self.gradient_outline = _outline([member.tensors[GRADIENT] for member in members])
        self.gradient_sizes = [member.tensors[GRADIENT].nbytes for member in members]
        # The count of steps is a tensor on the CPU, as in torch, whose ops would take a microsecond for each.
        steps = [entry.state["step"].numpy().reshape(1) for entry in entries if recipe.arithmetic.rule == "adam"]
        self.counters: list[Any] = [memoryview(each) for each in steps]
        self.counts = [counter[0] for counter in self.counters]
        alike: dict[tuple[int, float, float], int] = {}
        kinds = [
            alike.setdefault((id(entry.group), count, entry.member.grad_scale), at)
            for at, (entry, count) in enumerate(zip(entries, self.counts or itertools.repeat(0.0), strict=False))
        ]
        self.firsts, self.kinds = np.unique(kinds, return_inverse=True)
        """One of each set of parameters with the same coefficients, and each parameter's set."""
        self.suffixes = {
            at: [stream_suffix(entry.member.index, entry.fusion.purposes[at]) for entry in entries]
            for at, purpose in enumerate(entries[0].fusion.purposes)
            if purpose is not None
        }

    def gradients(self) -> list[Tensor] | None:
        """None unless they are of the last ones' kind, and the counts of steps are as they were left."""
        gradients = list(map(_GRADIENT_OF, self.parameters))
        if list(map(type, gradients)) != self.gradient_outline[0] or any(
            map(operator.attrgetter("is_sparse"), gradients)
        ):
            return None
        is_alike = (
            _outline(gradients) == self.gradient_outline and list(map(_SIZE_OF, gradients)) == self.gradient_sizes
        )
        return gradients if is_alike and [counter[0] for counter in self.counters] == self.counts else None

    def step(self, stepper: Stepper, gradients: list[Tensor], buffers: list[Tensor]) -> None:
        self.counts = [count + 1 for count in self.counts]
        for counter, count in zip(self.counters, self.counts, strict=True):
            counter[0] = count
        numbers = []
        for at in self.firsts.tolist():
            member, group, fusion, _ = self.entries[at]
            count = self.counts[at] if self.counts else 0.0
            numbers.append(coefficients_of(fusion.formula, group, count, member.grad_scale / stepper.loss_scale))
        table = Table(self.rows, [*self.parameters, *gradients, *buffers])
        table.coefficients[:] = np.array(numbers, np.float32)[self.kinds]
        table.addresses[:, GRADIENT] = list(map(Tensor.data_ptr, gradients))
        for at, suffixes in self.suffixes.items():
            table.keys[:, at] = stream_keys(stepper.seed, stepper.steps, suffixes)
        dispatch.fused_step(Batch(self.recipe, _Members(self, stepper, table), table))


class _Members(Sequence[Member]):
    """Made on demand: only the portable kernels and the probe read them."""

    def __init__(self, part: _Part, stepper: Stepper, table: Table) -> None:
        self._part, self._stepper, self._table = part, stepper, table

    def __len__(self) -> int:
        return len(self._part.entries)

    def __getitem__(self, at: Any) -> Any:
        member, _, fusion, state = self._part.entries[at]
        packed = self._stepper.packed_state.entries(parameter := member.parameter, state)
        held: list[Any] = [
            parameter,
            parameter.grad,
            *(packed.get(name, state[name]) for name in fusion.formula.buffers),
        ]
        tensors = [x.packed.data if type(x) is PackedTensor else x for x in held]
        lost: list[Any] = [x.packed.invalid if type(x) is PackedTensor else None for x in held]
        numbers = Coefficients(*self._table.coefficients[at].tolist())
        return Member(tensors[WEIGHTS].numel(), tensors, self._table.keys[at].tolist(), lost, numbers)


class LastPass:
    """A fused step in which the kernels took all parameters as they lay, and nothing else was to be done."""

    def __init__(
        self, stepper: Stepper, optimizer: Optimizer, batches: Sequence[tuple[Recipe, list[Member], list[Entry]]]
    ) -> None:
        self._parts = [_Part(*batch) for batch in batches]
        self._parameters = list(_parameters_of(optimizer))
        self._idle = [parameter for parameter in self._parameters if parameter.grad is None]
        self._settings = _settings_of(stepper, optimizer)
        self._owners = [optimizer.state, *optimizer.param_groups, *optimizer.state.values()]
        held = _held_by(optimizer)
        self._held, self._places = [weakref.ref(x) for x in held], self._places_of(held)

    @staticmethod
    def can_follow(optimizer: Optimizer) -> bool:
        """Whether its state is as SGD's and Adam's usually is, and no parameter is empty."""
        counts = [state["step"] for state in optimizer.state.values() if "step" in state]
        return (
            all(type(x) is Tensor and not x.is_sparse for x in _held_by(optimizer))
            and all(count.dtype is torch.float32 for count in counts)
            and all(map(Tensor.numel, _parameters_of(optimizer)))
        )

    def _places_of(self, held: list[Tensor]) -> list[Any]:
        tensors = [*itertools.chain.from_iterable([part.parameters for part in self._parts]), *held]
        return [
            list(map(Tensor.data_ptr, tensors)),
            list(map(_SIZE_OF, tensors)),
            list(map(Tensor.is_contiguous, tensors)),
        ]

    @never_compiled
    def repeat(self, stepper: Stepper, optimizer: Optimizer) -> bool:
        """Take the next step and return True, unless anything has changed but the gradients' values and the rates."""
        if meter.active or dispatch.is_recording() or capture.is_capturing(self._parts[0].parameters[0].device):
            return False
        held = _held_by(optimizer)
        if not (
            _are_same(self._parameters, list(_parameters_of(optimizer)))
            and _are_same(self._owners, [optimizer.state, *optimizer.param_groups, *optimizer.state.values()])
            and _are_same(held, list(map(weakref.ref.__call__, self._held)))
            and self._places_of(held) == self._places
            and all(parameter.grad is None for parameter in self._idle)
            and _settings_of(stepper, optimizer) == self._settings
        ):
            return False
        gradients = [part.gradients() for part in self._parts]
        if any(each is None for each in gradients):
            return False
        stepper.steps += 1
        with torch.no_grad():
            for part, own in zip(self._parts, gradients, strict=True):
                part.step(stepper, own or [], held if part is self._parts[0] else [])
        return True


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return itertools.chain.from_iterable([group["params"] for group in optimizer.param_groups])


def _held_by(optimizer: Optimizer) -> list[Tensor]:
    return list(itertools.chain.from_iterable(map(dict.values, optimizer.state.values())))


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _settings_of(stepper: Stepper, optimizer: Optimizer) -> list[Any]:
    """All that decides the parameters' recipes."""
    return [
        stepper.planner.choices(optimizer),
        *(
            (
                formula_of(stepper.stock_class, group, stepper.reads_coded),
                *(len(group["params"]), group.get("differentiable"), group.get("capturable")),
            )
            for group in optimizer.param_groups
        ),
    ]
