"""The fused step's arithmetic with each tensor coded in a stage of its own. It gives the one pass's bits.

So the Meter sees every tensor, and blocks may have any length.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.codecs.coding import Coding
from qgrad.kernels import dispatch
from qgrad.kernels.steps import Arithmetic, Batch, Coefficients, Member, Storage
from qgrad.metrics import meter
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.stepper import Stepper
from qgrad.optim.steps.fusion import MOST_VALUES, Fusion, buffer_dtype, recipe_of


def step_in_stages(
    stepper: Stepper,
    optimizer: Optimizer,
    member: ParameterSettings,
    fusion: Fusion,
    state: dict[str, Any],
    numbers: Coefficients,
) -> None:
    """Step one parameter. Its buffers may be held in any form, and end up in that of today's settings."""
    parameter, (arithmetic, names) = member.parameter, fusion.formula

    def keep(number: int, new: Tensor, is_read: bool = True) -> Tensor:
        name, codec = names[number], fusion.codecs[number]
        if codec is None:
            state[name] = new.to(buffer_dtype(member, None))
            return new
        coder = stepper.buffer_coder(member, name, codec)
        if stepper.packs:
            stepper.packed_state.put(parameter, state, name, held := coder.pack(new))
            return held.decode(parameter) if arithmetic.reads_coded else new
        state[name] = new.clone() if is_read and not arithmetic.reads_coded else new
        coder.overwrite(state[name])
        return new

    with stepper.opened(optimizer, [member], in_float32=True):
        weights, gradient = stepper.stepped(member), _coded_gradient(stepper, member, numbers.factor)
        before = weights.clone() if meter.active and (member.weights or member.accumulator) else None
        if names:
            stepper.packed_state.unpack(parameter, state)
        buffers = [None if state.get(name) is None else state[name].float() for name in names]
        if (updated := _step_in_place([weights, gradient, *buffers], arithmetic, numbers)) is None:
            weights.copy_(dispatch.stepped(weights, gradient, buffers, keep, arithmetic, numbers))
        for number, new in enumerate(updated or ()):
            keep(number, new, is_read=False)
        stepper.store(member, before)


def _step_in_place(tensors: list[Any], arithmetic: Arithmetic, numbers: Coefficients) -> list[Tensor] | None:
    """The kernel without any codec, which spares the temporaries. Returns the buffers, or None if it cannot serve."""
    weights = tensors[0]
    if arithmetic.reads_coded or dispatch.is_recording() or not 0 < weights.numel() <= MOST_VALUES:
        return None
    if not all(x is not None and dispatch.can_address(x) and x.is_contiguous() and not x.is_neg() for x in tensors):
        return None
    if not all(x.shape == weights.shape and x.device == weights.device for x in tensors):
        return None
    count = len(tensors)
    member = Member(weights.numel(), tensors, [0] * count, [None] * count, numbers._replace(factor=1.0))
    dispatch.fused_step(Batch(recipe_of(arithmetic, (Storage(torch.float32),) * count), [member]))
    return tensors[2:]


def _coded_gradient(stepper: Stepper, member: ParameterSettings, factor: float) -> Tensor:
    own = member.parameter.grad
    assert own is not None
    gradient = own if own.dtype is torch.float32 else own.float()
    if factor != 1:
        gradient.mul_(factor)
    if member.grads is not None:
        stepper.coder(member, Coding(member.grads), "weight_grad", "/0", parameter=member.parameter).overwrite(gradient)
    if gradient is not own and (factor != 1 or member.grads is not None):
        own.copy_(gradient)
    return gradient
