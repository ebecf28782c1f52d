"""A run's sites, each with its figures over time, or with as much of them as an older record has."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from qgrad.analysis.findings.outcome import FEWEST_STEPS, outcome_of
from qgrad.analysis.records import Record, Rows, Unreadable
from qgrad.codecs.base import Codec
from qgrad.codecs.names.building import codec
from qgrad.errors import SettingError
from qgrad.metrics.details import GRADIENT, SUM_TAGS
from qgrad.optim.state.buffers import is_second_moment

Row = dict[str, Any]
_ADDRESS = ("path", "role", "parameter", "tag", "codec")
_KEPT = {"weight": "stored", "weight_grad": "gradient"}


@dataclass(eq=False)
class Trace:
    """One site in one direction and format.

    Attributes:
        fields: Those of its codec, if the record tells.
        rows: One for each measured step, or else a single one for all of them, which has no `step`.
    """

    path: str
    role: str
    parameter: str | None
    tag: str
    codec: str
    fields: dict[str, Any]
    rows: Rows = field(default_factory=list)

    @property
    def address(self) -> dict[str, Any]:
        """What picks its rows from a table of sites."""
        return {key: getattr(self, key) for key in _ADDRESS}

    @functools.cached_property
    def format(self) -> Codec | None:
        """Its codec, unless that is a user's own."""
        try:
            return codec(self.fields) if self.fields else None
        except SettingError:
            return None

    @property
    def is_in_optimizer(self) -> bool:
        """If so, its path is a parameter's name."""
        is_own_role = self.role in ("weight", "weight_grad", "accumulator") or self.role.startswith("optimizer_")
        return is_own_role and self.parameter is None

    @property
    def is_sum(self) -> bool:
        """Whether it is a narrow accumulator's."""
        return self.tag in SUM_TAGS.values()

    @property
    def is_second_moment(self) -> bool:
        """Whether the optimizer divides by it."""
        return self.role.startswith("optimizer_") and is_second_moment(self.role.removeprefix("optimizer_"))

    @property
    def is_bias(self) -> bool:
        """Whether it is a bias, or the gradient or the state of one."""
        return (self.path if self.is_in_optimizer else self.parameter or "").endswith("bias")

    @property
    def is_backward(self) -> bool:
        """Whether it is a gradient on its way through the model, which carries the loss scale."""
        return self.tag.endswith("_grad") and not self.is_in_optimizer

    @property
    def is_stochastic(self) -> bool:
        """Whether it rounds at random, which loses nothing on average."""
        return self.fields.get("rounding") == "stochastic"

    @property
    def largest(self) -> float | None:
        """Where its format ends, if no scale moves that."""
        code = self.format
        return code.value_range[1] if code is not None and code.has_fixed_range and code.value_range else None

    @property
    def peak(self) -> float:
        """The largest finite magnitude that it has met."""
        return max(map(peak_of, self.rows))

    @property
    def size(self) -> float:
        """The bits of its tensors in float, in one of its rows."""
        return max(row.get("orig_size") or 0 for row in self.rows)

    def __str__(self) -> str:
        path = self.path or "(model)"
        if self.is_in_optimizer:
            return f"{path} ({_KEPT.get(self.role, self.role.removeprefix('optimizer_'))})"
        if self.is_sum:
            return f"{path} {self.role} ({self.tag.removeprefix('sum_')})"
        return f"{path} {self.parameter or self.role}" + " gradient" * (self.is_backward and "_grad." not in self.role)


def peak_of(row: Row) -> float:
    """The largest finite magnitude in a row."""
    return max(abs(row.get("min") or 0), abs(row.get("max") or 0))


def decibels_of(row: Row) -> float:
    """Signal to noise. A record has null for either infinity."""
    if row.get("sqnr_db") is not None:
        return row["sqnr_db"]
    return -math.inf if row.get("clipped") or row.get("underflow") else math.inf


def _check_numbers(rows: Rows, is_figure: Callable[[str], bool]) -> None:
    for row in rows:
        for key, value in row.items():
            if value is not None and not isinstance(value, int | float) and is_figure(key):
                raise Unreadable(f"Its {key} is {value!r:.40}, which is no number.")


class Evidence:
    """All that is known of a run. Raises `Unreadable`.

    Attributes:
        is_suspect: Whether the run has failed so clearly that weaker signs count too.
    """

    def __init__(self, record: Record) -> None:
        self.record, self.config, self.summary, self.history = record, record.config, record.summary, record.history()
        _check_numbers([self.summary, *self.history], lambda key: "/" in key.partition(".")[0] or key == "step")
        self.outcome, self.steps = outcome_of(record, self.history), record.summary.get("step") or 0
        is_brief = 0 < self.steps < FEWEST_STEPS and self.outcome.kind == "chance"
        self.is_suspect = self.outcome.has_failed and not is_brief

    @functools.cached_property
    def traces(self) -> list[Trace]:
        """In the order in which they first ran."""
        rows = [row for row in self.record.sites_by_step() or () if row.get("role") != GRADIENT]
        rows = rows or [row for row in self.record.sites() if row.get("role") != GRADIENT]
        _check_numbers(rows, lambda key: key not in (*_ADDRESS, "exponent_counts"))
        by_site: dict[Any, Rows] = defaultdict(list)
        for row in rows:
            by_site[tuple(row.get(key) for key in _ADDRESS)].append(row)
        if not all(isinstance(row.get(key), str) for row in rows for key in ("path", "role", "tag", "codec")):
            raise Unreadable("A row of its sites lacks a path, a role, a tag or a codec.")
        traces = [
            Trace(path, role, parameter, tag, name, self._fields_of(name), own)
            for (path, role, parameter, tag, name), own in by_site.items()
        ]
        if not any("lost_updates" in row for row in rows):  # an older run has one share for all parameters
            role = "accumulator" if any(trace.role == "accumulator" for trace in traces) else "weight"
            for trace in (trace for trace in traces if trace.is_in_optimizer and trace.role == role):
                trace.rows[0]["lost_updates"] = self.summary.get("numerics/lost_updates")
        return traces

    @functools.cached_property
    def slots(self) -> dict[str, str]:
        """Each setting that holds a codec, and the short name of that."""
        return {
            key.removeprefix("codecs.").removesuffix(".name"): name
            for key, name in self.config.items()
            if key.startswith("codecs.") and key.endswith(".name") and ".fields." not in key
        }

    def _fields_of(self, name: str) -> dict[str, Any]:
        for prefix in (f"codecs.{slot}.fields." for slot, held in self.slots.items() if held == name):
            return {key.removeprefix(prefix): value for key, value in self.config.items() if key.startswith(prefix)}
        try:
            return codec(name).fields()
        except SettingError:
            return {}

    def first_step(self, key: str, least: float) -> int | None:
        """The first step at which the figure `key` of the history is `least` or more."""
        return next((row["step"] for row in self.history if (row.get(key) or 0) >= least), None)
