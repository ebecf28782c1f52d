"""What a quantized optimizer holds between steps, and how it stores a parameter's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.codecs.already_coded import Fingerprint, Ledger
from qgrad.codecs.coding import Coding
from qgrad.common.sharding import whole
from qgrad.metrics import meter
from qgrad.optim.coder import Coder
from qgrad.optim.master_weights import MasterWeights
from qgrad.optim.packed_state import PackedState
from qgrad.optim.settings import ParameterSettings, Planner
from qgrad.optim.state.inventory import Inventory
from qgrad.optim.stream import stream_key


class Stepper:
    """The codecs, accumulators and random stream of one optimizer."""

    def __init__(self, stock_class: type[Optimizer], planner: Planner, seed: int, packed: bool) -> None:
        self.stock_class, self.planner, self.seed = stock_class, planner, seed
        self.inventory = Inventory(stock_class)
        self.packs, self.packed_state = packed, PackedState()
        self.steps = 0
        self.loss_scale = 1.0
        self.accumulators: dict[Tensor, MasterWeights] = {}
        self.before_first_coding: dict[Tensor, tuple[Tensor, Fingerprint]] = {}
        """Until the first step, weights that coding may have moved though they came from a checkpoint."""
        self.ledger = Ledger()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "ledger" not in state:  # version 1, whose layers find their records on the parameters
            first = {
                p: (before, Fingerprint(coded, is_sum=True))
                for p, (before, coded) in state["before_first_coding"].items()
            }
            state |= {"ledger": Ledger(), "before_first_coding": first}
        vars(self).update(state)

    @torch.no_grad()
    def start(self, optimizer: Optimizer, first_group: int = 0) -> None:
        """Check the settings, then code the weights of the groups from `first_group` on for the first time."""
        self.inventory.check_ahead(optimizer, list(self.planner.settings_of(optimizer)))
        with meter.paused():
            for member in self.planner.settings_of(optimizer, first_group):
                parameter = member.parameter
                may_move = member.accumulator is not None or (member.weights and not member.weights.codec.idempotent)
                before = whole(parameter).to("cpu", copy=True) if may_move else None
                with self.opened(optimizer, [member]):
                    self.store(member)
                if before is not None:
                    self.before_first_coding[parameter] = before, Fingerprint.of(parameter)
        self.ledger.announce()

    @contextmanager
    def opened(self, optimizer: Optimizer, members: list[ParameterSettings]) -> Iterator[dict[Tensor, Tensor]]:
        """Yield the accumulators of `members`, filled for a step."""
        for member in members:
            held = self.accumulators.get(member.parameter)
            if member.accumulator is None:
                self.accumulators.pop(member.parameter, None)
            elif held is None or held.is_kahan != member.is_kahan:
                self.accumulators[member.parameter] = MasterWeights(member.parameter, member.is_kahan)
        opened = [member.parameter for member in members if member.accumulator is not None]
        try:
            yield {parameter: self.accumulators[parameter].open(parameter) for parameter in opened}
        finally:
            for parameter in opened:
                self.accumulators[parameter].close()

    def coder(self, member: ParameterSettings, coding: Coding, tag: str, purpose: str = "", **options: Any) -> Coder:
        """What codes one tensor of `member` in this step, with its own key."""
        return Coder(
            coding, stream_key(self.seed, self.steps, member.index, tag + purpose), member.name, tag, **options
        )

    def stepped(self, member: ParameterSettings) -> Tensor:
        """What the stock optimizer steps on."""
        return member.parameter.detach() if member.accumulator is None else self.accumulators[member.parameter].value

    def store(self, member: ParameterSettings, before: Tensor | None = None) -> None:
        """Code the accumulator, then the weights; or the weights, then the compensation."""
        stepped = self.stepped(member)
        wanted = None if before is None else stepped.clone()
        if member.accumulator is None:
            self.write_weights(member)
        else:
            accumulator, coder = (
                self.accumulators[member.parameter],
                self.coder(member, member.accumulator, "accumulator"),
            )
            if member.is_kahan:
                self.write_weights(member)
                stepped.sub_(member.parameter)
            if self.packs:
                accumulator.kept = coder.pack(stepped)
                if not member.is_kahan or before is not None:  # the coded values are needed now
                    stepped.copy_(accumulator.kept.decode(member.parameter))
            else:
                coder.overwrite(stepped)
                accumulator.kept = stepped.detach()
            if not member.is_kahan:
                self.write_weights(member)
        if before is not None and wanted is not None:
            kept = stepped + member.parameter if member.is_kahan else stepped
            meter.record_updates(whole(before), whole(wanted), whole(kept))

    def write_weights(self, member: ParameterSettings) -> None:
        """Code `stepped` into the parameter."""
        parameter, stepped = member.parameter, self.stepped(member)
        weights = parameter.detach()
        if member.accumulator is not None:
            # Into a narrower dtype, code first: the cast would round the value a first time.
            weights = weights.copy_(stepped) if weights.dtype == stepped.dtype else stepped.clone()
        if member.weights is not None:
            self.coder(member, member.weights, "weight", parameter=parameter).overwrite(weights)
        if weights.dtype != parameter.dtype:
            parameter.copy_(weights)
        written = None
        if member.accumulator is not None:
            written = self.accumulators[parameter].written = Fingerprint.of(parameter)
        if member.weights is not None:
            self.ledger.write(parameter, member.weights, written)
