"""Schedule-free optimizers move the weights, and read their state, in `train` and `eval` too."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from qgrad.codecs.already_coded import Fingerprint
from qgrad.metrics import meter
from qgrad.optim.master_weights import standing_in
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.stepper import Stepper

_ENOUGH_BITS = 16


@torch.no_grad()
def switch_mode(stepper: Stepper, optimizer: Optimizer, stock_switch: Callable[[], Any]) -> Any:
    """Let `stock_switch` see what a step sees, and code the weights that it has moved."""
    members = list(stepper.planner.settings_of(optimizer))
    states = [(member.parameter, optimizer.state.get(member.parameter, {})) for member in members]
    with stepper.opened(optimizer, members) as stand_ins, meter.paused():
        before = [Fingerprint.of(stepper.stepped(member)) for member in members]
        was_packed = [stepper.packed_state.unpack(parameter, state) for parameter, state in states]
        try:
            with standing_in(optimizer, stand_ins):
                result = stock_switch()
        finally:
            for (parameter, state), entries in zip(states, was_packed, strict=True):
                for name, entry in entries.items():
                    stepper.packed_state.put(parameter, state, name, entry)
        moved = [member for member, old in zip(members, before, strict=True) if not old.fits(stepper.stepped(member))]
        for member in moved:
            stepper.store(member)
    stepper.ledger.announce()
    if any(map(_is_coarse, moved)):
        warnings.warn(
            f"{type(optimizer).__name__} moves the weights in train() and eval(), and each move is rounded, so "
            'validating changes the run. Give it accumulator="fp32".',
            stacklevel=1,
        )
    return result


def _is_coarse(member: ParameterSettings) -> bool:
    coding = member.accumulator or member.weights
    return coding is not None and (coding.codec.significant_bits or 0) < _ENOUGH_BITS
