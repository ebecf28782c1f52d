"""The ways in which a format ruins a run: how each shows in a site's figures, and what cures it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from qgrad.analysis.findings import remedies
from qgrad.analysis.findings.evidence import Evidence, Row, Trace, decibels_of, peak_of
from qgrad.analysis.findings.finding import percent
from qgrad.analysis.findings.remedies import overrides_for, setting

FINE, SUSPECT, GRAVE = range(3)
"""A grave sign is a finding by itself. A suspect one is only in a run that has failed."""


@dataclass(frozen=True)
class Cause:
    """One way to fail.

    Attributes:
        sentence: What happens. {what} stands for the kind of tensor.
        figure: The share in a site's row that shows it.
        grade: How bad one row of a site is.
        evidence: That row in words.
        remedy: The overrides for these sites, and what they do.
        is_fatal: Whether a single step of it is enough.
    """

    name: str
    sentence: str
    figure: str
    grade: Callable[[Evidence, Trace, Row], int]
    evidence: Callable[[Trace, Row], str]
    remedy: Callable[[Evidence, list[Trace]], tuple[list[str], str]]
    is_fatal: bool = False


def _graded(is_grave: bool, is_suspect: bool) -> int:
    return GRAVE if is_grave else SUSPECT if is_suspect else FINE


def is_guarded(run: Evidence, trace: Trace) -> bool:
    """A dynamic loss scale seeks the end of the gradients' range, and skips the steps that go past it."""
    return trace.is_backward and not trace.is_sum and run.config.get("trainer.loss_scale") == "dynamic"


def overflows_to_infinity(trace: Trace) -> bool:
    """Whether a value beyond its format ends the run."""
    return trace.format is not None and trace.format.overflows_to_infinity and trace.largest is not None


def _grade_overflow(run: Evidence, trace: Trace, row: Row) -> int:
    # Later sites count the infinities that they are handed as clipped too. Only the first has finite values too large.
    is_source = overflows_to_infinity(trace) and bool(row.get("clipped")) and peak_of(row) > (trace.largest or 0)
    is_narrow = (trace.largest or 0) < 1e30  # what overflows bf16 has blown up for another reason
    return _graded(is_source and is_narrow and run.outcome.has_failed and not is_guarded(run, trace), False)


def _range_evidence(trace: Trace, row: Row) -> str:
    end = "" if trace.largest is None else f", which ends at {trace.largest:.5g}"
    return f"{percent(row['clipped'])} of the values lie outside {trace.codec}{end}. They reach {peak_of(row):.5g}."


def widen(run: Evidence, traces: list[Trace]) -> tuple[list[str], str]:
    """The remedy for values beyond a range."""
    scale = run.config.get("trainer.loss_scale")
    is_scaled_up = isinstance(scale, int | float) and scale > 1 and not run.config.get("trainer.compile")
    if all(trace.is_backward for trace in traces) and (is_scaled_up or all(map(overflows_to_infinity, traces))):
        advice = f"A dynamic scale, in place of {scale}, skips a step that overflows and then comes down."
        return [setting(run, "trainer.loss_scale", "dynamic")], advice
    if traces[0].largest is None and run.config.get("method.observer") not in (None, "minmax"):
        return [setting(run, "method.observer", "minmax")], "This calibrates each range to the largest value."
    advice = "This widens the range." if traces[0].largest else "This leaves them in float. Look at their observer."
    return overrides_for(run, traces, remedies.wider), advice


def _grade_sum_overflow(run: Evidence, trace: Trace, row: Row) -> int:
    # A sum that wraps has the wrong sign, where one that saturates is only too small.
    share, least = row.get("overflow") or 0, 0.005 if trace.fields.get("overflow") == "wrap" else 0.05
    return _graded(share >= least and decibels_of(row) <= 15, share >= least / 10)


def _sum_evidence(trace: Trace, row: Row) -> str:
    verb = "wrap around in" if trace.fields.get("overflow") == "wrap" else "overflow"
    end = "" if trace.largest is None else f", which ends at {trace.largest:.5g}"
    return f"{percent(row['overflow'])} of the sums {verb} {trace.codec}{end}. They reach {peak_of(row):.5g}."


def _grade_second_moment(run: Evidence, trace: Trace, row: Row) -> int:
    share = (row.get("underflow") or 0) * trace.is_second_moment
    return _graded(share >= 0.01, share > 0)


def _grade_clipping(run: Evidence, trace: Trace, row: Row) -> int:
    share, decibels = row.get("clipped") or 0, decibels_of(row)
    if not share or trace.is_sum or overflows_to_infinity(trace) or is_guarded(run, trace) or row.get("not_finite"):
        return FINE
    if trace.largest is None:  # scaled formats clip a little by design
        return _graded(False, share >= 0.25 and decibels <= 6)
    if not trace.fields.get("signed", True) and (row.get("max") or 0) <= trace.largest:  # as a ReLU would next
        return _graded(False, share >= 0.25 and trace.tag != "activation")
    is_far = peak_of(row) >= 1.5 * trace.largest
    return _graded(
        share >= 0.25 or (is_far and share >= 0.002 and decibels <= 10), share >= 0.02 or (is_far and decibels <= 15)
    )


def _grade_underflow(trace: Trace, row: Row) -> int:
    share, decibels = row.get("underflow") or 0, decibels_of(row)
    if trace.is_stochastic:
        return _graded(share >= 0.9999, share >= 0.99)
    # Zeroing many values does no harm while the few large ones, which hold the energy, pass.
    return _graded(share >= 0.5 and decibels <= 3, share >= 0.5 and decibels <= 8)


def _is_mostly_noise(trace: Trace, row: Row) -> bool:
    """Far under one step, stochastic rounding gives zeros, and a few values that are many times too large."""
    is_finite = row.get("sqnr_db") is not None
    return trace.is_stochastic and (row.get("underflow") or 0) >= 0.9 and is_finite and row["sqnr_db"] <= -6


def _is_of_gradients(trace: Trace) -> bool:
    is_momentum = trace.role.startswith("optimizer_") and not trace.is_second_moment
    return is_momentum or (trace.tag.endswith("_grad") and not trace.is_sum)


def _grade_gradient_underflow(run: Evidence, trace: Trace, row: Row) -> int:
    return _grade_underflow(trace, row) if _is_of_gradients(trace) else FINE


def _grade_value_underflow(run: Evidence, trace: Trace, row: Row) -> int:
    is_value = not (trace.tag.endswith("_grad") or trace.is_sum or trace.is_in_optimizer)
    # A scale puts the grid where the values are, so the zeros of a ternary weight are no accident.
    return min(_grade_underflow(trace, row), SUSPECT if trace.largest is None else GRAVE) if is_value else FINE


def _underflow_evidence(trace: Trace, row: Row) -> str:
    limits = trace.format.value_range if trace.format is not None and trace.largest is not None else None
    text = f"{percent(row['underflow'])} of the non-zero values become zero in {trace.codec}"
    text += f", which begins at {limits[0]:.3g}. The largest is {peak_of(row):.3g}." if limits else "."
    if _is_mostly_noise(trace, row):
        text += f" The rest round up to a whole step, for a signal to noise of {decibels_of(row):.0f} dB."
    return text


def _refine(run: Evidence, traces: list[Trace]) -> tuple[list[str], str]:
    return overrides_for(run, traces, remedies.finer), "This reaches down to those values."


def _grade_lost_updates(run: Evidence, trace: Trace, row: Row) -> int:
    share = row.get("lost_updates") or 0
    return FINE if trace.is_stochastic else _graded(share >= 0.95, share >= 0.7)


def _keep_updates(run: Evidence, traces: list[Trace]) -> tuple[list[str], str]:
    if not (overrides := overrides_for(run, traces, remedies.keeping_updates)):
        return [setting(run, "updates.accumulator", "fp32")], "This collects the updates in a float copy."
    advice = "Stochastic rounding keeps small updates on average."
    return overrides, advice + " So does updates.accumulator=kahan, in twice the memory." * (traces[0].role == "weight")


def _grade_swamping(run: Evidence, trace: Trace, row: Row) -> int:
    share, decibels = row.get("swamping") or 0, decibels_of(row)
    if (row.get("overflow") or 0) >= 0.005:  # the noise may be that of the overflow
        return FINE
    return _graded(share >= 0.25 and decibels <= 8 and not trace.is_stochastic, share >= 0.1 and decibels <= 15)


# Of two that show at the same step, the earlier one here is the likelier cause of the other.
CAUSES = (
    Cause("overflow", "{what} overflow to infinity.", "clipped", _grade_overflow, _range_evidence, widen, True),
    Cause(
        "accumulator_overflow",
        "The narrow accumulator overflows: its sums {wraps}.",
        "overflow",
        _grade_sum_overflow,
        _sum_evidence,
        lambda run, traces: (overrides_for(run, traces, remedies.wider), "This widens the accumulator."),
    ),
    Cause(
        "second_moment_zero",
        "A second moment reaches zero, and the optimizer divides by its root.",
        "underflow",
        _grade_second_moment,
        _underflow_evidence,
        lambda run, traces: (
            overrides_for(run, traces, remedies.for_second_moments),
            "This format keeps small squares positive. So does :pos on any other, at its smallest value.",
        ),
    ),
    Cause("clipping", "{what} clip: they do not fit their format.", "clipped", _grade_clipping, _range_evidence, widen),
    Cause(
        "underflow",
        "{what} underflow: most are rounded to zero.",
        "underflow",
        _grade_value_underflow,
        _underflow_evidence,
        _refine,
    ),
    Cause(
        "gradient_underflow",
        "Gradients underflow: most are rounded to zero, and teach nothing.",
        "underflow",
        _grade_gradient_underflow,
        _underflow_evidence,
        _refine,
    ),
    Cause(
        "lost_updates",
        "Updates are lost: they are under half a step of the stored weights, so rounding undoes them.",
        "lost_updates",
        _grade_lost_updates,
        lambda trace, row: (
            f"{percent(row['lost_updates'])} of the updates leave the weight as it was in {trace.codec}."
        ),
        _keep_updates,
    ),
    Cause(
        "swamping",
        "The narrow accumulator swamps its products: they are too small to change the running sum.",
        "swamping",
        _grade_swamping,
        lambda trace, row: (
            f"{percent(row['swamping'])} of the products are at most half a step of their sum in {trace.codec}. "
            f"The results have a signal to noise of {decibels_of(row):.0f} dB."
        ),
        lambda run, traces: (
            overrides_for(run, traces, remedies.more_precise),
            "This adds precision. In a minifloat, `chunk` or stochastic rounding may do as well without it.",
        ),
    ),
)

# Many a run averages this away, so it is looked for only behind clipping.
GRADIENT_NOISE = replace(
    next(cause for cause in CAUSES if cause.name == "gradient_underflow"),
    grade=lambda run, trace, row: _graded(_is_of_gradients(trace) and _is_mostly_noise(trace, row), False),
)
