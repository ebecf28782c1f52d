"""Quantizes a model in place, changes its precision, and gives the float model back."""

import warnings

import torch
from torch import Tensor, nn

from qgrad.common.copies import Model
from qgrad.common.torch_private import finish_lazy, remove_hooks
from qgrad.errors import SettingError, check_flag, listed
from qgrad.nn.conversion.folding import fold_batch_norms, fold_for_good, live_layers, unfold
from qgrad.nn.conversion.install import detach
from qgrad.nn.conversion.packed_sites import unpack
from qgrad.nn.conversion.record import Conversion, conversions_in, install, replan, take_quantizers_off
from qgrad.nn.conversion.replace import Changes, replace_modules
from qgrad.nn.conversion.stored_folds import before_loading
from qgrad.nn.layers.base import quantized_layers
from qgrad.nn.rules.plan import make_plan
from qgrad.nn.rules.policy import Policy, Rule, as_policy


@torch.inference_mode(False)  # or the quantizers' buffers could never change outside it
def quantize_model(model: Model, policy: Policy | Rule, keep_original: bool = False) -> Model:
    """Attach the quantizers of `policy`, or of a lone rule, to `model` in place, and return it.

    Each selected layer's class is swapped for a subclass, which keeps the layer's own `forward`. Parameters stay what
    they were: float master weights that are quantized on each read. So `state_dict` keys, tied weights, hooks and
    existing optimizers are unaffected; only `fold_bn` and learned scales make new parameters. If the policy is refused,
    nothing is changed. Quantizing twice is an error.
    Delayed scales and observers' ranges add keys of their own.

    **Weights.** Another module's `forward` that reads `layer.weight`, as a tied head does, gets the quantized values.
    Writing to it there changes the master weight. To give that use a site of its own, give the parent a rule with
    `ops="matmul"` or `"linear"`. Parametrizations can come and go before or after quantizing.

    **Changes.** A layer that joins the model later, as a new head does, follows the policy from the next pass on. Under
    `integer_inference`, call `set_policy` for that. A model on the `meta` device can be quantized there, and then
    loaded with `assign=True` or after `to_empty`.

    **Precision.** Under autocast, a layer stays in float32 if one of its formats, or of the model's activations, is
    finer than the autocast dtype or beyond its range. A 16-bit model refuses activations in finer fixed point. While a
    quantized layer multiplies, torch's TF32 switches are held off for all threads, unless TF32 holds its operands
    exactly. With TF32 on, attention, recurrent layers and `einsum` break a compiled graph.

    **Causal models.** No activation's scale may depend on a later token, so each token gets its own until a range is
    fixed. SmaQ, S2FP8 and codecs with `shares_statistics` train as published, and in eval mode take each token alone,
    which is slow. A recipe's scale for a tensor comes, in eval mode, from the largest value that training or
    `calibrate` has seen. A model counts as causal if it can generate, if a module has `is_causal = True`, or if it
    calls attention so. It also does if it takes tokens and either masks pairs of them or, without attention, gives a
    result at each position. `model.is_causal` overrules that. The first pass finds the axis of positions by its length.
    So call the whole model before a part of it, and set `axis` yourself for `ops` on tensors that are cut into chunks,
    as Mamba2's are.

    **Padding** counts in no range, no scale for a tensor or a channel, and no Hessian of GPTQ. It is known from the
    argument `attention_mask`, and for a decoder from `decoder_attention_mask` or the -100s that end a row of `labels`.
    Outputs at padded positions mean nothing, and the Meter counts them except under a recipe. Where a tensor's shape
    fits the mask in several ways, only what is padding in all of them is left out. Padding still counts in blocks along
    the positions, in experts that get their tokens already routed, in blocks that are compiled one by one, and in
    training under `DataParallel`. In a compiled model or a CUDA graph it also counts for SmaQ, S2FP8, your own scale
    rule, and experts that are a list of modules.

    **peft.** An adapter that is added afterwards reads the quantized weights. One that rewrites them, as PiSSA does,
    leaves a remainder in float; to quantize that, and for GLoRA, add the adapters first. Merging adds the adapter to
    the quantized weight. That sum is on no grid, so the layer holds it in float until `set_policy` on the unloaded
    model. Unmerging puts the master weights and their quantizers back. Merging is refused if an adapted layer quantizes
    its input, its output or a recipe's forward operands, or if its weight is parametrized, pruned or rounded at random.

    Args:
        keep_original: Keep a copy of the parameters and buffers on the CPU, for `recover` to put back.

    >>> model = quantize_model(nn.Sequential(nn.Linear(3, 2)), Rule(weight="q2.6", output="q4.4"))
    >>> [(site.path, site.role) for site in sites(model)]
    [('0', 'weight'), ('0', 'output')]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_model takes a torch.nn.Module, not {type(model).__name__}.")
    if quantized_layers(model) or conversions_in(model):
        raise SettingError("This model is already quantized. Call set_policy or recover on the whole of it.")
    check_flag("keep_original", keep_original)
    policy = as_policy(policy)
    for module in model.modules():  # or its first call would take its quantized class away
        finish_lazy(module)
    original = {name: x.detach().to("cpu", copy=True) for name, x in _tensors(model).items()} if keep_original else None
    record = Conversion(dict(policy.replace), policy.fold_bn, original)
    try:
        replace_modules(model, policy, record.replaced)
        if policy.fold_bn:
            record.folds = fold_batch_norms(model, record.folded, policy.fold_bn == "live", policy.integer_inference)
        plan = make_plan(model, policy)
    except BaseException:
        for layer in live_layers(model):
            unfold(layer)
        record.folded.undo()
        record.replaced.undo()
        raise
    if not keep_original and policy.fold_bn != "live":  # the folded weights are the only ones from here on
        record.folded = Changes()
    install(model, plan, policy, record)
    record.hook_into(model)
    if record.folds:
        model.register_load_state_dict_pre_hook(before_loading)
    return model


@torch.inference_mode(False)
def set_policy(model: Model, policy: Policy | Rule) -> Model:
    """Give `model` the quantizers of another policy, as in the middle of training. A float model is quantized.

    Parameters, optimizers and replaced modules stay, and nothing more is replaced or folded. Observed ranges and
    learned scales start afresh; to keep them, change single sites with `SiteTable.set`. A packed weight stays as it is,
    so the policy must give it the same codec. GPTQ's scales stay wherever the codec and the axis do. Merged adapters
    are unmerged first. For a compiled model, call `torch.compiler.reset()` afterwards.
    """
    record = Conversion.of(model)
    if record is None:
        return quantize_model(model, policy)
    policy = as_policy(policy)
    if policy.fold_bn is True and live_layers(model):
        raise SettingError("set_policy changes quantizers only. To end fold_bn=live, call finish_folding first.")
    if (policy.replace and policy.replace != record.replace) or (policy.fold_bn and not record.fold_bn):
        raise SettingError("set_policy changes quantizers only. To replace or fold, call recover and quantize_model.")
    replan(model, policy, record)
    return model


@torch.inference_mode(False)
def finish_folding(model: Model) -> Model:
    """End `fold_bn="live"`: each such layer gets the weight and bias that it computes with in eval mode, in place.

    Its results in eval mode stay the same to the bit. Those parameters are new, so an old optimizer does not hold them.
    """
    for module in list(model.modules()):
        if (record := Conversion.of(module)) is not None and (layers := live_layers(module)):
            for layer in layers:
                fold_for_good(layer, record.folded)
            if record.original is None:
                record.folded = Changes()
    for layer in live_layers(model):  # a part of a quantized model
        fold_for_good(layer, Changes())
    return model


def recover(model: Model) -> Model:
    """Take the quantizers off and put replaced modules back. A model that is not quantized is left alone.

    After `keep_original=True`, the parameters and buffers get their old values too, and BatchNorm is unfolded.
    Otherwise only a live fold is undone, and a packed weight comes back with its quantized values and a warning. Merged
    adapters are unmerged first.
    """
    records = conversions_in(model)
    if (names := unpack(model)) and not (records and all(each.original is not None for each in records.values())):
        warnings.warn(f"These were packed, so they come back quantized: {listed(names)}.", stacklevel=2)
    for module, record in [(model.get_submodule(path), record) for path, record in records.items()]:
        _undo(module, record)
    take_quantizers_off(model)  # a part of a quantized model
    return model


def strip(model: nn.Module) -> None:
    """Take the quantizers off, but leave the weights, and the modules that have taken the place of others."""
    finish_folding(model)
    for path in conversions_in(model):
        remove_hooks(model.get_submodule(path), before_loading)
    take_quantizers_off(model)


def _undo(model: nn.Module, record: Conversion) -> None:
    detach(model, record.attached)
    remove_hooks(model, Conversion.before, Conversion.after, before_loading)
    for layer in live_layers(model):
        unfold(layer)
    like = next(model.parameters(), None)
    for changes in (record.folded, record.replaced):
        returning = {module for module, _, _ in changes.earlier}
        changes.undo()
        if like is not None and any(p.device != like.device for module in returning for p in module.parameters()):
            model.to(like.device)
    with torch.no_grad():
        for name, tensor in _tensors(model).items():
            if record.original is not None and name in record.original:
                tensor.copy_(record.original[name])


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())
