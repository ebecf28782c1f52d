"""The overrides that give some sites a better format: which setting holds theirs, and how to spell the change."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from qgrad.analysis.findings.evidence import Evidence, Trace
from qgrad.codecs.names.building import codec
from qgrad.codecs.names.spelling import short_name
from qgrad.errors import SettingError

Fields = dict[str, Any]
Change = Callable[[Fields, list[Trace], list[Trace]], Fields | None]
"""From a format, the sites that suffer in it and all that share its setting, to a better format if one is known."""

_WORDS = ("forward", "backward", "both")
_IN_METHOD = {"method.weights": "method.weight_bits", "method.activations": "method.activation_bits"}
_IN_UPDATES = {"weight": "weights", "weight_grad": "grads", "accumulator": "accumulator"}


def overrides_for(run: Evidence, traces: Sequence[Trace], change: Change) -> list[str]:
    """Apply `change` to each setting that gave one of `traces` its codec. Where it knows no way, that is float."""
    overrides = []
    slots = {trace: slots_of(run, trace) for trace in run.traces}
    for slot in dict.fromkeys(slot for trace in traces for slot in slots[trace]):
        victims = [trace for trace in traces if slot in slots[trace]]
        old = victims[0].fields
        followers = [trace for trace in run.traces if trace.is_in_optimizer and _follows(run, slots[trace], slot)]
        sharers = [trace for trace in run.traces if slot in slots[trace]] + followers
        overrides += _spelled(run, slot, old, _checked(change(dict(old), victims, sharers)) if old else None)
    for slot, key in _IN_METHOD.items():
        if any(run.slots.get(slot) == trace.codec and not slots[trace] for trace in traces):
            overrides.append(setting(run, key, 8 if (run.config.get(key) or 0) < 8 else 16))
    return overrides


def slots_of(run: Evidence, trace: Trace) -> list[str]:
    """The settings that may have given `trace` its codec."""
    held = [slot for slot, name in run.slots.items() if name == trace.codec]
    if trace.role.startswith("optimizer_"):
        name = trace.role.removeprefix("optimizer_")
        in_groups = [slot for slot in held if re.fullmatch(rf"updates\.groups\..*\.buffers(\.({name}|default))?", slot)]
        return in_groups + [f"buffers.{name}"] * (not in_groups or any(slot.startswith("buffers.") for slot in held))
    if trace.is_in_optimizer:
        key = _IN_UPDATES[trace.role]
        return [slot for slot in held if re.fullmatch(rf"updates\.(groups\..*\.)?{key}", slot)]
    if trace.is_sum:
        return [slot for slot in held if slot.endswith(".accumulate")]
    if trace.role == "saved":
        return ["saved"]
    own = [slot for slot in held if _is_policys(slot, trace) and run.config.get(slot) not in _WORDS]
    own = [slot for slot in own if _is_written(run, slot)]
    way = "backward" if trace.is_backward else "forward"
    takes_the_word = any(key.startswith("policy.") and value in (way, "both") for key, value in run.config.items())
    return own + [f"quantizer.{way}"] * (f"quantizer.{way}" in held and takes_the_word)


def _is_policys(slot: str, trace: Trace) -> bool:
    """Whether `slot` is in the policy, and for this role and direction."""
    if not slot.startswith("policy.") or slot.endswith(".backward") != trace.is_backward:
        return False
    role = re.sub(r"\.(forward|backward)$", "", slot).rpartition(".")[2]
    is_scheduled_word = re.fullmatch(r"policy\.schedule\.[^.]+\.(forward|backward)", slot)
    return bool(is_scheduled_word) or role in (trace.parameter, trace.role.rpartition(".")[2].rstrip("0123456789"))


def _is_written(run: Evidence, slot: str) -> bool:
    """The record also lists the codecs of a recipe, and those that a schedule inherits, which no key holds."""
    return slot in run.config or f"{slot}.kind" in run.config


def _follows(run: Evidence, slots: list[str], slot: str) -> bool:
    words = {run.config.get(each, run.config.get("buffers.default")) for each in slots}
    return slot.startswith("quantizer.") and slot.removeprefix("quantizer.") in words


def _checked(fields: Fields | None) -> Fields | None:
    try:
        return None if fields is None else codec(fields).fields()
    except SettingError:
        return None


def setting(run: Evidence, key: str, value: Any) -> str:
    """KEY=VALUE. Two plus signs where the key may be new, which also serves if it is not."""
    is_there = _is_written(run, key) and f"+{key}" not in (run.record.name or "")
    text = "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return f"{'' if is_there else '++'}{key}={text}"


def _spelled(run: Evidence, slot: str, old: Fields, new: Fields | None) -> list[str]:
    new = new or codec("fp32").fields()
    name, is_typed = short_name(new), f"{slot}.kind" in run.config
    # A short name cannot follow an override of one of the same slot's fields.
    if name is not None and not (is_typed and f"{slot}." in (run.record.name or "")):
        return [setting(run, slot, name)]
    if is_typed and new["kind"] == old.get("kind"):
        changed = {key: value for key, value in new.items() if value != old.get(key)}
        return [setting(run, f"{slot}.{key}", value) for key, value in changed.items()]
    if is_typed:
        return []  # no override that is added at the end can change its kind
    pairs = ",".join(setting(run, key, value).lstrip("+").replace("=", ":") for key, value in new.items())
    return [setting(run, slot, f"{{{pairs}}}")]


def is_plain_fixed_point(fields: Fields) -> bool:
    """Whether this is fixed point without a scale."""
    return fields.get("kind") == "fixed_point" and fields.get("scale") is None


def _is_plain_minifloat(fields: Fields) -> bool:
    return fields.get("kind") == "minifloat" and fields.get("scale") is None


def _int_bits(traces: Sequence[Trace]) -> int:
    """Those that hold the largest magnitude of all `traces`, with a sign."""
    return math.frexp(max(trace.peak for trace in traces))[1] + 1


def _fixed(fields: Fields, int_bits: int, frac_bits: int) -> Fields:
    return fields | {"int_bits": int_bits, "frac_bits": min(frac_bits, 32 - int_bits)}


def _with_exponent(fields: Fields, exp_bits: int, man_bits: int) -> Fields:
    return fields | {"exp_bits": exp_bits, "man_bits": man_bits, "bias": None, "specials": None}


def wider(fields: Fields, victims: list[Trace], sharers: list[Trace]) -> Fields | None:
    """A range that holds the values, with room to grow: a run that is stuck has smaller ones than one that learns."""
    if is_plain_fixed_point(fields):
        least = 8 if victims[0].is_sum else 5 if any(trace.tag == "activation" for trace in victims) else -100
        is_negative = any((row.get("min") or 0) < 0 for trace in victims for row in trace.rows)
        int_bits = min(max(_int_bits(victims) + 2, fields["int_bits"] + 1, least), 24)
        return _fixed(fields, int_bits, fields["frac_bits"]) | {"signed": fields["signed"] or is_negative}
    if _is_plain_minifloat(fields):
        if (fields["exp_bits"], fields["man_bits"]) == (5, 10):
            return _with_exponent(fields, 8, 7)
        exp_bits = max(fields["exp_bits"] + 1, max(_int_bits(victims) + 2, 1).bit_length() + 1)
        return _with_exponent(fields, min(exp_bits, 8), fields["man_bits"])
    return None


def finer(fields: Fields, victims: list[Trace], sharers: list[Trace]) -> Fields | None:
    """A format that reaches down to small values. Gradients also round at random, which keeps their mean."""
    is_gradient = victims[0].tag.endswith("_grad") or victims[0].role.startswith("optimizer_")
    rounding = {"rounding": "stochastic"} if is_gradient and "rounding" in fields else {}
    if is_plain_fixed_point(fields):
        int_bits, bits = fields["int_bits"], fields["int_bits"] + fields["frac_bits"]
        # Only the gradients of activations are sure not to grow much once the run learns, so only their point moves.
        if all(trace.tag == "activation_grad" for trace in sharers):
            int_bits = min(int_bits, _int_bits(sharers) + 3)
        peaks = sorted(trace.peak for trace in victims if trace.peak)
        needed = (8 if is_gradient else 6) - math.frexp(peaks[len(peaks) // 2] if peaks else 1.0)[1]
        return _fixed(fields, int_bits, max(needed, bits - int_bits, fields["frac_bits"] + 2)) | rounding
    if _is_plain_minifloat(fields):
        return _with_exponent(fields, 8, min(fields["man_bits"], 7)) | rounding if fields["exp_bits"] < 8 else None
    if fields.get("kind") == "integer":
        return fields | {"bits": min(fields["bits"] + 4, 16)} | rounding
    return None


def keeping_updates(fields: Fields, victims: list[Trace], sharers: list[Trace]) -> Fields | None:
    """Stochastic rounding, on a grid that is fine enough for its noise not to drown the weights."""
    if "rounding" not in fields:
        return None
    if is_plain_fixed_point(fields):
        needed = 7 - math.frexp(max(victims, key=lambda trace: trace.size).peak)[1]
        fields = _fixed(fields, fields["int_bits"], max(fields["frac_bits"], needed))
    return fields | {"rounding": "stochastic"}


def for_second_moments(fields: Fields, victims: list[Trace], sharers: list[Trace]) -> Fields | None:
    """A format of about the same size that has no zero to round to, and spans the squares of gradients."""
    code = victims[0].format
    return codec("udyn8:sr" if code is not None and (code.bits_per_value or 16) < 16 else "bf16:sr").fields()


def more_precise(fields: Fields, victims: list[Trace], sharers: list[Trace]) -> Fields | None:
    """An accumulator in which small products still count."""
    if is_plain_fixed_point(fields):
        return _fixed(fields, fields["int_bits"], max(fields["frac_bits"] + 8, 16))
    return _with_exponent(fields, max(fields["exp_bits"], 6), min(max(fields["man_bits"] + 4, 9), 23))
