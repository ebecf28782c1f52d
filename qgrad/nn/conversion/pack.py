"""Holds a model's frozen weights packed, and frees their floats."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from qgrad.common.copies import Model
from qgrad.common.heap import release_free_memory
from qgrad.common.mapped_files import leave_file
from qgrad.common.sharding import is_sharded
from qgrad.errors import SettingError, check_flag, listed
from qgrad.nn.conversion.packed_sites import Reader, readers_in
from qgrad.nn.conversion.record import catch_up, read_in_float
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.walking import layers_of
from qgrad.nn.packing.packed_weight import PackedParameter, PackedWeight, is_packed

_MOVING = (
    "no bytes decode to the values that the layer reads, since those are not finite, or an optimizer has stored them "
    "in a codec that takes new statistics each time; train with master weights"
)


def _is_frozen(parameter: Tensor) -> bool:
    return not parameter.requires_grad


@torch.inference_mode(False)
def pack_weights(model: Model, *, one_draw: bool = False) -> Model:
    """Hold each frozen parameter that a forward codec reads as that codec's bytes, in place, and free its floats.

    A layer decodes such a weight whenever it uses it, in both passes, and computes the same bits as before. Its
    `weight` becomes a placeholder with the old shape, dtype and device. Reading that gives the quantized values, and it
    cannot be trained or written to. Assigning a new `Parameter` unpacks the layer. A codec without `pack` is held at
    full width.

    These frozen weights stay in float, with a warning that names them. If none can be packed, the model is refused.

    | A weight that | Way out |
    |---|---|
    | Only a recipe quantizes | Give the layer a `weight` codec too. |
    | Is tied to a layer that reads it in another way, or that a parent reads in float | Give all readers one codec. |
    | Has an observer that still watches, or a scale or codec that is learned | Calibrate; freeze their parameters. |
    | Is parametrized or pruned | Make it a plain parameter first. |
    | Each pass rounds at random | Round to nearest, or pass `one_draw`. |
    | An optimizer has stored in a codec that takes new statistics, such as SmaQ | Train with master weights. |
    | Is in a fused RNN or an embedding with `max_norm`, is sharded, or is on `meta` | None |

    In a packed model:

    - The `state_dict` keeps its keys. A packed weight is a uint8 tensor with a record of its codec and shape, which
      loads into a quantized model, packed or not. A model that is not quantized refuses it, so use `bake` for that. A
      float `state_dict` is packed as it loads.
    - Weights stay packed and tied through `to`, `deepcopy` and pickling. In another dtype the decoded values are cast.
    - A packed site keeps its codec, axis and range. Changing those, or switching it off, is refused.
    - Autocast, activation checkpointing, `compress_saved` and `torch.compile` keep no decoded weight.
    - The Meter reports the errors that were measured before the floats were freed.
    - Under `DistributedDataParallel`, all ranks get the bytes of the first.

    Args:
        one_draw: Also pack weights that each pass rounds at random. All passes then share one draw.

    >>> model = quantize_model(nn.Linear(64, 4, bias=False), Rule(weight="nf4")).requires_grad_(False)
    >>> pack_weights(model).weight
    PackedParameter(shape=(4, 64), dtype=torch.float32, 144 bytes in nf4)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"pack_weights takes a torch.nn.Module, not {type(model).__name__}.")
    check_flag("one_draw", one_draw)
    chosen, left = packable(catch_up(model), one_draw=one_draw)
    # One at a time, so that each frees its floats before the next is encoded.
    packed = {readers[0].path: _pack(readers, one_draw) for readers in chosen}
    if moving := [path for path, held in packed.items() if held is None]:
        left += f" {listed(moving)}: {_MOVING}."
        if not any(map(is_packed, model.parameters())):
            raise SettingError(f"There is no frozen weight to pack. {left.strip()}")
    if left:
        warnings.warn(f"These frozen parameters stay in float. {left.strip()}", stacklevel=3)
    codecs = [held.coding.codec for held in packed.values() if held is not None]
    for codec in sorted({str(codec) for codec in codecs if not codec.facts.can_pack}):
        warnings.warn(f"{codec} defines no `pack`, so its weights are held at full width.", stacklevel=3)
    if chosen:
        # While any tensor is left in a mapped file, so are all of its pages that have been read.
        for x in itertools.chain(model.parameters(), model.buffers()):
            if type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided:
                leave_file(x)
        release_free_memory()
    return model


def _pack(readers: list[Reader], one_draw: bool) -> PackedWeight | None:
    """Pack one parameter, unless its bytes would decode to other values than its layers read."""
    sites = [site for reader in readers if (site := reader.site) is not None]
    held, is_exact = sites[0].packed(readers[0].path)
    if not is_exact and not (one_draw and sites[0].is_drawn()):
        return None
    parameter = PackedParameter(held)
    for reader, site in zip(readers, sites, strict=True):
        assert isinstance(reader.layer, QuantizedLayer)
        reader.layer.declare_packed(reader.name, parameter)
        if site.quantizer.has_fixed_scales:  # the bytes have them now
            site.quantizer.observer = None
    return held


def packable(
    model: nn.Module,
    is_frozen: Callable[[Tensor], bool] = _is_frozen,
    is_rehearsal: bool = False,
    one_draw: bool = False,
) -> tuple[list[list[Reader]], str]:
    """The readers of each parameter to pack, and why other frozen ones are left. Raises if none is or will be packed.

    Args:
        is_rehearsal: The model may have no values or ranges yet.
    """
    borrowed = read_in_float(model)
    chosen, left, has_packed, trained = [], defaultdict(list), False, []
    for readers in readers_in(model):
        parameter, path = readers[0].parameter, readers[0].path
        if is_packed(parameter):
            has_packed = True
        elif not any(reader.site or reader.is_an_operand for reader in readers) or not parameter.numel():
            continue
        elif not is_frozen(parameter):
            trained.append(path)
        elif reason := _obstacle(readers, borrowed, is_frozen, is_rehearsal):
            left[reason].append(path)
        elif not one_draw and (site := readers[0].site) is not None and site.is_drawn():
            left["each pass rounds it at random; round to nearest, or call pack_weights with one_draw=True"].append(
                path
            )
        else:
            chosen.append(readers)
    for layer in layers_of(model):
        if computed := _computed_weights(layer.module, is_frozen):
            reason = "parametrized or pruned; call remove_parametrizations or prune.remove first"
            left[reason] += map(layer.name_of, computed)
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


def _computed_weights(module: nn.Module, is_frozen: Callable[[Tensor], bool]) -> list[str]:
    """The quantized weights and biases of a frozen layer that a parametrization or a hook computes."""
    if not isinstance(module, QuantizedLayer):
        return []
    computed = [name for name in module.parameter_roles(module) if module._parameters.get(name) is None]
    sites = [name for name, site in module.quantizers.items() if name in computed and site.forward_codec is not None]
    return sites if sites and all(map(is_frozen, module.parameters())) else []


def _obstacle(
    readers: list[Reader], borrowed: set[str], is_frozen: Callable[[Tensor], bool], is_rehearsal: bool
) -> str | None:
    parameter, sites = readers[0].parameter, [site for reader in readers if (site := reader.site) is not None]
    if not sites:
        return (
            "a matmuls recipe quantizes the floats anew for each product, so no one packed form serves both passes; "
            "give the layer a weight codec too"
        )
    if len(sites) < len(readers) or len({site.storage for site in sites}) > 1:
        return "tied to a layer that reads it in another way; give both the same codec"
    if any(reader.path in borrowed for reader in readers):
        return "another module than its own multiplies with the floats"
    quantizers = [site.quantizer for site in sites]
    if any(site._is_off for site in quantizers):
        return "its site is switched off"
    if not all(is_frozen(each) for site in quantizers for each in site.parameters()):
        return "its scale or its codec is being learned; freeze their parameters too"
    sources = [source for site in quantizers for source in (site.observer, site.floor) if source is not None]
    if not is_rehearsal and not all(source.is_frozen for source in sources):
        return "its range is still being observed; call calibrate first"
    if any(isinstance(each.layer, nn.RNNBase) or vars(each.layer).get("max_norm") for each in readers):
        return "fused recurrent layers and embeddings with max_norm need their weights in memory"
    if is_sharded(parameter) or type(parameter) is not nn.Parameter or (parameter.is_meta and not is_rehearsal):
        return "sharded, on the meta device, or of a subclass of Tensor"
    return None
