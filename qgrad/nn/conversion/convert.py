"""Quantizes a model in place, changes its precision, and gives the float model back."""

import warnings
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qgrad.codecs import already_coded
from qgrad.common.torch_private import remove_hooks
from qgrad.errors import SettingError, check_flag
from qgrad.metrics import meter
from qgrad.nn.conversion.folding import fold_batch_norms, fold_for_good, live_layers, unfold
from qgrad.nn.conversion.install import attach, detach
from qgrad.nn.conversion.late_layers import LateLayers
from qgrad.nn.conversion.pack import carry_over, unpack
from qgrad.nn.conversion.replace import Changes, replace_modules
from qgrad.nn.conversion.survey import FirstPass
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.packed_parameters import listed
from qgrad.nn.quantizers.quantizer import quantizers_of
from qgrad.nn.rules.call_plan import expected_calls
from qgrad.nn.rules.plan import Plan, make_plan
from qgrad.nn.rules.policy import Policy, Rule, as_policy

Model = TypeVar("Model", bound=nn.Module)

_RECORD = "_qgrad_conversion"


@dataclass
class _Conversion:
    """What `recover` needs. It lives on the model, so it follows copies and pickles."""

    replace: dict[Any, Any]
    fold_bn: bool | str
    original: dict[str, Tensor] | None
    replaced: Changes = field(default_factory=Changes)
    folded: Changes = field(default_factory=Changes)
    attached: Changes = field(default_factory=Changes)
    first_pass: FirstPass | None = None


@torch.inference_mode(False)  # or the quantizers' buffers could never change outside it
def quantize_model(model: Model, policy: Policy | Rule, keep_original: bool = False) -> Model:
    """Attach the quantizers of `policy`, or of a lone rule, to `model` in place, and return it.

    Parameters stay what they were: float masters that are quantized on each read. So `state_dict` keys, tied
    weights, hooks and existing optimizers are unaffected; only `fold_bn` and learned scales make new parameters.
    If the policy is refused, nothing is changed.

    Args:
        keep_original: Keep a copy of the parameters and buffers on the CPU, for `recover` to put back.

    >>> model = quantize_model(nn.Sequential(nn.Linear(3, 2)), Rule(weight="q2.6", output="q4.4"))
    >>> [(site.path, site.role) for site in sites(model)]
    [('0', 'weight'), ('0', 'output')]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_model takes a torch.nn.Module, not {type(model).__name__}.")
    if any(isinstance(module, QuantizedLayer) or _RECORD in vars(module) for module in model.modules()):
        raise SettingError("This model is already quantized. Call set_policy or recover on the whole of it.")
    check_flag("keep_original", keep_original)
    policy = as_policy(policy)
    original = {name: x.detach().to("cpu", copy=True) for name, x in _tensors(model).items()} if keep_original else None
    record = _Conversion(dict(policy.replace), policy.fold_bn, original)
    try:
        replace_modules(model, policy, record.replaced)
        if policy.fold_bn:
            fold_batch_norms(model, record.folded, policy.fold_bn == "live", into_linears=policy.integer_inference)
        plan = make_plan(model, policy)
    except BaseException:
        for layer in live_layers(model):
            unfold(layer)
        record.folded.undo()
        record.replaced.undo()
        raise
    if not keep_original and policy.fold_bn != "live":  # the folded weights are the only ones from here on
        record.folded = Changes()
    _install(model, plan, policy, record)
    vars(model)[_RECORD] = record
    model.register_forward_pre_hook(meter.begin_pass)
    model.register_forward_hook(meter.end_pass, always_call=True)
    return model


@torch.inference_mode(False)
def set_policy(model: Model, policy: Policy | Rule) -> Model:
    """Give `model` the quantizers of another policy, as in the middle of training.

    Parameters, optimizers and replaced modules stay. Observed ranges and learned scales start afresh. A packed weight
    stays as it is, so the policy must give it the same codec. GPTQ's scales stay wherever the codec does.
    """
    record: _Conversion | None = vars(model).get(_RECORD)
    if record is None:
        return quantize_model(model, policy)
    policy = as_policy(policy)
    if policy.fold_bn is True and live_layers(model):
        raise SettingError("set_policy changes quantizers only. To end fold_bn=live, call finish_folding first.")
    if (policy.replace and policy.replace != record.replace) or (policy.fold_bn and not record.fold_bn):
        raise SettingError("set_policy changes quantizers only. To replace or fold, call recover and quantize_model.")
    # Plan on the modules as they were, but be ready to go on unchanged if the policy is refused.
    current = [(module, name, getattr(module, name)) for module, name, _ in record.attached.earlier]
    record.attached.undo()
    try:
        plan = make_plan(model, policy)
        carry_over(model, plan)
    except BaseException:
        for change in current:
            record.attached.set(*change)
        raise
    _install(model, plan, policy, record)
    if any(list(quantizer.parameters()) for quantizer in quantizers_of(model) if quantizer.packed is None):
        warnings.warn(
            "The learned scales are new parameters. They train only once an optimizer holds them.", stacklevel=2
        )
    return model


@torch.inference_mode(False)
def finish_folding(model: Model) -> Model:
    """End `fold_bn="live"`: each such layer gets the weight and bias that it computes with in eval mode, in place.

    Its results in eval mode stay the same to the bit. Those parameters are new, so an old optimizer does not hold them.
    """
    for module in list(model.modules()):
        if (record := vars(module).get(_RECORD)) is not None and (layers := live_layers(module)):
            for layer in layers:
                fold_for_good(layer, record.folded)
            record.folded = Changes() if record.original is None else record.folded
    for layer in live_layers(model):  # a part of a quantized model
        fold_for_good(layer, Changes())
    return model


def _install(model: nn.Module, plan: Plan, policy: Policy, record: _Conversion) -> None:
    """Put the plan's quantizers in the place of any that the model has."""
    coded = already_coded.records_of(model.parameters())
    if _RECORD in vars(model):
        detach(model, record.attached)
    attach(model, plan, record.attached)
    already_coded.announce(coded)
    remove_hooks(model, LateLayers.check, FirstPass.before, FirstPass.after)
    model.register_forward_pre_hook(LateLayers(model).check)
    record.first_pass = FirstPass(expected_calls(policy))
    model.register_forward_pre_hook(record.first_pass.before)
    model.register_forward_hook(record.first_pass.after, always_call=True)


def first_pass_of(model: nn.Module) -> FirstPass | None:
    """What watches the first pass of `model`, or of the quantized model that it wraps."""
    return next((vars(module)[_RECORD].first_pass for module in model.modules() if _RECORD in vars(module)), None)


def recover(model: Model) -> Model:
    """Take the quantizers off and put replaced modules back. A model that is not quantized is left alone.

    After `keep_original=True`, the parameters and buffers get their old values too, and BatchNorm is unfolded.
    Otherwise a packed weight comes back with its coded values.
    """
    records = [vars(module)[_RECORD] for module in model.modules() if _RECORD in vars(module)]
    if (names := unpack(model)) and not (records and all(each.original is not None for each in records)):
        warnings.warn(f"These were packed, so they come back with their coded values: {listed(names)}.", stacklevel=2)
    for module in list(model.modules()):
        record: _Conversion | None = vars(module).pop(_RECORD, None)
        if record is not None:
            _undo(module, record)
    detach(model, Changes())  # a part of a quantized model
    return model


def strip(model: nn.Module) -> None:
    """Take the quantizers off, but leave the weights, and the modules that have taken the place of others."""
    finish_folding(model)
    for module in list(model.modules()):
        if vars(module).pop(_RECORD, None) is not None:
            _undo(module, _Conversion({}, False, None))
    detach(model, Changes())


def _undo(model: nn.Module, record: _Conversion) -> None:
    detach(model, record.attached)
    remove_hooks(model, meter.begin_pass, meter.end_pass, LateLayers.check, FirstPass.before, FirstPass.after)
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
