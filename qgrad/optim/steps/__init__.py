"""The ways in which a quantized optimizer takes a step."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from qgrad.optim.settings import ParameterSettings
from qgrad.optim.stepper import Stepper
from qgrad.optim.steps.fused import FusedStep
from qgrad.optim.steps.reference import ReferenceStep
from qgrad.optim.steps.replay import check_capture


class Strategy(Protocol):
    """One step. It keeps nothing: all that outlasts it is the `Stepper`'s or the optimizer's."""

    def take(
        self, members: list[ParameterSettings], stock_step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        """Update `members`, and return the closure's loss. `stock_step` takes the closure, if there is one."""


def take_step(
    stepper: Stepper, optimizer: Optimizer, stock_step: Callable[..., Any], closure: Callable[[], Any] | None
) -> Any:
    """Take one step, with the bookkeeping that every strategy shares."""
    if stepper.last_pass is not None:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if stepper.last_pass.repeat(stepper, optimizer):
            return loss
        stepper.last_pass, closure = None, closure and (lambda: loss)  # SGD and Adam evaluate it once
    members = list(stepper.planner.settings_of(optimizer))
    check_capture(stepper, members)
    stepper.steps += 1
    strategy: Strategy = (FusedStep if stepper.fuses else ReferenceStep)(stepper, optimizer)
    # torch.distributed.checkpoint takes such a step between loading the model and loading the optimizer.
    if stepper.steps == 1 and all(group.get("lr") == 0 for group in optimizer.param_groups):
        with stepper.remembering(members):
            loss = strategy.take(members, stock_step, closure)
    else:
        stepper.before_first_coding.clear()
        loss = strategy.take(members, stock_step, closure)
    stepper.ledger.announce()
    stepper.inventory.check_after_step(optimizer, members)
    return loss
