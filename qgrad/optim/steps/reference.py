"""The reference step: code the gradients, unpack the state, take the stock step, and code it all again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.codecs import Codec
from qgrad.codecs.coding import Coding
from qgrad.kernels import dispatch
from qgrad.metrics import meter
from qgrad.optim.master_weights import cast_buffers, standing_in
from qgrad.optim.packed_state import Arena, in_batches, showing_only, updates_independently
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.state.buffers import float_tensors
from qgrad.optim.state.inventory import is_known
from qgrad.optim.stepper import Stepper
from qgrad.optim.steps.pieces import PIECE, goes_in_pieces, step_in_pieces
from qgrad.optim.steps.transfers import Transfers


class ReferenceStep:
    """One step of any optimizer. It defines the bits that another `Strategy` is measured against."""

    def __init__(self, stepper: Stepper, optimizer: Optimizer) -> None:
        self.stepper, self.optimizer = stepper, optimizer
        is_unwatched = stepper.packs and not meter.active and not dispatch.is_recording()
        self._transfers = Transfers(stepper.packed_state) if is_unwatched else None

    def take(
        self, members: list[ParameterSettings], stock_step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        """See `Strategy`."""
        if self.stepper.packs and len({id(member.parameter) for member in members}) < len(members):
            self._transfers = None  # the second listing of a parameter must find its buffers packed
        if self.stepper.packs and updates_independently(self.optimizer, self.stepper.stock_class):
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self._code_gradients(members, evaluation=0)
            self._update_in_turn(members, stock_step if closure is None else lambda: stock_step(None))
        elif closure is None:
            self._code_gradients(members, evaluation=0)
            loss = self._update(members, stock_step)
        else:
            loss = self._update(members, lambda: stock_step(self._coding_closure(closure, members)))
        return loss

    def _update_in_turn(self, members: list[ParameterSettings], stock_step: Callable[[], Any]) -> None:
        """So that little is unpacked at once."""
        large = {m.index: m for m in members if self._transfers and goes_in_pieces(self.stepper, self.optimizer, m)}
        batches = list(in_batches([member for member in members if member.index not in large]))
        arena = Arena(batches, PIECE * bool(large))
        for batch in batches:
            arena.clear()
            with showing_only(self.optimizer, batch):
                self._update(batch, stock_step, arena)
        for member in large.values():
            with showing_only(self.optimizer, [member]), self.stepper.opened(self.optimizer, [member]):
                with self._in_step_dtype([member]):
                    step_in_pieces(self.stepper, self.optimizer, member, stock_step, arena)
                with torch.no_grad():
                    self.stepper.store(member)

    def _update(
        self, members: list[ParameterSettings], stock_step: Callable[[], Any], arena: Arena | None = None
    ) -> Any:
        with self.stepper.opened(self.optimizer, members) as stand_ins:
            watched = [m for m in members if meter.active and (m.weights or m.accumulator)]
            before = {member.index: self.stepper.stepped(member).clone() for member in watched}
            self._hand_over_gradients(members)
            was_packed = self._unpack(members, arena)
            with self._in_step_dtype(members):
                with standing_in(self.optimizer, stand_ins):
                    loss = stock_step()
                with torch.no_grad():
                    self.stepper.inventory.learn(self.optimizer, members)
                    for member, held in zip(members, was_packed, strict=True):
                        # A parameter without a gradient did not move, and coding it again could move it.
                        if member.parameter.grad is not None:
                            self.stepper.store(member, before.get(member.index))
                        self._store_buffers(member, self.optimizer.state.get(member.parameter, {}), held)
                    if self._transfers is not None:
                        self._transfers.run()
        return loss

    def _unpack(self, members: list[ParameterSettings], arena: Arena | None) -> list[dict[str, Any]]:
        """Returns what each member had packed."""
        states = [(member.parameter, self.optimizer.state.get(member.parameter, {})) for member in members]
        if self._transfers is None:
            return [self.stepper.packed_state.unpack(parameter, state) for parameter, state in states]
        was_packed = [self._transfers.unpack(parameter, state, arena) for parameter, state in states]
        self._transfers.run()
        return was_packed

    @contextmanager
    def _in_step_dtype(self, members: list[ParameterSettings]) -> Iterator[None]:
        """Between steps, buffers without a codec have the parameter's dtype, as they would in a stock optimizer."""
        widened = self.stepper.widened
        # A fused step leaves coded buffers in float32. A foreign optimizer may have dtypes of its own.
        is_stock = is_known(self.stepper.stock_class)
        narrow = [
            m
            for m in members
            if (widened and m.parameter in widened)
            or (m.parameter.element_size() == 2 and is_stock and m.accumulator is None)
        ]
        for member in narrow:
            cast_buffers(self.optimizer, member.parameter, self.stepper.stepped(member).dtype)
        yield
        for member in narrow:
            coded = self.stepper.inventory.codecs(member, self.optimizer.state.get(member.parameter, {}))
            cast_buffers(self.optimizer, member.parameter, member.parameter.dtype, but=coded)

    def _coding_closure(self, closure: Callable[[], Any], members: list[ParameterSettings]) -> Callable[[], Any]:
        evaluations = 0

        def evaluate() -> Any:
            nonlocal evaluations
            with torch.no_grad(), meter.paused():
                for member in members:
                    # A line search wants the loss where it is now.
                    if evaluations and self.stepper.has_stand_in(member):
                        self.stepper.write_weights(member)
            self.stepper.ledger.announce()
            # The closure must meet the real parameters, or its zero_grad would miss them.
            with standing_in(
                self.optimizer, {held.value: parameter for parameter, held in self.stepper.stand_ins().items()}
            ):
                loss = closure()
            self._code_gradients(members, evaluations)
            self._hand_over_gradients(members)
            evaluations += 1
            return loss

        return evaluate

    @torch.no_grad()
    def _code_gradients(self, members: list[ParameterSettings], evaluation: int) -> None:
        for member in members:
            gradient, factor = member.parameter.grad, member.grad_scale / self.stepper.loss_scale
            if gradient is not None and factor != 1:
                gradient.mul_(factor)
            if gradient is not None and member.grads is not None:
                coder = self.stepper.coder(
                    member, Coding(member.grads), "weight_grad", f"/{evaluation}", parameter=member.parameter
                )
                coder.overwrite(gradient)

    def _hand_over_gradients(self, members: list[ParameterSettings]) -> None:
        for member in members:
            if self.stepper.has_stand_in(member):
                gradient, value = member.parameter.grad, self.stepper.stepped(member)
                value.grad = None if gradient is None else gradient.to(value.dtype)

    def _store_buffers(self, member: ParameterSettings, state: dict[str, Any], was_packed: dict[str, Any]) -> None:
        # LBFGS keeps all its state with the first parameter.
        if member.parameter.grad is None and self.stepper.stock_class is not torch.optim.LBFGS:
            for name, entry in was_packed.items():
                self.stepper.packed_state.put(member.parameter, state, name, entry)
            return
        stepper, parameter = self.stepper, member.parameter
        codecs = stepper.inventory.codecs(member, state)
        spares = was_packed if was_packed and stepper.packed_state.claim(parameter) else {}
        for name, codec in codecs.items():
            if self._transfers is not None:
                key = stepper.buffer_key(member, name) if codec.may_draw_random_bits else 0
                if self._transfers.pack(parameter, state, name, codec, key, spares.get(name)):
                    continue
            self._code_buffer(member, state, name, codec)
        for name in was_packed.keys() - codecs.keys():
            if isinstance(state.get(name), Tensor) and state[name].is_floating_point():
                state[name] = state[name].clone()  # it has lost its codec, and must leave the arena

    def _code_buffer(self, member: ParameterSettings, state: dict[str, Any], name: str, codec: Codec) -> None:
        entry, tensors = state[name], float_tensors(state[name])
        coders = [self.stepper.buffer_coder(member, name, codec, at) for at in range(len(tensors))]
        is_whole = isinstance(entry, Tensor) or len(entry) == len(tensors)  # a list may have gaps
        if self.stepper.packs and is_whole and not any(tensor.is_sparse for tensor in tensors):
            held = [coder.pack(tensor) for coder, tensor in zip(coders, tensors, strict=True)]
            self.stepper.packed_state.put(member.parameter, state, name, held[0] if isinstance(entry, Tensor) else held)
        else:
            for coder, tensor in zip(coders, tensors, strict=True):
                coder.overwrite(tensor)
