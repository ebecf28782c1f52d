"""Keeps a meter's readings on their device, so that one transfer fetches them all."""

import itertools
import threading
from typing import NamedTuple

import numpy as np
from torch import Tensor

from qgrad.common.readback import copied_at_once
from qgrad.metrics.exponents import histograms
from qgrad.metrics.running_sums import SampledSums, Verdict
from qgrad.metrics.site import Site
from qgrad.metrics.tally import Reading, Tally

lock = threading.Lock()
_MOST_UNREAD = 1 << 14  # more than a step makes, and a bound for a meter that stays active over many
_MOST_HELD = 1 << 25  # the same for the factors of sampled sums, which may be long


class Record(NamedTuple):
    """One quantized tensor, as a site has reported it."""

    site: Site
    tag: str
    codec: str
    reading: Reading
    parameter: Tensor | None
    occasion: object
    in_totals: bool
    format: tuple[float, float, bool] | None
    sampled_sums: SampledSums | None


class Backlog:
    """What a meter has been told of and has not fetched from the device yet. Any thread may add to it."""

    def __init__(self) -> None:
        self._records: list[Record] = []
        self._updates: list[tuple[Site, Tensor]] = []
        self._held = 0

    def add(self, record: Record) -> bool:
        """Keep a record, and return whether it is time to `fetch`."""
        with lock:
            self._records.append(record)
            self._held += 0 if record.sampled_sums is None else record.sampled_sums.factors.numel()
            return len(self._records) >= _MOST_UNREAD or self._held >= _MOST_HELD

    def add_updates(self, site: Site, counts: Tensor) -> None:
        """Keep how many of a site's values a step has moved, and how many of those rounding has put back."""
        with lock:
            self._updates.append((site, counts))

    def fetch(self) -> tuple[list[tuple[Record, Tally, np.ndarray, Verdict | None]], list[tuple[Site, int, int]]]:
        """Hand over the records with their figures, and the updates, by one transfer. The caller holds `lock`."""
        records, updates = self._records, self._updates
        self._records, self._updates, self._held = [], [], 0
        samples = [record.reading.sample for record in records]
        factors = [record.sampled_sums.factors for record in records if record.sampled_sums is not None]
        numbers = [*(x for record in records for x in record.reading.tensors()), *(x for _, x in updates)]
        copies = iter(copied_at_once([*(sample.values for sample in samples), *factors, *numbers]))
        counts = histograms(list(itertools.islice(copies, len(samples))), [sample.stride for sample in samples])
        copied_factors = iter(list(itertools.islice(copies, len(factors))))
        fetched, figures = (tensor.flatten().tolist() for tensor in copies), []
        for record, histogram in zip(records, counts, strict=True):
            verdict = None if record.sampled_sums is None else record.sampled_sums.judge(next(copied_factors))
            figures.append((record, record.reading.tally(fetched), histogram, verdict))
        return figures, [(site, moved, lost) for (site, _), (moved, lost) in zip(updates, fetched, strict=True)]
