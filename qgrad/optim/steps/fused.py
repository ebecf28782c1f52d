"""The fused step: one pass over each parameter, and one call for all that share their formats."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from qgrad.common.torch_private import never_compiled
from qgrad.kernels import dispatch
from qgrad.kernels.steps import Coefficients
from qgrad.metrics import meter
from qgrad.optim.packed_state import showing_only
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.stepper import Stepper
from qgrad.optim.steps.formulas import Group, coefficients_of
from qgrad.optim.steps.fusion import Fusion, Route, routes_of
from qgrad.optim.steps.one_pass import OnePass
from qgrad.optim.steps.reference import ReferenceStep
from qgrad.optim.steps.repeat import Entry
from qgrad.optim.steps.staged import step_in_stages


class FusedStep:
    """One step of SGD, Adam or AdamW. Parameters that it cannot take go to the `ReferenceStep`."""

    def __init__(self, stepper: Stepper, optimizer: Optimizer) -> None:
        self.stepper, self.optimizer = stepper, optimizer
        self._numbers: dict[tuple[int, float, float], Coefficients] = {}

    @never_compiled
    def take(
        self, members: list[ParameterSettings], stock_step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        """See `Strategy`."""
        stepper, optimizer = self.stepper, self.optimizer
        routes = list(routes_of(stepper, optimizer, members))
        if all(type(route.way) is str for route in routes):
            return ReferenceStep(stepper, optimizer).take(members, stock_step, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            routes = list(routes_of(stepper, optimizer, members))  # a gradient may have turned out sparse
        if others := [route.member for route in routes if type(route.way) is str]:
            with showing_only(optimizer, others):
                stock = stock_step if closure is None else lambda: stock_step(None)
                ReferenceStep(stepper, optimizer).take(others, stock, None)
        with torch.no_grad():
            one_pass = self._fuse(routes)
        if one_pass is not None and not others:
            stepper.last_pass = one_pass.for_repeating(optimizer)
        return loss

    def _fuse(self, routes: list[Route]) -> OnePass | None:
        """Returns the pass, if one has taken all."""
        one_pass, can_pass = OnePass(self.stepper), not meter.active and not dispatch.is_recording()
        entered: set[int] = set()
        has_all = True
        for member, group, fusion in routes:
            if isinstance(fusion, Fusion) and member.parameter.grad is not None:
                if id(member.parameter) in entered:  # torch steps it twice too, but not in two threads at once
                    one_pass.run()
                    one_pass, entered, has_all = OnePass(self.stepper), set(), False
                entered.add(id(member.parameter))
                state = self.optimizer.state[member.parameter] if fusion.formula.buffers else {}
                numbers = self._count_step(member, group, fusion, state)
                if not (can_pass and one_pass.enter(Entry(member, group, fusion, state), numbers)):
                    has_all = False
                    step_in_stages(self.stepper, self.optimizer, member, fusion, state, numbers)
        one_pass.run()
        for names in {way.formula.buffers for _, _, way in routes if isinstance(way, Fusion)}:
            self.stepper.inventory.learn_names(dict.fromkeys(names, True))
        return one_pass if has_all else None

    def _count_step(
        self, member: ParameterSettings, group: Group, fusion: Fusion, state: dict[str, Any]
    ) -> Coefficients:
        count = 0.0
        if fusion.formula.arithmetic.rule == "adam":
            step = state.get("step")
            if step is None or not step.is_cpu:  # reading it from a device would wait for that at every step
                step = state["step"] = torch.tensor(float(step or 0), dtype=torch.float32, device="cpu")
            step.fill_(count := step.item() + 1)
        key = id(group), count, member.grad_scale / self.stepper.loss_scale
        if (numbers := self._numbers.get(key)) is None:
            numbers = self._numbers[key] = coefficients_of(fusion.formula, group, *key[1:])
        return numbers
