"""Master weights: the values that the stock optimizer steps on in place of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.codecs.already_coded import Fingerprint
from qgrad.common.sharding import is_sharded, local
from qgrad.optim.state.packed_tensor import PackedTensor


class MasterWeights:
    """The accumulator or the Kahan compensation of one parameter, in at least float32."""

    def __init__(self, parameter: Tensor, is_kahan: bool) -> None:
        self.is_kahan = is_kahan
        self.value = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
        """The stand-in. It has contents only from `open` to `close`, but stays the same object for good."""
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
        self._fill(value)
        return self.value

    def close(self) -> None:
        """Empty `value`."""
        self.value.grad = None
        self._fill(local(self.value).new_empty(0))

    def _fill(self, contents: Tensor) -> None:
        setattr(self.value, "_local_tensor" if is_sharded(self.value) else "data", local(contents))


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
