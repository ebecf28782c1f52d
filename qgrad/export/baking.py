"""A plain copy of a quantized model, whose weights have the values that its layers compute with."""

import copy
from collections import defaultdict
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from qgrad.codecs import Codec
from qgrad.common.copies import Model
from qgrad.errors import SettingError, check_flag, listed
from qgrad.export.forward_pass import (
    QuantizedParameter,
    active_matmuls,
    active_parts,
    forward_sites,
    parameter_sites,
    quantized_parameters,
)
from qgrad.export.merged_adapters import adapters_in, merged
from qgrad.export.self_check import check_agrees, sample_outputs
from qgrad.export.working_copy import exporting, folded_copy
from qgrad.nn.conversion.convert import finish_folding, strip
from qgrad.nn.conversion.packed_sites import Reader, readers_in, unpack
from qgrad.nn.conversion.record import read_in_float
from qgrad.nn.layers.adapters import keep_merged
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.folded import FoldedIntoLinear, FoldedUntrained, Gain
from qgrad.nn.layers.lending import as_operand, stack_operands
from qgrad.nn.layers.modules import MCDropout, MCDropout1d, MCDropout2d, MCDropout3d
from qgrad.nn.layers.walking import layers_of
from qgrad.nn.modes import device_of, in_eval_mode
from qgrad.nn.packing.packed_weight import is_packed
from qgrad.nn.quantizers.quantizer import Quantizer, quantizers_of

Losses = dict[str, list[str]]
"""For each thing that a plain model cannot keep, the paths at which it is lost."""

ACTIVATIONS = "quantized activations and sums, which would be in float"
_ROTATED = "weights that a recipe rotates or regroups before it quantizes them, which would stay in float"
DRAWN = "stochastic rounding, of which one draw would be kept"
NARROWED = "a recipe's float32 operands, which the model's dtype rounds again unless you call float() first"
_BORROWED = "the master weights that another module than their own reads"
_OWN_SITES = "quantizers in calls or in modules of your own, whose weights would stay in float"
_MONTE_CARLO = "dropout in eval mode"
_NOT_OF_WEIGHTS = (ACTIVATIONS, DRAWN, NARROWED, _MONTE_CARLO)


def bake(model: Model, merge_adapters: bool = True) -> Model:
    """A copy of `model` without any of qgrad, whose weights have the values that its layers compute with in eval mode.

    Hand it to another library's exporter: a quantized model's own `state_dict` has the master weights. `model` is left
    as it is. Only the weights are quantized in the copy: its activations and sums are in float, Monte Carlo dropout is
    ordinary dropout, and of stochastic rounding it has one draw. `save_packed` keeps all of those.

    Packed, parametrized and pruned weights become ordinary parameters. A recipe's weights are those of its forward
    matmul, cast to the model's dtype. Tied weights stay tied if all their layers read the same values. Replaced and
    folded modules stay. Weights that no parameter can hold are refused: those that a recipe rotates, and those of `ops`
    or of quantizers in your own modules. A Hugging Face model is run before and after, and refused if it differs.

    A quantized Hugging Face model's `save_pretrained` bakes by itself, and refuses quantized activations and replaced
    or folded modules. With peft's adapters it writes only those. A call with `state_dict=`, as all of the Trainer's
    are, is a checkpoint and is never refused. Then `model.safetensors` has the master weights, to resume from, and
    `model.scored.safetensors` the baked ones, which `from_pretrained` finds through `transformers_weights` in
    `config.json`. If the model cannot be baked, `from_pretrained` says how to load the first. Other loaders may not
    follow that key, so give them a folder from a plain `save_pretrained` or from `export_hf`.

    peft's own `merge_and_unload` and `merge_adapter` add an adapter to the quantized weight too. The layer then holds
    the sum in float, without its parameters' quantizers, and unmerging puts those back. They refuse a layer with a
    quantized input or output, a recipe, or a weight that is parametrized, pruned or rounded at random.

    Args:
        merge_adapters: Add peft's adapters, such as LoRA, to the quantized weights, and return the model without them.
            The sums are no longer on the format's grid. False keeps them, as those that peft cannot merge need.

    >>> model = quantize_model(nn.Linear(3, 2), Rule(weight="q2.2"))
    >>> plain, x = bake(model), torch.ones(3)
    >>> type(plain) is nn.Linear, torch.equal(plain(x), model(x))
    (True, True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"bake takes a torch.nn.Module, not {type(model).__name__}.")
    check_flag("merge_adapters", merge_adapters)
    plain, losses = bake_silently(model, merge_adapters)
    if of_weights := {what: paths for what, paths in losses.items() if what not in _NOT_OF_WEIGHTS}:
        raise SettingError(
            f"A plain model cannot keep: {described(of_weights)}. To keep the model, use qgrad.save_packed. For its "
            "master weights, use qgrad.recover."
        )
    return plain


def described(losses: Losses) -> str:
    """The losses in words, for a message."""
    return "; ".join(f"{what} ({listed(paths)})" for what, paths in losses.items())


def bake_silently(model: Model, merge_adapters: bool = True, is_a_copy: bool = False) -> tuple[Model, Losses]:
    """`bake` that refuses no loss, but returns them. A model that `is_a_copy` is baked in place."""
    losses: Losses = defaultdict(list)
    with exporting(device_of(model)):
        plain = finish_folding(model) if is_a_copy else folded_copy(model)
        keep_merged(plain)
        with in_eval_mode(plain):
            for layer in layers_of(plain):
                _note_lost_sites(layer.module, layer.paths[0] or "(model)", losses)
            expected = None if losses else sample_outputs(plain)
            torch.default_generator.manual_seed(0)  # so that baking twice gives the same
            _bake_in_place(plain, losses)
            if any(losses.values()):  # only the merging is then to keep what the model computes
                expected = sample_outputs(plain) if merge_adapters and adapters_in(plain) else None
            if merge_adapters and adapters_in(plain):
                _untie_adapted_weights(plain)
                plain = merged(plain)
                _declare_heads_untied(plain)
            if expected is not None:
                what = "Baking failed its check against the model"
                check_agrees(sample_outputs(plain), expected, what, "To keep the model, use qgrad.save_packed.")
    return plain, {what: list(dict.fromkeys(paths)) for what, paths in losses.items() if paths}


def _bake_in_place(model: nn.Module, losses: Losses) -> None:
    borrowed = read_in_float(model)
    parametrized: list[tuple[Reader, Tensor]] = []
    for layer in layers_of(model):
        for name in quantized_names(layer.module):
            if parametrize.is_parametrized(layer.module, name):
                reader = Reader(layer.module, name, layer.name_of(name))
                parametrized.append((reader, _baked_values(reader, losses)))
            elif layer.module._parameters.get(name) is None:
                _make_permanent(layer.module, name)
    is_untied = False
    for readers in readers_in(model):  # one at a time, so that there is never a third copy of the model
        is_untied |= _bake_parameter(readers, borrowed, losses)
    unpack(model)
    strip(model)
    for (module, name, _), values in parametrized:
        sources = list(module.get_submodule(f"parametrizations.{name}").parameters(recurse=False))
        parametrize.remove_parametrizations(module, name, leave_parametrized=len(sources) > 1)
        setattr(module, name, nn.Parameter(values, any(source.requires_grad for source in sources)))
    _drop_our_modules(model, losses)
    if is_untied:
        _declare_untied(model)


def _bake_parameter(readers: list[Reader], borrowed: set[str], losses: Losses) -> bool:
    """Give each layer that shares one parameter the values that it computes with. Returns whether that unties them."""
    parameter = readers[0].parameter
    distinct: list[nn.Parameter] = []
    for reader in readers:
        values = parameter
        if reader.name in quantized_names(reader.layer):
            values = _baked_values(reader, losses)
            if reader.path in borrowed and not is_packed(parameter):
                losses[_BORROWED].append(reader.path)
        baked = next((x for x in distinct if x is values or torch.equal(x, values)), None)
        if baked is None:
            baked = parameter if values is parameter else nn.Parameter(values, parameter.requires_grad)
            distinct.append(baked)
        setattr(reader.layer, reader.name, baked)
    return len(distinct) > 1


def quantized_names(layer: nn.Module) -> list[str]:
    """The parameters of `layer` that a site or a recipe's forward matmul quantizes now."""
    return list({**quantized_parameters(layer), **stack_operands(layer)})


def _baked_values(reader: Reader, losses: Losses) -> Tensor:
    """A new tensor with the parameter's values as the layer multiplies them."""
    layer, name = cast(QuantizedLayer, reader.layer), reader.name
    codecs = list(quantized_parameters(layer).get(name, QuantizedParameter(())).codecs)
    if (matmuls := stack_operands(layer).get(name)) is not None:
        codecs.append(cast(Codec, matmuls.forward_weight_codec))

    def read() -> Tensor:
        x = layer.fake_quantized(name).detach()
        if (wide := as_operand(layer, name, x)) is None:
            if matmuls is not None or reader.is_an_operand:
                losses[_ROTATED].append(reader.path)
            return x if name in parameter_sites(layer) else x.clone()
        if not torch.equal(wide.to(x.dtype), wide):
            losses[NARROWED].append(reader.path)
        return wide.to(x.dtype)

    values = read()
    if any(codec.facts.may_draw_random_bits for codec in codecs) and not torch.equal(values, read()):
        losses[DRAWN].append(reader.path)
    return values


def _make_permanent(layer: nn.Module, name: str) -> None:
    """Make a parameter of a weight that a hook computes."""
    for remove in (prune.remove, nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm):
        with suppress(ValueError):  # the hook is of another kind
            remove(layer, name)
            return
    raise SettingError(f"The {name} of a {type(layer).__name__} is no parameter. Make it one before baking.")


def _note_lost_sites(layer: nn.Module, path: str, losses: Losses) -> None:
    """Note the forward quantizers of `layer` whose effect is not in its baked weights."""
    if any(isinstance(child, Quantizer) and child.forward_codec is not None for child in layer.children()):
        may_have_weights = not isinstance(layer, nn.Sequential) and any(x.dim() > 1 for x in layer.parameters())
        losses[_OWN_SITES if may_have_weights else ACTIVATIONS].append(path)
    if not isinstance(layer, QuantizedLayer):
        return
    parts = active_parts(layer)
    if any(matmuls.card_of("output") for part in parts for matmuls in active_matmuls(part)):
        losses[ACTIVATIONS].append(path)
    baked = parameter_sites(layer).values()
    recipes = [each for each in (layer.layer_matmuls, *stack_operands(layer).values()) if each is not None]
    of_the_recipe = [site for recipe in recipes for site in quantizers_of(recipe)]
    for site in forward_sites(parts):
        if site in of_the_recipe:
            if (site.address.matmul, site.address.tensor) != ("output", "weight"):
                losses[ACTIVATIONS].append(path)
        elif site not in baked:
            losses[_OWN_SITES if site.is_parameter else ACTIVATIONS].append(path)


def _drop_our_modules(model: nn.Module, losses: Losses) -> None:
    for layer in layers_of(model):
        module = layer.module
        if type(module) in (MCDropout, MCDropout1d, MCDropout2d, MCDropout3d):
            module.__class__ = type(module).__bases__[1]
            losses[_MONTE_CARLO].append(layer.paths[0])
        if type(module) in (FoldedIntoLinear, FoldedUntrained):
            module.__class__ = nn.Identity
        if any(isinstance(step, Gain) for step in getattr(getattr(module, "parametrizations", ()), "weight", ())):
            parametrize.remove_parametrizations(module, "weight")
        for name, child in list(module._modules.items()):
            if isinstance(child, Quantizer):
                setattr(module, name, nn.Identity())


def _declare_untied(model: nn.Module) -> None:
    """Keep Hugging Face from tying weights again as it loads. Its one switch unties all, so each gets a copy."""
    for module in model.modules():
        config: Any = vars(module).get("config") if hasattr(type(module), "save_pretrained") else None
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings, vars(module)["all_tied_weights_keys"] = False, {}
            for readers in readers_in(module):
                for reader in readers[1:]:
                    setattr(reader.layer, reader.name, copy.deepcopy(reader.parameter))


def _declare_heads_untied(model: Any) -> None:
    """Tell Hugging Face of a head or an embedding that peft has trained a copy of."""
    if hasattr(model, "get_output_embeddings") and (head := model.get_output_embeddings()) is not None:
        with suppress(NotImplementedError, AttributeError):  # it has no embedding, or a head of several layers
            if head.weight is not model.get_input_embeddings().weight:
                _declare_untied(model)


def _untie_adapted_weights(model: nn.Module) -> None:
    """Give each layer that an adapter is about to be added to its own weights."""
    adapters: list[Any] = [layer.module for layer in adapters_in(model)]
    bases, is_untied = {adapter.get_base_layer() for adapter in adapters}, False
    configs = getattr(model, "peft_config", {}).values()
    if any(getattr(config, "layer_replication", None) for config in configs):  # Hugging Face saves no shared blocks
        bases = set(model.modules())
    for readers in readers_in(model):
        for reader in (each for each in readers if len(readers) > 1 and each.layer in bases):
            setattr(reader.layer, reader.name, copy.deepcopy(reader.parameter))
            is_untied = True
    if is_untied:
        _declare_untied(model)
