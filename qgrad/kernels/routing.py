"""Runs one operation on real tensors: on the first back end that supports it and that the probe trusts."""

from typing import Any

import torch
from torch import Tensor

from qgrad.kernels import backends
from qgrad.kernels.interface import KernelFailure
from qgrad.kernels.steps import Batch


def execute(operation: str, in_float64: bool, *arguments: Any) -> Any:
    """`operation` of `interface.Backend`. Its first argument decides the device."""
    device = arguments[0].device
    for backend, probe in backends.selection.route(operation, device, in_float64):
        if probe is None:
            return getattr(backend, operation)(*arguments)
        if probe.trusts(backend, operation, arguments):
            try:
                return getattr(backend, operation)(*arguments)
            except KernelFailure as failure:
                probe.turn_down(backend, operation, device, str(failure))
    return _on_the_cpu(operation, in_float64, arguments)


def _on_the_cpu(operation: str, in_float64: bool, arguments: tuple[Any, ...]) -> Any:
    first = arguments[0]
    if isinstance(first, Batch):
        execute(operation, in_float64, here := first.to(backends.CPU))
        for x, result in zip(first.written(), here.written(), strict=True):
            x.detach().copy_(result)
        return None
    moved = [each.detach().cpu() if isinstance(each, Tensor) else each for each in arguments]
    result = execute(operation, in_float64, *moved)
    if operation == "overwrite":
        first.detach().copy_(moved[0])
        return None
    if operation == "tally":  # it is bound for the host anyway, and the device may have no float64
        return result
    if isinstance(result, tuple):
        return tuple(torch.as_tensor(each, device=first.device) for each in result)
    return result.to(first.device)
