"""Collects sizes and errors per site while it is active."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from qgrad.codecs.base import Codec
from qgrad.common import capture
from qgrad.common.sharding import as_optimized
from qgrad.kernels.shortcuts import count_updates
from qgrad.metrics import backlog, occasions
from qgrad.metrics.details import DETAILS, GRADIENT, SUM_TAGS, Agreement, Details, sum_figures
from qgrad.metrics.occasions import OPTIMIZER_STEP
from qgrad.metrics.running_sums import SampledSums, Verdict
from qgrad.metrics.site import Site
from qgrad.metrics.tally import Reading, Tally, measure

# Shared by all threads, because on an accelerator the backward pass runs in another one.
active: list["Meter"] = []

_ADDRESS = ("path", "role", "parameter", "tag", "codec")

_Address = tuple[str | None, ...]


@dataclass
class _Use:
    """The latest quantization of a parameter or its gradient, held back in case the same pass quantizes it again."""

    parameter: Tensor  # keeps its id from being reused
    occasion: object
    tally: Tally
    sites: set[Site] = field(default_factory=set)


class Meter:
    """Measures every tensor that is quantized inside a `with` block. Outside one, nothing is measured.

    A meter may be entered again to add to its sums, and meters may be nested. The sums stay on the device, and are
    read together when the block ends or a figure is asked for.

    A parameter counts once per tag and pass, however many layers read it and whether or not the optimizer quantizes it
    too. If a layer and the optimizer both do, the narrower format counts. What activation checkpointing recomputes is
    not counted.

    >>> with Meter() as meter:
    ...     _ = Quantizer("q4.4")(torch.ones(10))
    >>> meter.summary()["compression/ratio"]
    4.0
    """

    def __init__(self) -> None:
        self._by_site: dict[_Address, Tally] = defaultdict(Tally)
        self._by_tag: dict[str, Tally] = defaultdict(Tally)
        self._uses: dict[tuple[str, int], _Use] = {}
        self._updates = self._lost_updates = 0
        self._details: dict[_Address, Details] = defaultdict(Details)
        self._agreements: dict[str, Agreement] = {}
        self._backlog = backlog.Backlog()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Meter()) | state)  # an older release's pickle lacks some attributes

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
            occasions.forget_forward_passes()

    def summary(self) -> dict[str, float]:
        """The `compression/` and `numerics/` figures, overall and by tag. Empty if nothing was quantized.

        Metric keys:
            compression/orig_size: The bits of all quantized tensors before quantization, at 32 a value. Tensors that
                stay in float are left out.
            compression/new_size: Their bits after quantization, with scales and headers.
            compression/ratio: The ratio of those two sums. It is never a mean of ratios.
            compression/orig_size_TAG, compression/new_size_TAG, compression/ratio_TAG: The same for one kind of tensor.
                TAG is `weight`, `activation`, `activation_grad`, `weight_grad`, `accumulator`, `optimizer_` with a
                buffer's name, `saved`, `loss`, or a quantizer's own `tag`, with `_grad` for its gradients.
            numerics/clipped_TAG: The share of values outside the format's range.
            numerics/underflow_TAG: The share of non-zero values that became zero.
            numerics/sqnr_db_TAG: Signal to quantization noise in decibels, over the finite inputs. It is infinite if
                there is no noise.
            numerics/lost_updates: The share of non-zero weight updates that rounding undid. With an accumulator, it
                counts the updates to that. Stochastic rounding loses many too, but makes up for them.
            numerics/sum_overflow: The share of a narrow accumulator's sums that end outside its range, or leave it on
                the way. Under `:wrap` only the end counts, since two's complement comes back. Every end is checked. The
                way is judged by the exact running values of an even sample, of about 8,192 products a matmul.
            numerics/sum_swamping: The share of non-zero products that are at most half a step of the running sum that
                they, or their chunk, are added to. Rounding to nearest drops those. It comes from the same sample.
            numerics/grad_cosine: Under `trainer.compare_every`, the cosine between the step's gradient g and the float
                one f, with all parameters as one vector. It is 1 if nothing is lost, 0 if g is zero, and null if f is.
                g is what the optimizer reads, after `exchange.codec` and `updates.grads`, with the loss scale,
                `clip_norm` and `grad_scale` divided out. f is taken at the stored weights, with all sites off. A
                summary joins the compared steps whose gradient was finite.
            numerics/grad_error: The norm of g - f over that of f. It is 0 if nothing is lost.
            numerics/grad_slope: `<g, f> / <f, f>`. Under 1, the gradient has shrunk, as by clipping or underflow.
                Unbiased noise leaves it at 1.
        """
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
        figures |= {f"numerics/sum_{name}": share for name, share in sum_figures(list(self._details.values())).items()}
        if self._agreements:
            together = Agreement.total(list(self._agreements.values()))
            figures |= {f"numerics/{name}": value for name, value in together.figures().items()}
        return figures

    def by_site(self) -> list[dict[str, Any]]:
        """A row for each site, direction and codec, in the order in which they first ran.

        All rows have the same columns, and a figure that does not apply is None. A narrow accumulator has a row for
        each of its three matmuls, which sets its sums against the float product.

        Metric keys:
            path, role, parameter: Which site it is. In an optimizer, `path` is the parameter's name. A narrow
                accumulator's role is `accumulate`, or such as `output.accumulate` where each matmul has its own. That
                of a gradient that is compared with float is `gradient`.
            tag: The kind of tensor, as in `compression/ratio_TAG`. A narrow accumulator has `sum_output`,
                `sum_input_grad` and `sum_weight_grad`, and a compared gradient has `gradient`.
            codec: The format's short name.
            orig_size, new_size, ratio: As under `compression/`. A narrow accumulator's sizes are 0, since sums are not
                stored.
            clipped, underflow, sqnr_db: As under `numerics/`.
            min, max: The finite extremes before quantization.
            int_bits: The fewest integer bits, the sign among them, that hold those extremes.
            smallest, largest: The format's smallest positive and its largest value, before any scale.
            is_scaled: Whether a scale stretches the format.
            first_exponent, exponent_counts: A histogram of the non-zero magnitudes before quantization. The first count
                is of those from 2^`first_exponent` up to twice that, and each next one is for the next power of two.
                float32's subnormals have the exponent -127. Of a tensor of over 1,024 values it takes about that many,
                evenly spread, and scales the counts up. So rare values show only in `min`, `max` and `clipped`.
            not_finite: The share of infinities and NaNs before quantization, in the histogram's sample.
            lost_updates: As under `numerics/`, in the row of a parameter's stored weights or of its accumulator.
            overflow, swamping: As `numerics/sum_overflow` and `numerics/sum_swamping`, in a narrow accumulator's rows.
            grad_cosine, grad_error, grad_slope: As under `numerics/`, in the `gradient` row of each parameter.
        """
        self._read()
        rows = [
            _row(address, tally) | (self._details[address].figures() if address in self._details else {})
            for address, tally in self._by_site.items()
        ]
        blank = dict.fromkeys(_row((None,) * len(_ADDRESS), Tally(values=1)))
        return rows + [
            blank | {"path": name, "role": GRADIENT, "tag": GRADIENT} | agreement.figures()
            for name, agreement in self._agreements.items()
        ]

    def sums(self) -> dict[str, Any]:
        """All that was measured, as plain data for a checkpoint or for another process."""
        self._read()
        return {
            "by_site": [(address, tally.plain()) for address, tally in self._by_site.items()],
            "by_tag": [(tag, tally.plain()) for tag, tally in self._tag_totals().items()],
            "updates": (self._updates, self._lost_updates),
            "details": [(address, details.plain()) for address, details in self._details.items()],
            "agreements": {name: tuple(agreement) for name, agreement in self._agreements.items()},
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
        for address, details in sums.get("details", ()):  # an older checkpoint lacks these
            self._details[address].add_plain(details)
        if agreements := sums.get("agreements"):
            self._add_agreements(agreements)

    def _add_agreements(self, agreements: Mapping[str, tuple[float, ...]]) -> None:
        """Add a step's comparison with the float gradient. One that is not finite gives way to any other."""
        if not _are_finite(self._agreements):
            self._agreements = {}
        if _are_finite(agreements) or not self._agreements:
            for name, new in agreements.items():
                self._agreements[name] = Agreement.total([self._agreements.get(name, Agreement()), Agreement(*new)])

    def _read(self) -> None:
        """Fetch all that is unread at once, and add it up in the order in which it came."""
        with backlog.lock:
            figures, updates = self._backlog.fetch()
            for record, tally, histogram, verdict in figures:
                address = _address(record.site, record.tag, record.codec)
                if verdict is not None:
                    tally = self._add_running_sums(address, tally, verdict)
                if not record.in_totals or self._add(record.site, record.tag, tally, record.parameter, record.occasion):
                    self._by_site[address] += tally
                    details = self._details[address]
                    details.format = record.format
                    details.histogram += histogram
            for site, moved, lost in updates:
                self._add_updates(site, int(moved), int(lost))

    def _add_running_sums(self, address: _Address, tally: Tally, verdict: Verdict) -> Tally:
        """Count a narrow accumulator's sums. Returns `tally`, of the final sums, with the extremes on the way there."""
        details = self._details[address]
        details.sums += tally.values
        details.overflowed += tally.clipped + verdict.strayed
        details.products += verdict.products
        details.swamped += verdict.swamped
        return replace(tally, low=min(tally.low, verdict.low), high=max(tally.high, verdict.high))

    def _add_updates(self, site: Site, moved: int, lost: int) -> None:
        details = self._details[_address(site, site.role, str(site.forward))]
        details.moved += moved
        details.lost += lost
        self._updates += moved
        self._lost_updates += lost

    def _tag_totals(self) -> dict[str, Tally]:
        totals = defaultdict(Tally, self._by_tag)
        for (tag, _), use in self._uses.items():
            totals[tag] += use.tally
        return totals

    def _add(self, site: Site, tag: str, tally: Tally, parameter: Tensor | None, occasion: object) -> bool:
        """Add to the totals, and say whether the tensor counts for its site."""
        if parameter is None:
            self._by_tag[tag] += tally
        else:
            use = self._note_use(tag, _Use(parameter, occasion, tally))
            if site in use.sites and occasion != OPTIMIZER_STEP:
                return False
            use.sites.add(site)
        return True

    def _note_use(self, tag: str, new: _Use) -> _Use:
        """Count a parameter once per tag and pass, however many layers and optimizers quantize it."""
        key = tag, id(new.parameter)
        old = self._uses.get(key)
        if old is not None and old.occasion != OPTIMIZER_STEP:
            if new.occasion == OPTIMIZER_STEP:
                old.occasion = OPTIMIZER_STEP
                # The narrower format speaks for both. Of two alike, one met values that were on the grid already.
                old.tally = min(old.tally, new.tally, key=lambda tally: (tally.bits, -tally.noise))
                return old
            if new.occasion is not None and new.occasion == old.occasion:
                return old
        if old is not None:
            self._by_tag[tag] += old.tally
        self._uses[key] = new
        return new


class ActivationMeter(Meter):
    """A meter for a replica of a model. It leaves out parameters, their gradients and the optimizer's state."""

    def _add(self, site: Site, tag: str, tally: Tally, parameter: Tensor | None, occasion: object) -> bool:
        return parameter is None and occasion != OPTIMIZER_STEP and super()._add(site, tag, tally, parameter, occasion)

    def _add_updates(self, site: Site, moved: int, lost: int) -> None:
        pass


def _address(site: Site, tag: str, codec: str) -> _Address:
    return site.path, site.role, site.parameter, tag, codec


def _row(address: _Address, tally: Tally) -> dict[str, Any]:
    figures = tally.compression() | tally.numerics() | tally.extremes()
    row = dict(zip(_ADDRESS, address, strict=True)) | figures | dict.fromkeys(DETAILS)
    if row["tag"] in SUM_TAGS.values():  # sums are not stored, and must not count for whoever adds up the rows
        row |= {"orig_size": 0, "new_size": 0, "ratio": None}
    return row


def _are_finite(agreements: Mapping[str, tuple[float, ...]]) -> bool:
    return math.isfinite(sum(map(sum, agreements.values())))


def record(
    site: Site,
    tag: str,
    codec: Codec,
    x: Tensor,
    quantized: Tensor,
    axis: int | None,
    parameter: Tensor | None = None,
    occasion: object = None,
    in_totals: bool = True,
) -> None:
    """Tell the active meters that `x` became `quantized`.

    `parameter` is the one that `x` is, or is the gradient of. It counts once per `occasion`.
    """
    if x.numel():
        record_reading(site, tag, codec, measure(codec, x, quantized, axis), parameter, occasion, in_totals)


def record_reading(
    site: Site,
    tag: str,
    codec: Codec,
    reading: Reading,
    parameter: Tensor | None,
    occasion: object,
    in_totals: bool = True,
    sampled_sums: SampledSums | None = None,
) -> None:
    """`record`, of a tensor that has been measured already. A narrow accumulator adds some of its sums."""
    if capture.is_capturing(reading.sums.device):
        capture.refuse("A Meter keeps its figures on the host", "Measure steps that run eagerly")
    parameter = None if parameter is None else as_optimized(parameter)
    limits = codec.facts.value_range
    ends = None if limits is None else (*limits, not codec.facts.has_fixed_range)
    told = backlog.Record(site, tag, str(codec), reading, parameter, occasion, in_totals, ends, sampled_sums)
    for meter in active:
        if meter._backlog.add(told):
            meter._read()


def record_updates(site: Site, before: Tensor, wanted: Tensor, kept: Tensor) -> None:
    """Tell the active meters that a step moved weights from `before` to `wanted`, which `site` stored as `kept`."""
    record_counted_updates(site, count_updates(before, wanted, kept))


def record_counted_updates(site: Site, counts: Tensor) -> None:
    """`record_updates`, of a step whose moved and lost values have been counted already."""
    for meter in active:
        meter._backlog.add_updates(site, counts)


@contextmanager
def paused() -> Iterator[None]:
    """Measure nothing inside, for quantization that is no part of a training step."""
    meters = active[:]
    active.clear()
    try:
        yield
    finally:
        active.extend(meters)


def begin_pass(*_: object) -> None:
    """A forward pre-hook for a whole model. Passes are numbered only while a meter is active."""
    if active:
        occasions.open_forward_pass()


def end_pass(*_: object) -> None:
    """The forward hook that goes with `begin_pass`."""
    if active:
        occasions.close_forward_pass()
