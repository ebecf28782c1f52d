"""Weighs a run's evidence, and puts its findings in order."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qgrad.analysis.findings import symptoms
from qgrad.analysis.findings.causes import CAUSES, FINE, GRADIENT_NOISE, GRAVE, SUSPECT, Cause
from qgrad.analysis.findings.evidence import Evidence, Row, Trace
from qgrad.analysis.findings.finding import Finding, numbered
from qgrad.analysis.findings.remedies import is_plain_fixed_point
from qgrad.analysis.folders import read_folder
from qgrad.analysis.records import Record, Unreadable

if TYPE_CHECKING:
    from qgrad.analysis.frames import Source

_MINOR = 0.02  # of all the values with a tag
_UNSTABLE_RANK = [cause.name for cause in CAUSES].index("clipping") - 0.5
_KINDS = {"activation": "Activations", "weight": "Weights", "accumulator": "Master weights", "saved": "Saved tensors"}


class Explanation(NamedTuple):
    """A run, how it ended in a sentence, and its findings."""

    record: Record
    outcome: str
    findings: list[Finding]

    def __str__(self) -> str:
        if self.findings:
            hint = "\n\nLater findings often follow from the first, so try its overrides alone."
            return f"{self.outcome}\n\n{numbered(self.findings)}" + hint * (len(self.findings) > 1)
        is_blind = self.record.config.get("trainer.measure_every") == 0
        return f"{self.outcome} Nothing was found." + " With trainer.measure_every=0, no site was measured." * is_blind


def explain(source: "Source", group: str | None = None) -> list[Finding]:
    """What went wrong in a run, worst first. A healthy run has no finding. Those of several runs follow each other.

    Args:
        source, group: As for `load_runs`.
    """
    return [finding for explanation in explanations(source, group) for finding in explanation.findings]


def explanations(source: "Source", group: str | None = None) -> list[Explanation]:
    """`explain`, run by run."""
    from qgrad.analysis.frames import read  # it imports pandas

    return [explain_record(record) for record in read(source, group)]


def alarm(folder: Path) -> str | None:
    """The first finding of a run that has just ended, if its scores show that it failed."""
    record = read_folder(str(folder))
    try:
        if record.summary["status"] == "unreadable" or not (run := Evidence(record)).outcome.has_failed:
            return None
        findings = _findings(run)
    except Exception as error:  # the run is over and safe, and its job must not fail for this
        warnings.warn(f"The run could not be explained: {error}", stacklevel=1)
        return None
    if not findings:
        return None
    opening = "" if run.outcome.kind == "diverged" else f"{run.outcome.sentence}\n"  # it has said that already
    others = f"\n`qgrad explain` on the run folder has {len(findings) - 1} more." * (len(findings) > 1)
    return f"{opening}{findings[0]}{others}"


def explain_record(record: Record) -> Explanation:
    """A record that cannot be read is a finding too, since silence would pass for health."""
    try:
        if record.summary["status"] == "unreadable":
            raise Unreadable(record.summary["error"])
        run = Evidence(record)
        return Explanation(record, run.outcome.sentence, _findings(run))
    except Unreadable as reason:
        sentence = "The run's record cannot be read."
        finding = Finding(finding=sentence, cause="unreadable", evidence=str(reason), location=record.location)
        return Explanation(record, "How the run ended is not known.", [finding])


def _findings(run: Evidence) -> list[Finding]:
    if run.outcome.kind == "solved":
        return []
    ranked = [found for rank, cause in enumerate(CAUSES) for found in _found(run, cause, rank)]
    if (unstable := symptoms.blow_up(run)) is not None:
        # The loss is logged more often than the sites are, and must not win for that reason alone.
        measured = [row["step"] for row in run.history if "footprint/saved_bytes" in row]
        seen = min((step for step in measured if step >= (unstable.step or 0)), default=unstable.step or 0)
        ranked.append(((-GRAVE, seen, _UNSTABLE_RANK), unstable))
    findings = [finding for _, finding in sorted(ranked, key=lambda pair: pair[0])]
    if run.is_suspect and findings and findings[0].cause == "clipping":
        # Gradients that are mostly noise make the weights wander until the outputs leave their range.
        for _, noise in _found(run, GRADIENT_NOISE, 0):
            if (noise.step or 0) < (findings[0].step or 0):
                findings = [noise, *(finding for finding in findings if finding.cause != noise.cause)]
    if run.is_suspect and not any(order[0] == -GRAVE for order, _ in ranked):
        guesses = list(symptoms.last_resorts(run))
        sure = [guess for guess in guesses if guess.cause != "unexplained"]
        findings = sure + findings or guesses
    if run.summary["status"] == "failed":
        sentence, error = "The run stopped with an error.", str(run.summary.get("error"))
        failure = Finding(
            finding=sentence, cause="error", step=run.steps or None, evidence=error, location=run.record.location
        )
        findings.insert(0, failure)
    return findings


class _Hit(NamedTuple):
    trace: Trace
    grade: int
    rows: list[Row]
    """Those that are as bad as that."""


def _hit(run: Evidence, cause: Cause, trace: Trace) -> _Hit | None:
    """A sign must last for a third of the measured steps. In a run that failed, one grave step is enough."""
    grades = [cause.grade(run, trace, row) for row in trace.rows]
    grade = sorted(grades, reverse=True)[math.ceil(len(grades) / 3) - 1]
    if GRAVE in grades and (cause.is_fatal or run.is_suspect):
        grade = GRAVE
    if grade == FINE:
        return None
    return _Hit(trace, grade, [row for row, own in zip(trace.rows, grades, strict=True) if own >= grade])


def _found(run: Evidence, cause: Cause, rank: int) -> Iterator[tuple[tuple[float, ...], Finding]]:
    """The finding of `cause`, if any, with its place: grave before suspect, and then the earlier before the later."""
    hits = [hit for trace in run.traces if (hit := _hit(run, cause, trace)) is not None]
    totals: Counter[tuple[str, bool]] = Counter()
    for trace in run.traces:
        totals[trace.tag, trace.is_in_optimizer] += int(trace.size)

    def is_minor(trace: Trace) -> bool:
        """Biases and a norm's gains round to zero or stand still in many a healthy run."""
        can_be = cause.figure in ("underflow", "lost_updates") and not trace.is_second_moment
        is_parameter = trace.is_in_optimizer or trace.parameter is not None
        is_small = trace.size < _MINOR * totals[trace.tag, trace.is_in_optimizer]
        return can_be and is_parameter and (trace.is_bias or (is_small and not are_many))

    hit_size = sum(hit.trace.size for hit in hits)
    are_many = any(hit_size >= 10 * _MINOR * totals[hit.trace.tag, hit.trace.is_in_optimizer] for hit in hits)
    major = [hit for hit in hits if not is_minor(hit.trace)]
    if max((hit.grade for hit in major), default=FINE) < (SUSPECT if run.is_suspect else GRAVE):
        return
    leaders = {hit.trace for hit in major}

    def order(hit: _Hit) -> tuple[float, ...]:
        return hit.trace not in leaders, -hit.grade, hit.rows[0].get("step", 0), -hit.rows[0][cause.figure]

    hits.sort(key=order)
    (worst, grade, (row, *_)), traces = hits[0], [hit.trace for hit in hits]
    step = row.get("step") or _first_step_of_tag(run, cause, worst)
    if cause.name == "overflow":  # what overflows later does so because of this
        traces = [hit.trace for hit in hits if hit.rows[0].get("step") == row.get("step")]
    overrides, advice = cause.remedy(run, traces)
    if not overrides:
        advice = "No one setting holds their codec, as in a recipe. Choose a wider one, or leave them out with a rule."
    if cause.name in ("clipping", "underflow", "gradient_underflow") and is_plain_fixed_point(worst.fields):
        bits = worst.fields["int_bits"] + worst.fields["frac_bits"]
        advice += f" To stay at {bits} bits, `qgrad plan` with the task's overrides and --bits {bits} gives each site"
        advice += " its own binary point."
    is_buffer = worst.role.startswith("optimizer_")
    what = "Gradients" if worst.tag.endswith("_grad") else "Buffers" if is_buffer else _KINDS.get(worst.tag, "Values")
    wraps = "wrap around" if worst.fields.get("overflow") == "wrap" else "leave its range"
    when = f"At step {row['step']}" if "step" in row else "Over all measured steps"
    finding = Finding(
        finding=cause.sentence.format(what=what, wraps=wraps),
        cause=cause.name,
        sites=list(dict.fromkeys(map(str, traces))),
        step=step,
        evidence=f"{when}, at {worst}, {cause.evidence(worst, row)}",
        overrides=overrides,
        advice=advice,
        location=run.record.location,
        addresses=[trace.address for trace in traces],
    )
    yield (-grade, step or 0, rank), finding


def _first_step_of_tag(run: Evidence, cause: Cause, trace: Trace) -> int | None:
    """An older run has figures over time only for whole tags."""
    key = "numerics/lost_updates" if cause.figure == "lost_updates" else f"numerics/{cause.figure}_{trace.tag}"
    overall = run.summary.get(key)
    return run.first_step(key, overall / 2) if overall else None
