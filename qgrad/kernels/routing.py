"""Runs one operation on real tensors: on the first back end that supports it and that the probe trusts."""

from typing import Any

import torch
from torch import Tensor

from qgrad.kernels import backends
from qgrad.kernels.formats import Format
from qgrad.kernels.interface import KEY_PLACES, OF_PRODUCTS, KernelFailure
from qgrad.kernels.products.miniatures import ProductMiniature, moved, tensors_in
from qgrad.kernels.steps import Batch


def execute(operation: str, in_float64: bool, *arguments: Any) -> Any:
    """`operation` of `interface.Backend`. Its first argument decides the device."""
    selection, device = backends.selection, arguments[0].device
    route = selection.routes.get((operation, device, in_float64)) or selection.route(operation, device, in_float64)
    for backend, probe in route:
        if probe is None:
            return getattr(backend, operation)(*arguments)
        # All that the probe's verdict depends on, gathered without a call: a small kernel is quicker than a few.
        traits: list[Any] = [backend, operation, device]
        key_place = KEY_PLACES[operation]
        for at, argument in enumerate(
            [ProductMiniature.of(operation, arguments)] if operation in OF_PRODUCTS else arguments
        ):
            if isinstance(argument, Tensor):
                traits += argument.shape, argument.stride(), argument.dtype, argument.is_cpu
            elif isinstance(argument, Format):
                traits.append(argument.text)
            elif type(argument) is Batch:
                traits.append(argument.recipe)
            elif at != key_place:
                traits.append(tuple(argument) if type(argument) is list else argument)
        if (call := tuple(traits)) in probe.trusted_calls or probe.trusts(backend, operation, arguments, call):
            try:
                return getattr(backend, operation)(*arguments)
            except KernelFailure as failure:
                probe.turn_down(backend.NAME, operation, device, str(failure))
    return _on_the_cpu(operation, in_float64, arguments)


def _on_the_cpu(operation: str, in_float64: bool, arguments: tuple[Any, ...]) -> Any:
    first = arguments[0]
    if isinstance(first, Batch):
        execute(operation, in_float64, batch := first.to(backends.CPU))
        for x, result in zip(first.written(), batch.written(), strict=True):
            x.detach().copy_(result)
        return None
    here = moved(list(arguments), backends.CPU)
    result = execute(operation, in_float64, *here)
    if operation in ("overwrite", "mark_invalid"):
        first.detach().copy_(here[0])
        return None
    if operation in ("carry", "advance_histories"):  # they write to histories
        states = ([side.latest for side in each[1]] if operation == "carry" else each[2] for each in (arguments, here))
        for x, written in zip(*map(tensors_in, states), strict=True):
            x.data.copy_(written)
        return moved(result, first.device)
    if operation == "tally":  # it is bound for the host anyway, and the device may have no float64
        return result
    if isinstance(result, tuple):
        return tuple(torch.as_tensor(each, device=first.device) for each in result)
    return result.to(first.device)
