"""The stock step on a large parameter with packed state, a piece at a time.

What a piece unpacks, and the stock step's temporaries, stay in the cache and in memory that the allocator has at hand.
On the CPU, fresh pages for whole tensors would cost more than the arithmetic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from qgrad.codecs import Codec, Packed
from qgrad.codecs.pieces import byte_slices
from qgrad.kernels import dispatch
from qgrad.kernels.random import key_from
from qgrad.kernels.steps import Storage
from qgrad.optim.master_weights import standing_in
from qgrad.optim.muon import Muon
from qgrad.optim.packed_state import Arena
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.state.packed_tensor import PackedTensor
from qgrad.optim.stepper import Stepper
from qgrad.optim.steps.transfers import packed_storage

PIECE = 2**18
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)


def goes_in_pieces(stepper: Stepper, optimizer: Optimizer, member: ParameterSettings) -> bool:
    """Whether the pieces give the whole parameter's bits, and are worth it."""
    parameter, gradient = member.parameter, member.parameter.grad
    if parameter.numel() <= PIECE or gradient is None or not _is_elementwise(stepper, optimizer, parameter):
        return False
    # In 16 bits, torch rounds the last few values of a run otherwise than the rest.
    is_plain = parameter.is_cpu and dispatch.can_address(parameter) and member.step_dtype() is torch.float32
    if not is_plain or gradient.is_sparse or not (parameter.is_contiguous() and gradient.is_contiguous()):
        return False
    master = stepper.accumulators.get(parameter)
    if master is not None and isinstance(master.kept, Tensor) and not master.kept.is_contiguous():  # as it was saved
        return False
    state, buffers = optimizer.state.get(parameter, {}), member.buffers
    held = stepper.packed_state.entries(parameter, state)
    codecs = [*buffers.named.values(), *buffers.general.values()]
    return (
        all(codec is None or packed_storage(codec) for codec in codecs)
        and not buffers.named.keys() & {"step", "mu", "eta", "mu_product"}
        and all(_is_readable(entry, buffers.codec_for(name, True), parameter) for name, entry in held.items())
        and all(x.is_contiguous() for x in state.values() if isinstance(x, Tensor))
    )


def _is_elementwise(stepper: Stepper, optimizer: Optimizer, parameter: Tensor) -> bool:
    if stepper.stock_class is Muon:  # Newton-Schulz needs the whole matrix
        return isinstance(optimizer, Muon) and parameter not in optimizer.matrices()
    return stepper.stock_class in _ELEMENTWISE


def _is_readable(entry: Any, codec: Codec | None, parameter: Tensor) -> bool:
    is_usual = isinstance(entry, PackedTensor) and entry.holds(codec, parameter.shape, parameter.device)
    return is_usual and codec is not None and not entry.packed.invalid


def step_in_pieces(
    stepper: Stepper, optimizer: Optimizer, member: ParameterSettings, stock_step: Callable[[], Any], arena: Arena
) -> None:
    """Step `member`, the only parameter that the optimizer sees now, and pack its buffers."""
    parameter, size = member.parameter, member.parameter.numel()
    values, state = stepper.stepped(member).view(-1), optimizer.state[parameter]
    assert parameter.grad is not None
    gradient, packed = parameter.grad.view(-1), stepper.packed_state.entries(parameter, state)
    buffers: dict[str, _Buffer] = {}
    spares = state if stepper.packed_state.claim(parameter) else {n: x for n, x in state.items() if n not in packed}
    try:
        for start in range(0, size, PIECE):
            piece = values[start : start + PIECE].detach()
            piece.grad = gradient[start : start + PIECE].float()
            arena.clear()
            own = optimizer.state[parameter] = {}
            for name, entry in state.items():
                if name in packed and (storage := packed_storage(member.buffers.codec_for(name, True))):
                    own[name] = _decoded(packed[name], storage, start, len(piece), arena.take(name, piece, len(piece)))
                elif isinstance(entry, Tensor):  # each piece counts the step from where the parameter stood
                    own[name] = entry.view(-1)[start : start + PIECE] if entry.dim() else entry.clone()
                else:
                    own[name] = entry
            with standing_in(optimizer, {parameter: piece}):
                stock_step()
            for name, x in own.items():
                if isinstance(x, Tensor) and x.dim():
                    if name not in buffers:
                        buffers[name] = _Buffer(stepper, member, name, spares.get(name))
                    buffers[name].write(x, start)
    finally:
        optimizer.state[parameter] = state
    state.update(own)
    for name, buffer in buffers.items():
        if buffer.codec is None:
            state[name] = buffer.whole
        else:
            held = PackedTensor.of_bytes(buffer.codec, buffer.whole, parameter.shape, buffer.is_invalid)
            stepper.packed_state.put(parameter, state, name, held)


def _decoded(held: Any, storage: Storage, start: int, count: int, out: Tensor | None) -> Tensor:
    assert storage.element is not None
    own = torch.cat([held.packed.data[part] for part in byte_slices(held.packed, start, count)])
    return dispatch.decode(own, storage.element, storage.grouping, (count,), torch.float32, out)


class _Buffer:
    """One buffer after the step, as its pieces come in: its bytes or, without a codec, its values."""

    def __init__(self, stepper: Stepper, member: ParameterSettings, name: str, old: Tensor | None) -> None:
        parameter, self.codec = member.parameter, member.buffers.codec_for(name, True)
        self.size, self.storage, self.is_invalid = parameter.numel(), packed_storage(self.codec), False
        self.key = stepper.buffer_key(member, name)
        if old is not None and (self.storage is None or old.dtype is torch.uint8):
            self.whole = old
        elif self.storage is None:
            self.whole = torch.empty_like(parameter, dtype=torch.float32)
        else:
            self.whole = parameter.new_empty(self.storage.nbytes(self.size), dtype=torch.uint8)

    def write(self, x: Tensor, start: int) -> None:
        if self.codec is None or self.storage is None or self.storage.element is None:
            self.whole.view(-1)[start : start + len(x)].copy_(x)  # at no cost if that is where `x` lies
            return
        data, invalid = dispatch.encode(x, self.storage.element, key_from(self.key, start), self.storage.grouping, None)
        parts = byte_slices(Packed(self.codec, self.whole, (self.size,), torch.float32), start, len(x))
        for part, own in zip(parts, data.split([part.stop - part.start for part in parts]), strict=True):
            self.whole[part] = own
        self.is_invalid |= bool(invalid)
