"""Master weights: the values that the stock optimizer steps on in place of the weights."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.codecs.already_coded import Fingerprint
from qgrad.common.sharding import is_sharded, local
from qgrad.optim.state.packed_tensor import PackedTensor


class StandIn:
    """A parameter in a wider dtype, for the length of a step."""

    def __init__(self, parameter: Tensor, dtype: torch.dtype) -> None:
        self.value = parameter.detach().to(dtype, copy=True)
        """It has contents only from `open` to `close`, but stays the same object for good."""

    def open(self, parameter: Tensor) -> Tensor:
        """Fill `value` for a step."""
        self._fill(parameter.detach().to(self.value.dtype))
        return self.value

    def close(self) -> None:
        """Empty `value`."""
        self.value.grad = None
        self._fill(local(self.value).new_empty(0))

    def _fill(self, contents: Tensor) -> None:
        setattr(self.value, "_local_tensor" if is_sharded(self.value) else "data", local(contents))


class MasterWeights(StandIn):
    """The accumulator or the Kahan compensation of one parameter, in at least float32."""

    def __init__(self, parameter: Tensor, is_kahan: bool, dtype: torch.dtype) -> None:
        super().__init__(parameter, dtype)
        self.is_kahan = is_kahan
        self.kept: Tensor | PackedTensor = torch.zeros_like(self.value) if is_kahan else self.value.detach()
        self.written = Fingerprint.of(parameter)
        """Of the weights that go with it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "weights_checksum" in state:  # version 1
            state["written"] = Fingerprint(state.pop("weights_checksum"), is_sum=True)
        vars(self).update(state)

    def open(self, parameter: Tensor) -> Tensor:
        """Fill `value` for a step. Weights that something else has changed, such as a checkpoint, win over it."""
        kept = self.kept.decode(parameter) if isinstance(self.kept, PackedTensor) else self.kept
        value = kept.to(parameter.device) + parameter.detach() if self.is_kahan else kept.to(parameter.device)
        untouched = self.written.fits(parameter)
        if not (parameter.is_cpu and untouched):  # asking is free only on the CPU
            value = torch.where(untouched, value, parameter.detach())
        self._fill(value.to(self.value.dtype))
        return self.value


def cast_buffers(optimizer: Optimizer, parameter: Tensor, dtype: torch.dtype, but: Container[str] = ()) -> None:
    """Cast the buffers of `parameter`, `but` for those named. Counters and packed bytes stay."""
    state = optimizer.state.get(parameter, {})

    def cast(x: Any) -> Any:
        is_buffer = isinstance(x, Tensor) and x.is_floating_point() and (x.dim() or not parameter.dim())
        return x.to(dtype) if is_buffer else x

    for name, entry in state.items():
        if name != "step" and name not in but:
            state[name] = [cast(x) for x in entry] if type(entry) is list else cast(entry)


@contextmanager
def standing_in(optimizer: Optimizer, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    """Let the optimizer see each stand-in as its parameter, with the parameter's state.

    Swapping `.data` instead would, across dtypes, detach the parameter from DDP's gradient hooks.
    """

    def exchange(mapping: dict[Tensor, Tensor]) -> None:
        for group in optimizer.param_groups if mapping else ():
            group["params"][:] = [mapping.get(p, p) for p in group["params"]]
        for old, new in mapping.items():
            if old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)

    exchange(stand_ins)
    try:
        yield
    finally:
        exchange({new: old for old, new in stand_ins.items()})
