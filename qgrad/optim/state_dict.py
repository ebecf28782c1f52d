"""What a quantized optimizer adds to its `state_dict`: plain data that loads with `weights_only=True`."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from qgrad.codecs.already_coded import Fingerprint
from qgrad.common.sharding import sharded_like
from qgrad.common.torch_private import is_flattening_optimizers
from qgrad.errors import SettingError
from qgrad.optim.master_weights import standing_in
from qgrad.optim.packed_state import holds_bytes
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.state.packed_tensor import PackedTensor
from qgrad.optim.stepper import Stepper

KEY = "qgrad"
FORMAT_VERSION = 2
"""Version 1 has sums of bit patterns, as `checksum` and `checksums`, in place of fingerprints."""


def _codec_keys(optimizer: Optimizer, stepper: Stepper) -> list[str]:
    # Codecs belong to the program, like the optimizer's class; grad_scale is a number, like a learning rate.
    return [key for key in stepper.planner.override_keys(optimizer) if key != "grad_scale"]


def save(optimizer: Optimizer, stepper: Stepper, stock: dict[str, Any]) -> dict[str, Any]:
    """The stock `state_dict`, with the random stream and the accumulators."""
    hidden = _codec_keys(optimizer, stepper)
    if is_flattening_optimizers():
        _refuse_any_loss(optimizer, stepper, hidden)
    groups = [{key: value for key, value in group.items() if key not in hidden} for group in stock["param_groups"]]
    # The stock dict shares each parameter's state with the optimizer, where a step will swap bytes for values.
    state = {
        index: dict(entries) if isinstance(entries, dict) else entries for index, entries in stock["state"].items()
    }
    stepper.packed_state.lend()
    accumulators, fingerprints, packed = {}, {}, {}
    for member in stepper.planner.settings_of(optimizer):
        live = optimizer.state.get(member.parameter, {})
        for name, entry in stepper.packed_state.entries(member.parameter, live).items():
            data, packed[member.index, name] = _bytes_and_record(entry)
            if name in state.get(member.index, ()):  # a hook may have taken it out
                state[member.index][name] = data
        if (held := stepper.accumulators.get(member.parameter)) is not None:
            form: dict[str, Any] = {"kept": held.kept}
            if isinstance(held.kept, PackedTensor):
                form["kept"], form["record"] = _bytes_and_record(held.kept)
            accumulators[member.index] = form | {"is_kahan": held.is_kahan, "written": _plain(held.written)}
        if held is not None or (member.weights is not None and not member.weights.codec.idempotent):
            coded = stepper.ledger.records.get(member.parameter)
            fingerprints[member.index] = {
                "saved": _plain(Fingerprint.of(member.parameter)),
                "coded": coded and _plain(coded.fingerprint),
            }
    own: dict[str, Any] = {
        "seed": stepper.seed,
        "steps": stepper.steps,
        "accumulators": accumulators,
        "fingerprints": fingerprints,
    }
    own["packed"] = [{"index": index, "name": name, "record": record} for (index, name), record in packed.items()]
    own = {"format_version": FORMAT_VERSION} | own
    groups = [group | {KEY: share} for group, share in zip(groups, _shares(own, groups), strict=True)]
    return stock | {"state": state, "param_groups": groups, KEY: own}


def _bytes_and_record(entry: PackedTensor | list[PackedTensor]) -> tuple[Any, Any]:
    if isinstance(entry, list):
        pairs = [_bytes_and_record(item) for item in entry]
        return [data for data, _ in pairs], [record for _, record in pairs]
    saved = entry.for_saving()
    return saved.packed.data, saved.record()


def _refuse_any_loss(optimizer: Optimizer, stepper: Stepper, hidden: list[str]) -> None:
    """torch rebuilds a flattened state from the keys that the live optimizer has, and drops all others unseen."""
    members = list(stepper.planner.settings_of(optimizer))
    weights = [member.weights.codec for member in members if member.weights is not None]
    codecs = weights + [code for member in members for code in (member.grads, *member.state_codecs()) if code]
    at_stake = {
        "the accumulators": bool(stepper.accumulators),
        "the records of packed buffers": stepper.packs,
        "the records of coded weights": not all(code.idempotent for code in weights),
        "the stream of stochastic rounding": any(code.may_draw_random_bits for code in codecs),
        "groups with codecs of their own": any(key in group for group in optimizer.param_groups for key in hidden),
    }
    if lost := [name for name, is_needed in at_stake.items() if is_needed]:
        raise SettingError(
            f"With flatten_optimizer_state_dict=True, torch could not load these again: {', '.join(lost)}. "
            "Leave that option off for a quantized optimizer."
        )


def _shares(own: dict[str, Any], groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same tensors again, group by group: torch.distributed.checkpoint keeps nothing beside state and groups.

    It also turns keys into strings, and joins the groups of several optimizers. So parameters go by their place.
    """
    entries: dict[int, dict[str, Any]] = defaultdict(dict)
    for kind in ("accumulators", "fingerprints"):
        for index, entry in own[kind].items():
            entries[index][kind] = entry
    for entry in own["packed"]:
        entries[entry["index"]].setdefault("packed", {})[entry["name"]] = entry["record"]
    common = {key: own[key] for key in ("format_version", "seed", "steps")}
    return [
        common | {"parameters": {str(at): entries[index] for at, index in enumerate(indices) if index in entries}}
        for indices in _indices(groups)
    ]


def _indices(groups: list[dict[str, Any]]) -> list[range]:
    ends = list(itertools.accumulate(len(group["params"]) for group in groups))
    return [range(end - len(group["params"]), end) for group, end in zip(groups, ends, strict=True)]


def _in_own_form(saved: dict[str, Any]) -> dict[str, Any]:
    """With parameters numbered rather than named, and without the groups' shares, which are joined if need be."""
    groups, indices = saved["param_groups"], _indices(saved["param_groups"])
    pairs = list(zip(groups, indices, strict=True))
    numbers = {name: index for group, own in pairs for name, index in zip(group["params"], own, strict=True)}
    result = saved | {
        "state": {numbers.get(name, name): entries for name, entries in saved["state"].items()},
        "param_groups": [{k: v for k, v in group.items() if k != KEY} | {"params": list(own)} for group, own in pairs],
    }
    if KEY in saved or not groups or not all(KEY in group for group in groups):
        return result
    entries = {own[int(at)]: x for group, own in pairs for at, x in group[KEY].get("parameters", {}).items()}
    joined = {key: groups[0][KEY][key] for key in ("format_version", "seed", "steps")}
    joined |= {kind: {i: x[kind] for i, x in entries.items() if kind in x} for kind in ("accumulators", "fingerprints")}
    joined["packed"] = [
        {"index": index, "name": name, "record": record}
        for index, entry in entries.items()
        for name, record in entry.get("packed", {}).items()
    ]
    return result | {KEY: joined}


def load(
    optimizer: Optimizer, stepper: Stepper, saved: dict[str, Any], stock_load: Callable[[dict[str, Any]], None]
) -> None:
    """Load what `save` made, or a stock optimizer's state. What does not fit is refused before any change."""
    members = {member.index: member for member in stepper.planner.settings_of(optimizer)}
    saved = _in_own_form(saved)
    own = saved.get(KEY)
    if own is not None:
        _check(own, members)
        own = _migrated(own)
    accumulators, buffers = _restore_packed(saved, members)
    stepper.last_pass = None  # which would keep the old state in memory
    # torch would cast the bytes to floats.
    plain = {
        index: {name: x for name, x in entries.items() if (index, name) not in buffers} if index in members else entries
        for index, entries in saved["state"].items()
    }
    if own is None and stepper.packs and any(holds_bytes(x) for i in members for x in plain.get(i, {}).values()):
        raise ValueError(
            "The saved buffers are packed, but their records are gone. Keep the state's param_groups whole."
        )
    keys = _codec_keys(optimizer, stepper)
    overrides = [{key: group[key] for key in keys if key in group} for group in optimizer.param_groups]
    # torch casts the state to the dtype of what the optimizer steps on.
    with standing_in(optimizer, {parameter: held.value for parameter, held in stepper.accumulators.items()}):
        stock_load({key: value for key, value in saved.items() if key != KEY} | {"state": plain})
    for group, kept in zip(optimizer.param_groups, overrides, strict=True):
        group.update(kept)
    for index, member in members.items():
        _undo_narrowing(stepper, member, plain.get(index, {}), optimizer.state.get(member.parameter, {}))
    if own is None:
        return
    stepper.seed, stepper.steps = own["seed"], own["steps"]
    for index, entry in own["accumulators"].items():
        held = stepper.accumulators[members[index].parameter]
        held.kept = accumulators[index] if "record" in entry else entry["kept"].to(held.value, copy=True)
        held.written = Fingerprint(**entry["written"])
    for (index, name), restored in buffers.items():
        parameter = members[index].parameter
        stepper.packed_state.put(parameter, optimizer.state[parameter], name, restored)
    for index, fingerprints in own["fingerprints"].items():
        _restore_weights(stepper, members[index], **fingerprints)
    stepper.ledger.announce()


def _undo_narrowing(stepper: Stepper, member: ParameterSettings, saved: dict[str, Any], state: dict[str, Any]) -> None:
    """A coded buffer of a parameter that steps in a wider dtype is held in that one."""
    if member.accumulator is None and (stepper.fuses or member.parameter in stepper.widened):
        for name in stepper.inventory.codecs(member, state):
            if isinstance(x := saved.get(name), torch.Tensor) and x.element_size() > state[name].element_size():
                state[name] = x.to(state[name].device, copy=True)


def _plain(fingerprint: Fingerprint) -> dict[str, Any]:
    return {"value": fingerprint.value, "is_sum": fingerprint.is_sum}


def _migrated(own: dict[str, Any]) -> dict[str, Any]:
    if own["format_version"] == FORMAT_VERSION:
        return own
    sums = {index: _plain(Fingerprint(value, is_sum=True)) for index, value in own["checksums"].items()}
    accumulators = {
        index: entry | {"written": _plain(Fingerprint(entry["checksum"], is_sum=True))}
        for index, entry in own["accumulators"].items()
    }
    return own | {"accumulators": accumulators, "fingerprints": {i: {"saved": s, "coded": s} for i, s in sums.items()}}


def _restore_packed(
    saved: dict[str, Any], members: dict[int, ParameterSettings]
) -> tuple[dict[int, PackedTensor], dict[tuple[int, str], Any]]:
    """The packed accumulators by parameter, and the packed buffers by parameter and name."""

    def restore(index: int, record: Any, data: Any) -> Any:
        if index not in members:
            raise ValueError("The saved state has more parameters than this optimizer.")
        if isinstance(record, list):
            return [restore(index, *pair) for pair in zip(record, data, strict=True)]
        return PackedTensor.restore(record, data, members[index].state_codecs(), members[index].parameter)

    own = saved.get(KEY) or {"accumulators": {}, "packed": []}
    accumulators = {
        i: restore(i, entry["record"], entry["kept"]) for i, entry in own["accumulators"].items() if "record" in entry
    }
    places = {(entry["index"], entry["name"]): entry["record"] for entry in own["packed"]}
    return accumulators, {
        (i, name): restore(i, record, saved["state"][i][name]) for (i, name), record in places.items()
    }


def _check(own: dict[str, Any], members: dict[int, ParameterSettings]) -> None:
    if own.get("format_version") not in (1, FORMAT_VERSION):
        raise ValueError(
            f"This optimizer state has format version {own.get('format_version')}, and this qgrad reads up to "
            f"version {FORMAT_VERSION}. Upgrade qgrad."
        )
    for index, entry in own["accumulators"].items():
        member = members.get(index)
        if member is None or member.accumulator is None or member.is_kahan != entry["is_kahan"]:
            kind = "Kahan compensation" if entry["is_kahan"] else "accumulators"
            raise ValueError(f"The saved state has {kind}, which this optimizer lacks. Give it the same `accumulator`.")
        shape = tuple(entry["record"]["held_shape"] if "record" in entry else entry["kept"].shape)
        if shape[: member.parameter.dim() or None] != member.parameter.shape:
            raise ValueError(f"The saved accumulator of {member.name} has the shape {shape}.")


@torch.no_grad()
def _restore_weights(
    stepper: Stepper, member: ParameterSettings, saved: dict[str, Any], coded: dict[str, Any] | None
) -> None:
    """If the model was loaded before the optimizer was made, the first coding has moved the saved weights."""
    parameter = member.parameter
    if parameter in stepper.before_first_coding:
        before, first_coded = stepper.before_first_coding.pop(parameter)
        if Fingerprint(**saved).fits(before) and first_coded.fits(parameter):
            parameter.copy_(sharded_like(before.to(parameter.device), parameter))
    if member.weights is not None and coded is not None:
        stepper.ledger.write(parameter, member.weights, Fingerprint(**coded))
