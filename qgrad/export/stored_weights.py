"""Which codec each of a model's parameters is stored in, and its packed form."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import cast

from torch import Tensor, nn
from torch.optim import Optimizer

from qgrad.codecs import Codec
from qgrad.codecs.building import CodecLike, optional_codec
from qgrad.codecs.coding import Coding
from qgrad.codecs.stored import StoredWeight
from qgrad.errors import SettingError, within
from qgrad.export.forward_pass import parameter_sites
from qgrad.nn.conversion.packed_sites import Reader, readers_in
from qgrad.nn.conversion.record import read_in_float
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.lending import operand_storage
from qgrad.nn.layers.walking import layers_of
from qgrad.nn.packing.packed_weight import is_packed
from qgrad.nn.packing.storage import Storage
from qgrad.nn.quantizers.families import SiteFamily
from qgrad.nn.quantizers.quantizer import quantizers_of
from qgrad.nn.quantizers.ranges import FixedScales, histories_of
from qgrad.optim.quantize import QuantizedOptimizer

Weights = CodecLike | Optimizer | None


def storages(
    model: nn.Module, weights: Weights, takes_operand: Callable[[Codec], bool] = lambda codec: True
) -> dict[Tensor, Storage]:
    """The storage of each parameter that has one: its site's codec, or else that of `weights`.

    Args:
        takes_operand: Whether a weight may be stored in this codec of a recipe's forward matmul.
    """
    if isinstance(weights, Optimizer) and not isinstance(weights, QuantizedOptimizer):
        raise SettingError("weights: This optimizer is not from quantize_optimizer. Name a codec instead.")
    rounded = _storages_from_weights(model, weights)
    chosen, borrowed = {}, _read_by_others(model)
    for readers in readers_in(model):
        parameter, uses = readers[0].parameter, [_storage_for(reader, takes_operand) for reader in readers]
        # Where a parameter is read in two ways, only the values that both start from will do.
        ways = {None if use is None else (use, use.is_operand) for use in uses}
        has_one_way = len(ways) == 1 and (is_packed(parameter) or readers[0].path not in borrowed)
        storage = uses[0] if uses[0] is not None and has_one_way else rounded.get(parameter)
        if storage is not None:
            chosen[parameter] = replace(storage, stored=storage.stored or rounded.get(parameter, storage).stored)
    return chosen


def _storage_for(reader: Reader, takes_operand: Callable[[Codec], bool]) -> Storage | None:
    if (site := reader.site) is not None:
        return None if site.quantizer._is_off else site.storage
    storage = operand_storage(cast(QuantizedLayer, reader.layer), reader.parameter) if reader.is_an_operand else None
    return storage if storage is not None and takes_operand(storage.coding.codec) else None


def _storages_from_weights(model: nn.Module, weights: Weights) -> dict[Tensor, Storage]:
    """The storage of the parameters that an optimizer has quantized, or that the caller says it has."""
    if isinstance(weights, QuantizedOptimizer):
        stored = weights.stored_weights()
        return {
            x: Storage(coding, coding.codec, stored.get(x), is_the_optimizers=True)
            for x, coding in weights.weight_codings().items()
        }
    with within("weights"):
        codec = optional_codec(weights)  # type: ignore[arg-type]
    if codec is None:
        return {}
    floats = [x for x in model.parameters() if x.is_floating_point() and not is_packed(x)]
    is_random = codec.facts.may_draw_random_bits and not codec.facts.idempotent  # and would move what is on its grid
    declared = {x: StoredWeight.of(x, Coding(codec)) for x in floats if is_random}
    return {x: Storage(Coding(codec), codec, declared.get(x), is_the_optimizers=True) for x in floats}


def _read_by_others(model: nn.Module) -> set[str]:
    """The names of the parameters whose masters another module than their own may read, in float or through `ops`."""
    found = read_in_float(model)
    for path, family in model.named_modules():
        if not isinstance(family, SiteFamily):
            continue
        if any(site.is_parameter and site.forward_codec is not None for site in quantizers_of(family)):
            prefix = path.rpartition("quantizers.")[0]
            owner = model.get_submodule(prefix.rstrip("."))
            if not any(True for _ in owner.parameters(recurse=False)):  # so the weight was a child's
                found |= {prefix + name for name, _ in owner.named_parameters()}
    return found


def warn_of_computed_weights(model: nn.Module) -> None:
    """Warn of quantized weights that are computed from parameters, which a file can only hold in float."""
    found = [
        layer.name_of(name)
        for layer in layers_of(model)
        for name in parameter_sites(layer.module)
        if layer.module._parameters.get(name) is None
    ]
    if found:
        warnings.warn(
            "These are parametrized or pruned, or under fold_bn=live, so the file holds what they are made from, in "
            f"float: {', '.join(found)}. To store their codes, call remove_parametrizations, prune.remove or "
            "finish_folding first.",
            stacklevel=3,
        )


def unique_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The `state_dict` with each tensor once, and for the other names of tied ones the first name."""
    tensors: dict[str, Tensor] = {}
    first_names: dict[int, str] = {}
    aliases = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise SettingError(f"The state_dict's '{name}' is not a tensor, so a packed file cannot hold it.")
        if first_names.setdefault(id(tensor), name) == name:
            tensors[name] = tensor
        else:
            aliases[name] = first_names[id(tensor)]
    return tensors, aliases


def fixed_scales(model: nn.Module, stored: Collection[Tensor]) -> dict[str, FixedScales]:
    """By the name of each `stored` parameter, its fixed scales if it has any. Its packed bytes hold them anyway."""
    return {
        f"{path}.{name}".lstrip("."): site.quantizer.observer
        for path, layer in model.named_modules()
        if isinstance(layer, QuantizedLayer)
        for name, site in layer.weight_sites().items()
        if isinstance(site.quantizer.observer, FixedScales) and site.parameter in stored
    }


def weights_footprint(model: nn.Module, weights: Weights = None) -> int | Tensor:
    """The bytes of the whole `state_dict` when packed, with tensors that have no codec at full width.

    The maxima of delayed scaling are left out: only training needs them.
    """
    stored = storages(model, weights)
    sources = *histories_of(model), *fixed_scales(model, stored).values()
    left_out = {id(buffer) for source in sources for buffer in source.buffers()}
    state = model.state_dict(keep_vars=True).values()
    tensors = {id(x): x for x in state if isinstance(x, Tensor) and id(x) not in left_out}.values()
    return sum(stored[x].nbytes(x) if x in stored else x.nbytes for x in tensors)
