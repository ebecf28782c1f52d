"""What a quantized optimizer holds between steps, and how it stores a parameter's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.codecs import Codec
from qgrad.codecs.already_coded import Fingerprint, Ledger
from qgrad.codecs.coding import Coding
from qgrad.common import capture
from qgrad.common.sharding import whole
from qgrad.metrics import meter
from qgrad.metrics.site import Site
from qgrad.optim.coder import Coder
from qgrad.optim.master_weights import MasterWeights, StandIn, cast_buffers
from qgrad.optim.packed_state import PackedState
from qgrad.optim.settings import ParameterSettings, Planner
from qgrad.optim.state.inventory import Inventory
from qgrad.optim.stream import buffer_purpose, stream_key


class Stepper:
    """The codecs, accumulators and random stream of one optimizer."""

    last_pass: Any = None
    """The `LastPass` of a fused step, if the next may repeat it."""

    def __init__(
        self, stock_class: type[Optimizer], planner: Planner, seed: int, packed: bool, fused: bool, reads_coded: bool
    ) -> None:
        self.stock_class, self.planner, self.seed = stock_class, planner, seed
        self.inventory = Inventory(stock_class)
        self.packs, self.packed_state = packed, PackedState()
        self.fuses, self.reads_coded = fused, reads_coded
        self.told: set[str] = set()
        """The reasons that have been given for not fusing."""
        self.steps = 0
        self.loss_scale = 1.0
        self.accumulators: dict[Tensor, MasterWeights] = {}
        self.widened: dict[Tensor, StandIn] = {}
        """For parameters without an accumulator whose own dtype would round an update before their codec does."""
        self.before_first_coding: dict[Tensor, tuple[Tensor, Fingerprint]] = {}
        """Until the first step, weights that coding may have moved though they came from a checkpoint."""
        self.ledger = Ledger()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "last_pass"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "ledger" not in state:  # version 1, whose layers find their records on the parameters
            first = {
                p: (before, Fingerprint(coded, is_sum=True))
                for p, (before, coded) in state["before_first_coding"].items()
            }
            state |= {"ledger": Ledger(), "before_first_coding": first}
        vars(self).update({"widened": {}, "fuses": False, "reads_coded": False, "told": set()} | state)

    @torch.no_grad()
    def start(self, optimizer: Optimizer, first_group: int = 0) -> None:
        """Check the settings, then code the weights of the groups from `first_group` on for the first time."""
        self.last_pass = None
        self.inventory.check_ahead(optimizer, list(self.planner.settings_of(optimizer)))
        self.planner.warn_of_misspelt_keys(optimizer, first_group)
        with meter.paused():
            for member in self.planner.settings_of(optimizer, first_group):
                member.warn_of_narrow_dtypes()
                with self.remembering([member]), self.opened(optimizer, [member]):
                    self.store(member)
                if member.accumulator is not None and (dtype := self.stepped(member).dtype) != member.parameter.dtype:
                    # Adagrad has made its buffers already, and loading them would widen them.
                    cast_buffers(optimizer, member.parameter, dtype)
        self.ledger.announce()

    @contextmanager
    def remembering(self, members: list[ParameterSettings]) -> Iterator[None]:
        """Keep the weights from before a coding that is no training, in case they came from a checkpoint."""
        before = {}
        for member in members:
            if member.accumulator is not None or (member.weights and not member.weights.codec.idempotent):
                earlier = self.before_first_coding.get(parameter := member.parameter)
                is_current = earlier is not None and earlier[1].fits(parameter)
                before[parameter] = earlier[0] if earlier and is_current else whole(parameter).to("cpu", copy=True)
        yield
        self.before_first_coding |= {parameter: (x, Fingerprint.of(parameter)) for parameter, x in before.items()}

    def stand_ins(self) -> dict[Tensor, StandIn]:
        """By parameter, what the stock optimizer steps on in its place."""
        return self.widened | self.accumulators

    @contextmanager
    def opened(
        self, optimizer: Optimizer, members: list[ParameterSettings], in_float32: bool = False
    ) -> Iterator[dict[Tensor, Tensor]]:
        """Yield the stand-ins of `members`, filled for a step. With `in_float32`, every 16-bit parameter has one."""
        opened: dict[Tensor, StandIn] = {}
        for member in members:
            if (stand_in := self._stand_in_for(member, in_float32)) is not None:
                opened[member.parameter] = stand_in
        try:
            yield {parameter: stand_in.open(parameter) for parameter, stand_in in opened.items()}
        finally:
            for stand_in in opened.values():
                stand_in.close()

    def _stand_in_for(self, member: ParameterSettings, in_float32: bool) -> StandIn | None:
        parameter = member.parameter
        wide = self.widened.pop(parameter, None) if self.widened else None
        if member.accumulator is not None:
            held = self.accumulators.get(parameter)
            if held is None or held.is_kahan != member.is_kahan:
                held = self.accumulators[parameter] = MasterWeights(parameter, member.is_kahan, member.step_dtype())
            return held
        self.accumulators.pop(parameter, None)
        is_usual = wide is None and parameter.element_size() > 2 and not _is_fine(member.weights)
        if is_usual or (dtype := torch.float32 if in_float32 else member.step_dtype()) is parameter.dtype:
            return None
        self.widened[parameter] = wide if wide is not None and wide.value.dtype is dtype else StandIn(parameter, dtype)
        return self.widened[parameter]

    def has_stand_in(self, member: ParameterSettings) -> bool:
        """Whether `stepped` is another tensor than the parameter."""
        return member.accumulator is not None or (bool(self.widened) and member.parameter in self.widened)

    def coder(self, member: ParameterSettings, coding: Coding, tag: str, purpose: str = "", **options: Any) -> Coder:
        """What codes one tensor of `member` in this step, with its own key."""
        return Coder(coding, self._key(member, tag + purpose, coding.codec), member.name, tag, **options)

    def buffer_key(self, member: ParameterSettings, name: str, item: int = 0) -> int:
        """The random key of a buffer in this step."""
        return stream_key(self.seed, self.steps, member.index, buffer_purpose(name, item))

    def buffer_coder(self, member: ParameterSettings, name: str, codec: Codec, item: int = 0) -> Coder:
        """What codes a buffer in this step."""
        key = self._key(member, buffer_purpose(name, item), codec)
        return Coder(Coding(codec), key, member.name, f"optimizer_{name}", keep_sign=True)

    def _key(self, member: ParameterSettings, purpose: str, codec: Codec) -> Any:
        """A number or, while qgrad records a graph, the memory that has each replay's."""
        if capture.feed is None or not codec.may_draw_random_bits:
            return stream_key(self.seed, self.steps, member.index, purpose)
        return capture.feed.slot(lambda: stream_key(self.seed, self.steps, member.index, purpose))

    def next_gradient(self, member: ParameterSettings, loss_scale: float) -> Tensor:
        """A copy of the gradient as the next step will read it, with the same random bits. Nothing is reported."""
        assert member.parameter.grad is not None
        gradient = member.parameter.grad * (member.grad_scale / loss_scale)
        if member.grads is not None:
            key = stream_key(self.seed, self.steps + 1, member.index, "weight_grad/0")
            with meter.paused():
                Coder(Coding(member.grads), key, member.name, "weight_grad").overwrite(gradient)
        return gradient

    def stepped(self, member: ParameterSettings) -> Tensor:
        """What the stock optimizer steps on."""
        if not self.has_stand_in(member):
            return member.parameter.detach()
        return (self.widened if member.accumulator is None else self.accumulators)[member.parameter].value

    def store(self, member: ParameterSettings, before: Tensor | None = None) -> None:
        """Code the accumulator, then the weights; or the weights, then the compensation."""
        if member.weights is None and not self.has_stand_in(member):
            return
        stepped = self.stepped(member)
        if before is not None and member.weights is not None and not self.has_stand_in(member):
            self.coder(member, member.weights, "weight", parameter=member.parameter).overwrite_stepped(stepped, before)
            self.note_written(member)
            return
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
            if member.accumulator is None:
                kept = member.parameter.detach()
            else:
                kept = stepped + member.parameter if member.is_kahan else stepped
            role, coding = (
                ("weight", member.weights) if member.accumulator is None else ("accumulator", member.accumulator)
            )
            site = Site(member.name, role, coding and coding.codec)
            meter.record_updates(site, whole(before), whole(wanted), whole(kept))

    def write_weights(self, member: ParameterSettings) -> None:
        """Code `stepped` into the parameter."""
        parameter, stepped = member.parameter, self.stepped(member)
        weights = parameter.detach()
        if self.has_stand_in(member):
            # Into a narrower dtype, code first: the cast would round the value a first time.
            weights = weights.copy_(stepped) if weights.dtype == stepped.dtype else stepped.clone()
        if member.weights is not None:
            self.coder(member, member.weights, "weight", parameter=parameter).overwrite(weights)
        if weights.dtype != parameter.dtype:
            parameter.copy_(weights)
        self.note_written(member)

    def note_written(self, member: ParameterSettings) -> None:
        """Record that the weights, as they are now, are coded and go with their accumulator."""
        parameter, written = member.parameter, None
        if member.accumulator is not None:
            written = self.accumulators[parameter].written = Fingerprint.of(parameter)
        if member.weights is not None:
            self.ledger.write(parameter, member.weights, written)


def _is_fine(coding: Coding | None) -> bool:
    """A quick test, for every step, of whether float32 might be too narrow."""
    return coding is not None and (coding.codec.significant_bits or 0) > 16
