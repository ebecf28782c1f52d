"""Collects sizes and errors per site while it is active."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor

from qgrad.codecs.base import Codec
from qgrad.common.readback import copied_at_once
from qgrad.common.sharding import as_optimized
from qgrad.common.torch_private import after_backward, backward_task
from qgrad.kernels.shortcuts import count_updates
from qgrad.metrics.site import Site
from qgrad.metrics.tally import Reading, Tally, measure

# Shared by all threads, because on an accelerator the backward pass runs in another one.
active: list["Meter"] = []
_lock = threading.Lock()
_pass_numbers = itertools.count()
_enclosing_tasks: list[int] = []
_open_passes: list[int] = []

OPTIMIZER_STEP = "optimizer step"
_MOST_UNREAD = 1 << 14  # more than a step makes, and a bound for a meter that stays active over many


class _Coding(NamedTuple):
    """One coded tensor, as `record` was told of it."""

    site: Site
    tag: str
    codec: str
    reading: Reading
    parameter: Tensor | None
    occasion: object
    in_totals: bool


@dataclass
class _Use:
    """The latest coding of a parameter or its gradient, held back in case the same pass codes it again."""

    parameter: Tensor  # keeps its id from being reused
    occasion: object
    tally: Tally
    sites: set[Site] = field(default_factory=set)


class Meter:
    """Measures every tensor that is coded inside a `with` block. Outside one, nothing is measured.

    A meter may be entered again to add to its sums, and meters may be nested. The sums stay on the device, and are
    read together when the block ends or a figure is asked for.

    >>> with Meter() as meter:
    ...     _ = Quantizer("q4.4")(torch.ones(10))
    >>> meter.summary()["compression/ratio"]
    4.0
    """

    def __init__(self) -> None:
        self._by_site: dict[tuple[Any, ...], Tally] = defaultdict(Tally)
        self._by_tag: dict[str, Tally] = defaultdict(Tally)
        self._uses: dict[tuple[str, int], _Use] = {}
        self._updates = self._lost_updates = 0
        self._unread: list[_Coding] = []
        self._unread_updates: list[Tensor] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_unread": [], "_unread_updates": []} | state)

    def __enter__(self) -> Self:
        if self in active:
            raise RuntimeError("This Meter is already active.")
        active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        active.remove(self)
        self._read()
        self._by_tag, self._uses = self._tag_totals(), {}
        if not active:
            _open_passes.clear()

    def summary(self) -> dict[str, float]:
        """The `compression/` and `numerics/` figures, overall and by tag. Empty if nothing was coded."""
        self._read()
        by_tag = dict(sorted(self._tag_totals().items()))
        figures: dict[str, float] = {}
        if by_tag:
            total = sum(by_tag.values(), Tally())
            figures |= {f"compression/{name}": value for name, value in total.compression().items()}
        for tag, tally in by_tag.items():
            figures |= {f"compression/{name}_{tag}": value for name, value in tally.compression().items()}
            figures |= {f"numerics/{name}_{tag}": value for name, value in tally.numerics().items()}
        if self._updates:
            figures["numerics/lost_updates"] = self._lost_updates / self._updates
        return figures

    def by_site(self) -> list[dict[str, Any]]:
        """One row per site and direction, in the order in which they first ran."""
        self._read()
        return [
            dict(zip(("path", "role", "parameter", "tag", "codec"), address, strict=True))
            | tally.compression()
            | tally.numerics()
            | tally.extremes()
            for address, tally in self._by_site.items()
        ]

    def sums(self) -> dict[str, Any]:
        """All that was measured, as plain data for a checkpoint or for another process."""
        self._read()
        return {
            "by_site": [(address, astuple(tally)) for address, tally in self._by_site.items()],
            "by_tag": [(tag, astuple(tally)) for tag, tally in self._tag_totals().items()],
            "updates": (self._updates, self._lost_updates),
        }

    def add_sums(self, sums: dict[str, Any]) -> None:
        """Add another meter's `sums`."""
        self._read()
        for address, tally in sums["by_site"]:
            self._by_site[address] += Tally(*tally)
        for tag, tally in sums["by_tag"]:
            self._by_tag[tag] += Tally(*tally)
        self._updates += sums["updates"][0]
        self._lost_updates += sums["updates"][1]

    def _read(self) -> None:
        """Fetch all that is unread at once, and add it up in the order in which it came."""
        with _lock:
            codings, updates, self._unread, self._unread_updates = self._unread, self._unread_updates, [], []
            tensors = [*(tensor for coding in codings for tensor in coding.reading.tensors()), *updates]
            fetched = (tensor.flatten().tolist() for tensor in copied_at_once(tensors))
            for site, tag, codec, reading, parameter, occasion, in_totals in codings:
                if in_totals:
                    self._add(site, tag, codec, reading.tally(fetched), parameter, occasion)
                else:
                    self._by_site[_address(site, tag, codec)] += reading.tally(fetched)
            for moved, lost in fetched:
                self._updates += int(moved)
                self._lost_updates += int(lost)

    def _tag_totals(self) -> dict[str, Tally]:
        totals = defaultdict(Tally, self._by_tag)
        for (tag, _), use in self._uses.items():
            totals[tag] += use.tally
        return totals

    def _add(self, site: Site, tag: str, codec: str, tally: Tally, parameter: Tensor | None, occasion: object) -> None:
        if parameter is None:
            self._by_tag[tag] += tally
        else:
            use = self._note_use(tag, _Use(parameter, occasion, tally))
            if site in use.sites and occasion != OPTIMIZER_STEP:
                return
            use.sites.add(site)
        self._by_site[_address(site, tag, codec)] += tally

    def _note_use(self, tag: str, new: _Use) -> _Use:
        """Count a parameter once per tag and pass, however many layers and optimizers code it."""
        key = tag, id(new.parameter)
        old = self._uses.get(key)
        if old is not None and old.occasion != OPTIMIZER_STEP:
            if new.occasion == OPTIMIZER_STEP:
                old.occasion = OPTIMIZER_STEP
                # The narrower coding speaks for both. Of two alike, one met values that were on the grid already.
                old.tally = min(old.tally, new.tally, key=lambda tally: (tally.bits, -tally.noise))
                return old
            if new.occasion is not None and new.occasion == old.occasion:
                return old
        if old is not None:
            self._by_tag[tag] += old.tally
        self._uses[key] = new
        return new


class ActivationMeter(Meter):
    """For a replica of a model: leaves out parameters, their gradients and the optimizer's state."""

    def _add(self, site: Site, tag: str, codec: str, tally: Tally, parameter: Tensor | None, occasion: object) -> None:
        if parameter is None and occasion != OPTIMIZER_STEP:
            super()._add(site, tag, codec, tally, parameter, occasion)

    def sums(self) -> dict[str, Any]:
        return super().sums() | {"updates": (0, 0)}


def _address(site: Site, tag: str, codec: str) -> tuple[Any, ...]:
    return *site.address, tag, codec


def record(
    site: Site,
    tag: str,
    codec: Codec,
    x: Tensor,
    coded: Tensor,
    axis: int | None,
    parameter: Tensor | None = None,
    occasion: object = None,
    in_totals: bool = True,
) -> None:
    """Tell the active meters that `x` became `coded`.

    `parameter` is the one that `x` is, or is the gradient of. It counts once per `occasion`.
    """
    if x.numel():
        record_reading(site, tag, codec, measure(codec, x, coded, axis), parameter, occasion, in_totals)


def record_reading(
    site: Site,
    tag: str,
    codec: Codec,
    reading: Reading,
    parameter: Tensor | None,
    occasion: object,
    in_totals: bool = True,
) -> None:
    """`record`, of a coding that has been measured already."""
    parameter = None if parameter is None else as_optimized(parameter)
    coding = _Coding(site, tag, str(codec), reading, parameter, occasion, in_totals)
    for meter in active:
        with _lock:
            meter._unread.append(coding)
        if len(meter._unread) >= _MOST_UNREAD:
            meter._read()


def record_updates(before: Tensor, wanted: Tensor, kept: Tensor) -> None:
    """Tell the active meters that a step moved weights from `before` to `wanted`, stored as `kept`."""
    record_counted_updates(count_updates(before, wanted, kept))


def record_counted_updates(counts: Tensor) -> None:
    """`record_updates`, of a step whose moved and lost values have been counted already."""
    for meter in active:
        meter._unread_updates.append(counts)


@contextmanager
def paused() -> Iterator[None]:
    """Measure nothing inside, for coding that is no part of a training step."""
    meters = active[:]
    active.clear()
    try:
        yield
    finally:
        active.extend(meters)


def begin_pass(*_: object) -> None:
    """A forward pre-hook for a whole model."""
    if active:
        _open_passes.append(next(_pass_numbers))


def end_pass(*_: object) -> None:
    """The forward hook that goes with `begin_pass`."""
    if active and _open_passes:
        _open_passes.pop()


def forward_pass() -> object:
    """What identifies the forward pass under way, or None outside a call to a whole model."""
    return ("forward", _open_passes[0]) if _open_passes else None


def backward_pass() -> object:
    """What identifies the backward pass under way, or None outside one."""
    task = backward_task()
    return None if task is None else ("backward", _enclosing_tasks[0] if _enclosing_tasks else task)


def note_recomputation() -> None:
    """A site is running forward. Within a backward pass, any that a reentrant checkpoint starts next is part of it."""
    if (task := backward_task()) is None:
        _enclosing_tasks.clear()  # an error may have skipped the callback
    elif not _enclosing_tasks:
        _enclosing_tasks.append(task)
        after_backward(_enclosing_tasks.clear)
