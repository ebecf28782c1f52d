"""Holds a model's frozen weights packed, and frees their floats."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from qgrad.codecs import already_coded
from qgrad.common.heap import release_free_memory
from qgrad.common.seals import leave_file
from qgrad.common.sharding import is_sharded
from qgrad.errors import SettingError
from qgrad.nn.conversion.survey import FirstPass
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.packed_parameters import (
    coding_at,
    listed,
    packed_form,
    packed_in,
    storage_at,
    warn_of_other_values,
)
from qgrad.nn.packing.packed_weight import PackedParameter, is_packed
from qgrad.nn.products.matmuls import MATMULS
from qgrad.nn.rules.plan import Plan
from qgrad.nn.rules.selection import layers_of

Model = TypeVar("Model", bound=nn.Module)


class Reader(NamedTuple):
    """A module that has a parameter under `name`."""

    layer: Any
    name: str
    path: str

    @property
    def parameter(self) -> Any:
        """As it is now."""
        return self.layer._parameters[self.name]

    @property
    def site(self) -> Any:
        """Its quantizer, if it has one with a forward codec."""
        site = self.layer.quantizers._modules.get(self.name) if isinstance(self.layer, QuantizedLayer) else None
        return site if site is not None and site.forward_codec is not None else None


def readers_in(model: nn.Module) -> list[list[Reader]]:
    """For each parameter, all modules that have it. The list keeps no parameter alive."""
    found: dict[int, list[Reader]] = defaultdict(list)
    for layer in layers_of(model):
        for name, parameter in layer.module._parameters.items():
            if parameter is not None:
                found[id(parameter)].append(Reader(layer.module, name, f"{layer.paths[0]}.{name}".lstrip(".")))
    return list(found.values())


def _is_frozen(parameter: Tensor) -> bool:
    return not parameter.requires_grad


@torch.inference_mode(False)
def pack_weights(model: Model) -> Model:
    """Hold each frozen parameter that a forward codec reads as that codec's bytes, in place, and free its floats.

    A layer decodes such a weight whenever it uses it, in both passes, and computes the same bits as before. Its
    `weight` becomes a stand-in with the old shape, dtype and device, which cannot be trained or written to. Frozen
    parameters that cannot be packed get a warning; if there is none that can, the model is refused.

    >>> model = quantize_model(nn.Linear(64, 4, bias=False), Rule(weight="nf4")).requires_grad_(False)
    >>> pack_weights(model).weight
    PackedParameter(shape=(4, 64), dtype=torch.float32, 144 bytes in nf4)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"pack_weights takes a torch.nn.Module, not {type(model).__name__}.")
    chosen, left = packable(model)
    if left:
        warnings.warn(f"These frozen parameters stay in float. {left}", stacklevel=3)
    inexact, unpackable = [], set()
    for readers in chosen:  # one at a time, so that each frees its floats before the next is coded
        first = readers[0]
        held, is_exact = packed_form(first.layer, first.site, first.parameter, first.path)
        inexact += [held] * (not is_exact)
        unpackable |= set() if held.coding.codec.can_pack else {str(held.coding.codec)}
        already_coded.forget(first.parameter)
        stand_in = PackedParameter(held)
        for reader in readers:
            reader.layer._hold(reader.name, stand_in)
            if reader.site.has_fixed_scales:  # the bytes have them now
                reader.site.observer = None
    warn_of_other_values(inexact)
    for codec in sorted(unpackable):
        warnings.warn(f"{codec} defines no `pack`, so its weights are held at full width.", stacklevel=3)
    if chosen:
        # While any tensor is left in a mapped file, so are all of its pages that have been read.
        for x in itertools.chain(model.parameters(), model.buffers()):
            if type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided:
                leave_file(x)
        release_free_memory()
    return model


def packable(
    model: nn.Module, is_frozen: Callable[[Tensor], bool] = _is_frozen, is_rehearsal: bool = False
) -> tuple[list[list[Reader]], str]:
    """The readers of each parameter to pack, and why other frozen ones are left. Raises if none is or will be packed.

    Args:
        is_rehearsal: The model may have no values or ranges yet.
    """
    read_in_float = set(FirstPass.read_in_float(model))
    chosen, left, has_packed, trained = [], defaultdict(list), False, []
    for readers in readers_in(model):
        parameter, path = readers[0].parameter, readers[0].path
        if is_packed(parameter):
            has_packed = True
        elif not any(reader.site or _is_an_operand(reader) for reader in readers) or not parameter.numel():
            continue
        elif not is_frozen(parameter):
            trained.append(path)
        elif reason := _obstacle(readers, read_in_float, is_frozen, is_rehearsal):
            left[reason].append(path)
        else:
            chosen.append(readers)
    for layer in layers_of(model):
        module: Any = layer.module
        for name, site in module.quantizers.items() if isinstance(module, QuantizedLayer) else ():
            is_computed = name in module.parameter_roles(module) and module._parameters.get(name) is None
            if is_computed and site.forward_codec is not None and all(map(is_frozen, module.parameters())):
                reason = "parametrized or pruned; call remove_parametrizations or prune.remove first"
                left[reason].append(f"{layer.paths[0]}.{name}".lstrip("."))
    reasons = " ".join(f"{listed(paths)}: {reason}." for reason, paths in left.items())
    if not chosen and not has_packed:
        if trained and not reasons:
            reasons = (
                f"Those that have a forward codec are being trained: {listed(trained)}. Freeze them first, with "
                "requires_grad_(False); on the command line, with LoRA or a frozen group in updates.groups."
            )
        hint = 'No parameter has a forward codec. Quantize the model first, as with Rule(weight="nf4").'
        raise SettingError(f"There is no frozen weight to pack. {reasons or hint}")
    return chosen, reasons


def _is_an_operand(reader: Reader) -> bool:
    layer = reader.layer
    matmuls: Any = layer.quantizers._modules.get(MATMULS) if isinstance(layer, QuantizedLayer) else None
    has_codec = matmuls is not None and matmuls.forward_weight_codec is not None
    return has_codec and layer.parameter_roles(layer).get(reader.name) == "weight"


def _obstacle(
    readers: list[Reader], read_in_float: set[str], is_frozen: Callable[[Tensor], bool], is_rehearsal: bool
) -> str | None:
    parameter, sites = readers[0].parameter, [reader.site for reader in readers]
    if not any(sites):
        return (
            "a matmuls recipe codes the floats anew for each product, so no one packed form serves both passes; give "
            "the layer a weight codec too"
        )
    if not all(sites) or len({storage_at(each.layer, each.site, parameter) for each in readers}) > 1:
        return "tied to a layer that reads it in another way; give both the same codec"
    if any(reader.path in read_in_float for reader in readers):
        return "another module than its own multiplies with the floats"
    if any(site._is_off for site in sites):
        return "its site is switched off"
    if not all(is_frozen(each) for site in sites for each in site.parameters()):
        return "its scale or its codec is being learned; freeze their parameters too"
    if not is_rehearsal and any(site.observer is not None and not site.observer.is_frozen for site in sites):
        return "its range is still being observed; call calibrate first"
    if any(isinstance(each.layer, nn.RNNBase) or vars(each.layer).get("max_norm") for each in readers):
        return "fused recurrent layers and embeddings with max_norm need their weights in memory"
    if is_sharded(parameter) or type(parameter) is not nn.Parameter or (parameter.is_meta and not is_rehearsal):
        return "sharded, on the meta device, or of a subclass of Tensor"
    return None


def _codes_alike(reader: Reader, new: Any) -> bool:
    """Whether the site `new` has the reader's codec and axis, and brings no range that the reader's was without."""
    if new is None or new.forward_codec is None:
        return False
    old, x = reader.site, reader.parameter
    had_state = old._displaced is not None or (old.has_state and not old.has_fixed_scales)
    before, after = (coding_at(reader.layer, site, x).canonical(x.dim()) for site in (old, new))
    return before == after and (had_state or not new.has_state)


def check_plan_keeps(plan: Plan, readers: list[Reader]) -> None:
    """Raise unless each of these parameters, which are or will be packed, is coded under `plan` as it is now."""
    planned = {layer.module: own for layer, own in plan.items() if isinstance(own, dict)}
    for reader in readers:
        if not _codes_alike(reader, planned.get(reader.layer, {}).get(reader.name)):
            raise SettingError(
                f"{reader.path} is held packed in {reader.site.forward_codec}, and its floats are gone, so a new "
                "policy must leave it that codec, axis and range. To change those, do not pack the weights."
            )


def carry_over(model: nn.Module, plan: Plan) -> None:
    """Hand each packed weight, with its range, to the site that `plan` has for it; and fixed scales, if they fit."""
    coded = [each for group in readers_in(model) for each in group if each.site]
    readers = [each for each in coded if each.site.packed is not None]
    check_plan_keeps(plan, readers)
    planned: dict[nn.Module, Any] = {layer.module: own for layer, own in plan.items()}
    for reader in readers:
        new = planned[reader.layer][reader.name]
        new.observer, new.packed = reader.site.observer, reader.site.packed
        vars(new)["_displaced"] = reader.site._displaced
    for reader in (each for each in coded if each.site.has_fixed_scales):
        own = planned.get(reader.layer)
        if isinstance(own, dict) and _codes_alike(reader, new := own.get(reader.name)):
            new.fix_scales(reader.site.observer)


def unpack(model: nn.Module) -> list[str]:
    """Make each packed parameter an ordinary, frozen one with its coded values. Returns their names."""
    plain: dict[Tensor, nn.Parameter] = {}
    names = []
    for module in model.modules():
        for name, stand_in in packed_in(module).items():
            if stand_in not in plain:
                with torch.inference_mode(False):
                    plain[stand_in] = nn.Parameter(stand_in.held.decode(), requires_grad=False)
                names.append(stand_in.held.name)
            setattr(module, name, plain[stand_in])
    return names
