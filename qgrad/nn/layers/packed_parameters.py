"""Packs a layer's parameter, and carries a packed one through `to` and `state_dict`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qgrad.codecs.already_coded import AlreadyCoded, Fingerprint
from qgrad.codecs.coding import Coding
from qgrad.metrics import meter
from qgrad.metrics.tally import measure
from qgrad.nn.packing.packed_weight import PackedParameter, PackedWeight
from qgrad.nn.packing.self_describing import from_record, has_record
from qgrad.nn.packing.storage import Storage
from qgrad.nn.quantizers.quantizer import Quantizer
from qgrad.nn.quantizers.ranges import FixedScales


def coding_at(layer: Any, site: Quantizer, parameter: Tensor) -> Coding:
    """How `site`, which has a forward codec, codes this parameter of `layer`."""
    assert site.forward_codec is not None
    return Coding(site.forward_codec, site.axis_for(site.forward_codec, layer.weight_axes(parameter)))


def storage_at(layer: Any, site: Quantizer, parameter: Tensor) -> Storage:
    """`coding_at`, with the site's range and with what it knows of the values."""
    in_force = site.codec_in_force()
    assert in_force is not None
    return Storage(coding_at(layer, site, parameter), in_force, site._already_coded)


@torch.no_grad()
def packed_form(layer: Any, site: Quantizer, x: Tensor, name: str) -> tuple[PackedWeight, bool]:
    """`x` packed as a file would hold it, and whether that has the very values which the site makes of `x`."""
    storage, x = storage_at(layer, site, x), x.detach()
    devices = [] if x.is_cpu else [x.device]
    generators = torch.random.fork_rng(devices, device_type=x.device.type if devices else "cuda")
    with generators, meter.paused(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* takes new statistics")  # the caller tells of all at once
        packed, coded = storage.encode(name, x), site.code_values(x, layer.weight_axes(x))
        reading = measure(storage.in_force, x, coded, storage.coding.axis)
    held = PackedWeight(name, packed, coded, reading, int(Fingerprint.of(x).value), site.has_fixed_scales)
    decoded = held.decode()
    return held, torch.equal(decoded, coded) or torch.allclose(decoded, coded, rtol=0, atol=0, equal_nan=True)


def packed_in(layer: nn.Module) -> dict[str, PackedParameter]:
    """The layer's own parameters that are packed."""
    return {name: x for name, x in layer._parameters.items() if isinstance(x, PackedParameter)}


@contextmanager
def set_aside(layer: nn.Module) -> Iterator[dict[str, PackedParameter]]:
    """Hide the packed parameters from torch, which would write to them. It puts back what the mapping then holds."""
    packed = packed_in(layer)
    layer._parameters.update(dict.fromkeys(packed))
    try:
        yield packed
    finally:
        layer._parameters.update(packed)


def follow(packed: dict[str, PackedParameter], fn: Callable[[Tensor], Tensor]) -> None:
    """Do to them what `Module._apply` does to parameters."""
    for name, parameter in packed.items():
        parameter.held.follow(fn)
        packed[name] = parameter.updated()


def load_packed_parameters(
    layer: Any, state_dict: dict[str, Any], prefix: str, missing: list[str], errors: list[str]
) -> None:
    """Take the packed parameters out of `state_dict`, and decode there any bytes that are for one which is not."""
    for name, parameter in layer._parameters.items():
        key, site = prefix + name, layer.quantizers._modules.get(name)
        given = state_dict.get(key)
        given = given.held.stored if isinstance(given, PackedParameter) else given
        is_packed = isinstance(parameter, PackedParameter)
        if parameter is None or not (is_packed or has_record(given)):
            continue
        if state_dict.pop(key, None) is None:
            missing.append(key)
            continue
        try:
            values = _load(layer, site, parameter, given)
        except ValueError as error:
            errors.append(f"{key}: {error}")
            values = parameter.detach()
        if not is_packed:
            state_dict[key] = values
        elif site.has_fixed_scales:  # they came with the weights, whose bytes have them now
            site.observer = None


def _load(layer: Any, site: Any, parameter: Tensor, given: Any) -> Tensor | None:
    """Returns the values, for a parameter that is not packed."""
    codecs = [site.forward_codec] if site is not None and site.forward_codec is not None else []
    if not has_record(given) and not (isinstance(given, Tensor) and given.is_floating_point()):
        raise ValueError("it is neither a float tensor nor the whole of a packed weight.")
    packed, shape, is_fixed = from_record(given, codecs) if has_record(given) else (None, tuple(given.shape), False)
    if shape != tuple(parameter.shape):
        raise ValueError(
            f"size mismatch: the state_dict has the shape {shape}, and the model {tuple(parameter.shape)}."
        )
    coding = None if packed is None else Coding(packed.codec, packed.axis).canonical(len(shape))
    if isinstance(parameter, PackedParameter) and packed and coding and parameter.held.is_in(coding):
        parameter.held.take(packed, is_fixed)
        return None
    values = given if packed is None else packed.decode().view(shape)
    if not isinstance(parameter, PackedParameter):
        if packed and coding and codecs and not coding.codec.idempotent:
            own = replace(packed, data=packed.data.to("cpu", copy=True))
            site._note_coded(AlreadyCoded(coding, Fingerprint.of(values.to(parameter.dtype)), own))
            if is_fixed and coding == coding_at(layer, site, parameter).canonical(len(shape)):
                site.fix_scales(FixedScales.from_packed(packed).to(None if parameter.is_meta else parameter.device))
        return values
    held = parameter.held
    new, is_exact = packed_form(layer, site, values.to(held.stored.device, held.dtype), held.name)
    held.take(new.packed, new.has_fixed_scales, new.reading, new.origin)
    site._note_coded(None)
    if not is_exact:
        warn_of_other_values([held])
    return None


def warn_of_other_values(weights: list[PackedWeight]) -> None:
    """Of those whose bytes do not decode to what their site had made of the floats."""
    drawn = [held.name for held in weights if held.coding.codec.may_draw_random_bits]
    if drawn:
        warnings.warn(
            "These are rounded at random, and packing fixes one draw where each pass had its own: "
            f"{listed(drawn)}. For fresh draws, do not pack them.",
            stacklevel=4,
        )
    if moved := [held.name for held in weights if held.name not in drawn]:
        warnings.warn(
            f"Packing moves these, so the model now computes otherwise: {listed(moved)}. That happens to weights that "
            "were coded already and came without their bytes, in a codec that takes new statistics each time, and to "
            "those that are not finite.",
            stacklevel=4,
        )


def listed(names: list[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
