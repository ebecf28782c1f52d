"""Findings that rest on the curves, where no site shows a cause or the record has too little to tell."""

import itertools
from collections.abc import Iterator
from typing import Any

from qgrad.analysis.findings.causes import is_guarded, overflows_to_infinity, widen
from qgrad.analysis.findings.evidence import Evidence, peak_of
from qgrad.analysis.findings.finding import Finding
from qgrad.analysis.findings.outcome import FEWEST_STEPS, losses_of
from qgrad.analysis.findings.remedies import setting

_LOSS_GROWTH, _WEIGHT_GROWTH, _NEAR = 4, 16, 32


def _other_rate(run: Evidence, is_higher: bool = False) -> list[str]:
    """Ten times lower or higher, and at least as far as the optimizer's usual rates."""
    if not isinstance(rate := run.config.get("optimizer.lr"), int | float):
        return []
    usual = 0.01 if run.config.get("optimizer.kind") == "sgd" else 0.001
    rate = max(rate * 10, usual) if is_higher else min(rate / 10, usual * 5)
    return [setting(run, "optimizer.lr", f"{rate:.3g}")]


def blow_up(run: Evidence) -> Finding | None:
    """A loss that has grown far past where it began or, since saturated logits hide that, weights that leap."""
    if not run.is_suspect or not (signs := list(_signs_of_blowing_up(run))):
        return None
    step, evidence = min(signs, key=lambda sign: sign[0])
    return Finding(
        finding="Training blows up, as it does when the steps are too large.",
        cause="unstable",
        step=step,
        evidence=evidence,
        overrides=_other_rate(run),
        advice="trainer.clip_norm=1 or a warm-up may do as well.",
        location=run.record.location,
    )


def _signs_of_blowing_up(run: Evidence) -> Iterator[tuple[int, str]]:
    if (losses := losses_of(run.history)) and losses[0][1] > 0:
        (first_step, first), chance = losses[0], run.summary.get("chance/loss") or 0
        for step, loss in losses:
            if loss > _LOSS_GROWTH * max(first, chance):
                yield step, f"train/loss rose from {first:.3g} at step {first_step} to {loss:.3g} at step {step}."
    for trace in (trace for trace in run.traces if trace.tag == "weight" and not trace.is_bias):
        for before, after in itertools.pairwise(trace.rows):
            if peak_of(after) > _WEIGHT_GROWTH * peak_of(before) > 0:
                growth = f"from {peak_of(before):.3g} at step {before['step']} to {peak_of(after):.3g}"
                yield after["step"], f"The largest value of {trace} rose {growth} at step {after['step']}."


def last_resorts(run: Evidence) -> Iterator[Finding]:
    """For a run that has failed with no cause in sight: the likeliest guesses."""
    if run.outcome.kind == "diverged":
        yield from _near_overflow(run)
    sums = [slot for slot in run.slots if slot.endswith(".accumulate") and slot in run.config]
    if sums and not any(trace.is_sum for trace in run.traces):
        yield Finding(
            finding="The narrow accumulator may overflow or swamp its sums.",
            cause="accumulator_unmeasured",
            evidence=f"{run.outcome.sentence} Its record has no figures of the sums in {run.slots[sums[0]]}.",
            overrides=[setting(run, slot, "fp32") for slot in sums],
            advice="If that cures it, train it again as it was, with trainer.measure_every=1, to see where and how.",
            location=run.record.location,
        )
    if run.outcome.kind != "chance" or run.steps >= 2 * FEWEST_STEPS:
        yield _unexplained(run)


def _near_overflow(run: Evidence) -> Iterator[Finding]:
    """The step that overflows is seldom a measured one, but those before it show which sites were close."""
    open_ended = [trace for trace in run.traces if overflows_to_infinity(trace) and not is_guarded(run, trace)]
    room = {trace: (trace.largest or 0) / trace.peak for trace in open_ended if trace.peak}
    if near := sorted((trace for trace in room if room[trace] <= _NEAR), key=room.__getitem__):
        near = [trace for trace in near if trace.is_backward == near[0].is_backward]
        worst, row = near[0], max(near[0].rows, key=peak_of)
        overrides, advice = widen(run, near)
        yield Finding(
            finding=f"{'Gradients' if worst.is_backward else 'Values'} probably overflow to infinity.",
            cause="overflow",
            sites=list(map(str, near)),
            step=run.steps,
            evidence=f"No measured step shows it, but {worst} had reached {worst.peak:.5g}"
            + (f" by step {row['step']}" if "step" in row else "")
            + f", and {worst.codec} ends at {worst.largest:.5g}.",
            overrides=overrides,
            advice=f"{advice} trainer.measure_every=1 would show the step itself.",
            location=run.record.location,
            addresses=[trace.address for trace in near],
        )


def _unexplained(run: Evidence) -> Finding:
    losses, evidence = losses_of(run.history), run.outcome.sentence
    if losses:
        evidence += f" train/loss was {losses[0][1]:.3g} at step {losses[0][0]}"
        evidence += f" and {losses[-1][1]:.3g} at step {losses[-1][0]}." if len(losses) > 1 else "."
    if (cosine := run.summary.get("numerics/grad_cosine")) is not None:
        evidence += f" The gradient's cosine to the float one is {cosine:.2f}."
    fields: dict[str, Any] = {"evidence": evidence, "location": run.record.location, "cause": "unexplained"}
    if "float/val/loss" in run.summary and run.outcome.kind == "collapsed":
        bits = {key: run.config.get(key) for key in ("method.weight_bits", "method.activation_bits")}
        overrides = [setting(run, key, 8 if count < 8 else 16) for key, count in bits.items() if count]
        return Finding(finding="Quantizing the trained model ruins it.", overrides=overrides, **fields)
    if run.slots and not run.traces:
        overrides = [setting(run, "trainer.measure_every", 10)]
        return Finding(finding="No site was measured, so the cause cannot be told.", overrides=overrides, **fields)
    # A loss that has never moved wants larger steps. One that has risen, or settled above chance, wants smaller ones.
    is_still = run.outcome.kind == "chance" and all(abs(loss - losses[0][1]) < 0.05 * abs(loss) for _, loss in losses)
    is_still = is_still and (run.config.get("optimizer.lr") or 0) < 0.1
    checks = " To rule out the formats, train it in float, or set trainer.compare_every=10 and trainer.measure_every=1."
    return Finding(
        finding=f"No format is seen to be at fault. The learning rate may be too {'low' if is_still else 'high'}.",
        step=run.steps if run.outcome.kind == "diverged" else None,
        overrides=_other_rate(run, is_higher=is_still),
        advice="Look at the data and its labels too." + checks * bool(run.slots),
        **fields,
    )
