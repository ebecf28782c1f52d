"""The steps that a method is made of."""

import copy
import gc
import itertools
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from qgrad.codecs import Codec
from qgrad.common.files import replacing
from qgrad.common.readback import read_together
from qgrad.costs import count_costs
from qgrad.export.integers import export_integers
from qgrad.export.packed_files import save_packed
from qgrad.nn import Policy, Quantizer, coverage, finish_folding, quantize_model, set_policy
from qgrad.nn.conversion.folding import live_layers
from qgrad.nn.conversion.products import products_of
from qgrad.nn.conversion.signatures import signatures
from qgrad.nn.quantizers.calibration import calibrate_sites, find_sites, observed
from qgrad.nn.quantizers.families import families_of
from qgrad.tasks.batches import Inputs, call, first_batch
from qgrad.training.averaging import WeightAverage
from qgrad.training.learner import Exchange, Phase
from qgrad.training.machine import ranks
from qgrad.training.machine.autocast import DTYPES, autocasting, warn_of_narrowing
from qgrad.training.machine.memory import memory_figures
from qgrad.training.machine.randomness import aside
from qgrad.training.records.base_weights import Base
from qgrad.training.records.folder import record_products
from qgrad.training.records.model_files import AVERAGE, FINAL, PACKED, ModelNote, kept_files, save_model, save_notes
from qgrad.training.schedule import Key, Moment, Timetable, starts_of
from qgrad.training.start import Start
from qgrad.training.trainer import Trainer


@dataclass(frozen=True)
class Precision:
    """The first policy, those that follow it and when, the loss's quantizer and the codec of saved tensors."""

    policy: Policy
    schedule: Mapping[Key, Policy]
    loss: Quantizer | None
    saved: Codec | None
    moments: Mapping[Key, Moment] = field(default_factory=dict)

    def without_replacing(self) -> "Precision":
        """For a model whose modules have been replaced already."""
        schedule = {when: replace(policy, replace={}) for when, policy in self.schedule.items()}
        return replace(self, policy=replace(self.policy, replace={}), schedule=schedule)


@dataclass(frozen=True)
class Parts:
    """The float model, and what each phase of its training is made from."""

    model: nn.Module
    precision: Precision
    exchange: Exchange
    lr: float
    make_optimizer: Callable[[nn.Module, float | None, bool], Optimizer]
    """Takes the model, another learning rate if any, and whether to stay in float."""
    make_scheduler: Callable[[Optimizer, int, int], LRScheduler | None]
    """Takes the optimizer, the phase's steps, and those of one epoch."""
    start: Start | None = None
    """The file that the model's weights are from."""
    trains: bool = True
    """Whether the method may train."""
    pack_frozen: Callable[[nn.Module], None] | None = None
    """Packs the quantized model's frozen weights, if the policy asks for that."""
    base: Base | None = None
    """The weights of which the run's files need hold no copy."""
    is_pretrained: bool = False


class Session:
    """What a method works with. A resumed run calls the method again, and each `fit` goes on from its checkpoint.

    Attributes:
        model: The model, in float until `quantize` is called.
        data: The three splits.
        lr: The config's learning rate.
        folder: The run folder.
        starts_trained: Whether the model is pretrained, or has the weights of `method.checkpoint`.
    """

    def __init__(self, parts: Parts, trainer: Trainer, folder: Path) -> None:
        self.model, self.data, self.lr, self.folder = parts.model, trainer.data, parts.lr, folder
        self._parts, self._trainer = parts, trainer
        self.starts_trained = parts.is_pretrained or parts.start is not None
        self._is_quantized = self._told_unfired = self._is_packed = False
        self._optimizer: Optimizer | None = None
        self._average: WeightAverage | None = None
        self._change: Key = 0
        self._configured = signatures(self.model, with_calls=False)
        self._restored: set[str] = set()
        self._notes: dict[str, ModelNote] = {}
        # An evaluation draws the random bits that the run drew whose model it scores.
        self._steps_before = parts.start.note.step if parts.start is not None and not parts.trains else 0

    def quantize(self, keep_original: bool = False) -> None:
        """Apply the config's policy. Sites that are as they were in `method.checkpoint` get its ranges."""
        quantize_model(self.model, self._parts.precision.policy, keep_original)
        self._is_quantized, self._configured = True, signatures(self.model, with_calls=False)
        self._find_sites()
        if self._parts.start is not None and self._optimizer is None:  # training would have outdated them
            self._restored = self._parts.start.restore(self.model)

    def _record_products(self) -> None:
        products = products_of(self.model, autocast=DTYPES.get(self._trainer.settings.autocast or ""))
        ranks.on_first(lambda: record_products([product._asdict() for product in products], self.folder))

    def calibrate(self, count: int | None = None) -> None:
        """Fix the range of each observer that got none from `method.checkpoint`, on up to `count` training batches."""
        if chosen := [quantizer for name, quantizer in observed(self.model).items() if name not in self._restored]:
            ranks.say(f"Calibrating {len(chosen)} sites on the training split.")
            with self.aside():
                calibrate_sites(self.model, chosen, self.inputs(count))

    def _find_sites(self) -> None:
        """So that an optimizer, the other ranks and a compiler all meet the sites of calls from the start."""
        if families_of(self.model):
            with self.aside():
                find_sites(self.model, next(self.inputs(1)), lambda inputs: call(self.model, inputs))

    def _pack_frozen(self) -> None:
        """As late as can be, since calibration needs the floats."""
        if self._is_quantized and not self._is_packed and self._parts.pack_frozen is not None:
            self._is_packed = True
            gc.collect()  # the stand-in on which the config was tried may share the floats, and is full of cycles
            self._parts.pack_frozen(self.model)
            if self._parts.start is not None:
                self._parts.start.file.packed.clear()  # or the bytes would be in memory twice

    def fit(self, epochs: int | None = None, lr: float | None = None) -> None:
        """Train with a new optimizer; by default as the config says. Before `quantize`, all is in float."""

        def before_epoch(epoch: int) -> None:
            if epoch > 1:
                self._tell_unfired()

        parts, precision, trainer = self._parts, self._parts.precision, self._trainer
        steps, first_step = trainer.steps_for(epochs), trainer.step
        starts = starts_of(precision.moments if self._is_quantized else {}, steps, trainer.steps_per_epoch)
        for when, start in starts.items():
            if isinstance(when, str) and start < steps:
                ranks.say(f"policy.schedule.{when} holds from step {start + 1} of {steps}.")

        def change(when: Key) -> None:
            if trainer.step > first_step:
                self._tell_unfired()
            self._make_change(when)

        self._record_products()
        self._pack_frozen()
        self._optimizer = parts.make_optimizer(self.model, lr, not self._is_quantized)
        self._warn_of_narrowing()
        scheduler = parts.make_scheduler(self._optimizer, steps, trainer.steps_per_epoch)
        codecs: Any = (precision.loss, precision.saved, parts.exchange) if self._is_quantized else ()
        phase = Phase(self.model, self._optimizer, scheduler, before_epoch, *codecs)
        self._average = trainer.fit(replace(phase, timetable=Timetable(starts, change)), epochs).average
        if late := [when for when, start in starts.items() if start >= steps]:
            warnings.warn(f"Training ended before policy.schedule.{late[-1]} came.", stacklevel=1)

    def _make_change(self, when: Key) -> None:
        precision = self._parts.precision
        set_policy(self.model, precision.schedule[when] if when else precision.policy)
        self._change, self._configured = when, signatures(self.model, with_calls=False)
        self._find_sites()
        self._warn_of_narrowing()
        # torch would make the codecs' changed constants symbolic, and fail on them.
        if self._trainer.settings.compile:
            torch.compiler.reset()

    def autocast(self) -> AbstractContextManager[Any]:
        """The context of `trainer.autocast`, for forward passes that a method makes itself."""
        return autocasting(self._trainer.settings.autocast, self._trainer.device)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """`autocast`, with random bits of its own: training goes on as if these passes had not been."""
        with aside(self._trainer.device, self._trainer.seed), self.autocast():
            yield

    def inputs(self, count: int | None = None) -> Iterator[Inputs]:
        """The inputs of up to `count` training batches, as for calibration."""
        return (inputs for inputs, _ in itertools.islice(self._trainer.training_batches(), count))

    def measure(self) -> None:
        """Run the Meter on one forward pass, for a method that does not train the quantized model."""
        trainer = self._trainer
        self._pack_frozen()
        if trainer.settings.measure_every:
            with trainer.meter, torch.no_grad(), self.aside():
                call(self.model.eval(), next(self.inputs(1)))

    def score(self, prefix: str = "") -> dict[str, Any]:
        """Evaluate on the validation and test splits. The summary gets the scores, their keys led by `prefix`."""
        self._warn_of_narrowing()
        scores = self._score(self.model, prefix)
        self._tell_unfired()
        return scores

    def save(self, name: str = "model.pt") -> None:
        """Write the model's state into the run folder."""
        model = finish_folding(copy.deepcopy(self.model)) if live_layers(self.model) else self.model
        ranks.on_first(lambda: save_model(model, self.folder / name, self._parts.base))
        self._note(name)

    def keeps(self, kind: str) -> bool:
        """Whether `trainer.keep` asks for this kind of file: model, float, average or checkpoint."""
        return kind in kept_files(self._trainer.settings.keep, self._parts.trains)

    def _note(self, *names: str) -> None:
        """Record how the model stands that these files hold."""
        follows_config = signatures(self.model, with_calls=False) == self._configured
        step = self._steps_before + self._trainer.step
        note = ModelNote(step, self._is_quantized, self._change, follows_config, signatures(self.model))
        self._notes |= dict.fromkeys(names, note)
        ranks.on_first(lambda: save_notes(self._notes, self.folder))

    def finish(self) -> None:
        """Take the final figures, and write the model's files."""
        settings = self._trainer.settings
        averaged = self._averaged() if live_layers(self.model) else None  # before its parameters change
        finish_folding(self.model)
        self._pack_frozen()
        self.score()
        self._record_products()  # as they have run, and under the schedule's last policy
        if (report := coverage(self.model)).inexact_sums:
            ranks.say(report.describe_inexact_sums())
        self._trainer.keep(read_together(memory_figures(self.model, self._optimizer)))
        written = [PACKED] if settings.save_packed else []
        if self.keeps("model"):
            ranks.on_first(lambda: save_model(self.model, self.folder / FINAL, self._parts.base))
            written.append(FINAL)
        if (averaged := self._averaged() if averaged is None else averaged) is not None:
            self._score(averaged, "average/")
            if self.keeps("average"):
                ranks.on_first(lambda: save_model(averaged, self.folder / AVERAGE, self._parts.base))
                written.append(AVERAGE)
        elif settings.average_from is not None:
            warnings.warn("Training ended before any weights were averaged. See trainer.average_from.", stacklevel=1)
        if settings.save_packed and not ranks.index():
            save_packed(self.model, self.folder / PACKED, self._optimizer)
        if settings.export_integers and not ranks.index():
            export_integers(self.model, self.folder / "integers.npz", self._optimizer)
        self._note(*written)
        self._count_costs()

    def _averaged(self) -> nn.Module | None:
        if self._average is None or not self._average.count:
            return None
        with self.autocast():
            return finish_folding(self._average.as_model(self.inputs()))

    def _count_costs(self) -> None:
        """Last of all, so that its pass can change nothing that the run keeps."""
        trainer = self._trainer
        try:
            with aside(trainer.device, trainer.seed):
                costs = count_costs(self.model, trainer.on_device(first_batch(self.data.val))[0], self._optimizer)
        except Exception as error:  # a model may do anything with a batch of another size
            warnings.warn(f"The run has no cost/ figures, since a pass of two examples failed: {error!r}", stacklevel=1)
            return
        trainer.keep(costs.summary())
        if not ranks.index():
            with replacing(self.folder / "costs.jsonl") as draft:
                draft.write_text("".join(json.dumps(row) + "\n" for row in costs.by_layer()), encoding="utf-8")

    def _score(self, model: nn.Module, prefix: str) -> dict[str, Any]:
        scores = {
            key: value
            for split in ("val", "test")
            for key, value in self._trainer.evaluate(model, split, self._steps_before).items()
        }
        self._trainer.keep({prefix + key: value for key, value in scores.items()})
        return scores

    def _warn_of_narrowing(self) -> None:
        warn_of_narrowing(self._trainer.settings.autocast, self.model, self._optimizer)

    def _tell_unfired(self) -> None:
        if not self._told_unfired and (report := coverage(self.model)).unfired:
            self._told_unfired = True
            ranks.say(
                f"These sites have not run, so they quantize nothing:\n{report.describe_unfired()}", file=sys.stderr
            )
