"""Gives each layer the quantizers that a policy means for it, and takes them away again."""

import warnings
from typing import Any

import torch
from torch import nn

from qgrad.codecs import Codec
from qgrad.errors import SettingError, choices
from qgrad.nn.attached import QuantizedLayer
from qgrad.nn.attention import keep_children_running
from qgrad.nn.layers import quantized_class
from qgrad.nn.matmuls import MATMULS, LayerMatmuls
from qgrad.nn.observers import LearnedScale
from qgrad.nn.policy import Policy, Rule
from qgrad.nn.quantizer import Quantizer
from qgrad.nn.recipes import Matmuls
from qgrad.nn.rewrite import Changes
from qgrad.nn.selection import Layer, assign_rules, layers_of
from qgrad.nn.tf32 import exposure_of

Plan = dict[Layer, dict[str, Any] | nn.Module]
"""Per layer, its quantizers and its `LayerMatmuls` by slot, or the module that it has converted itself to."""

_OTHER_PRODUCTS = (nn.modules.conv._ConvTransposeNd, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)
_NO_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def make_plan(model: nn.Module, policy: Policy) -> Plan:
    """Work out and check everything, but change nothing."""
    layers = layers_of(model)
    assigned, plan, unknown, unreached = assign_rules(layers, policy), Plan(), [], []
    for layer in layers:
        taken = [path for done in plan for path in done.paths if isinstance(plan[done], nn.Module)]
        if layer not in assigned or any(layer.paths[0].startswith(f"{path}.") for path in taken):
            continue
        name = assigned[layer]
        rule = policy.default if name is None else policy.rules[name]
        assert rule is not None
        by_role = rule.quantizers(policy.default)
        named = (policy.default.named_quantizers() if rule.inherit and policy.default else {}) | rule.named_quantizers()
        matmuls = _matmuls_for(layer, rule, policy, bool(by_role))
        if any(rule.arithmetic(policy.default)) and not matmuls:
            unreached += _matrices_of(layer)
        if layer.converts_itself and by_role:
            plan[layer] = _own_conversion(layer, by_role)
        elif quantizers := _quantizers_for(layer, named, by_role) | matmuls:
            _check_attachable(layer, quantizers)
            plan[layer] = quantizers
        if "weight" in by_role and not layer.converts_itself:
            unknown += _parameters_without_role(layer, named)
    for name, rule in policy.rules.items():
        if not rule.optional:
            _check_effect(name, rule, policy, [layer for layer in assigned if assigned[layer] == name], plan)
    if policy.default is not None:
        _check_parameter_names("default", policy.default, layers)
        heirs = [layer for layer, name in assigned.items() if name is None or policy.rules[name].inherit]
        _check_matmuls_effect("default", policy.default, heirs, plan)
    if unreached:
        warnings.warn(
            f"matmuls and accumulate reach only linear, convolutional and attention layers, so any product with these "
            f"parameters stays in float: {', '.join(unreached)}. An earlier rule for their layers ends this warning.",
            stacklevel=4,
        )
    if unknown:
        warnings.warn(
            f"These parameters are neither a weight nor a bias, and stay in float: {', '.join(unknown)}. To quantize "
            "one, name it in a rule's `parameters`; with None there, this warning goes too.",
            stacklevel=4,
        )
    return plan


def _own_conversion(layer: Layer, by_role: dict[str, Quantizer]) -> nn.Module:
    if "" in layer.paths:
        raise SettingError("The model itself cannot be replaced by its to_quantized. Wrap it in an nn.Sequential.")
    module: Any = layer.module
    new = module.to_quantized({role: quantizer.copy_for(layer.paths[0], role) for role, quantizer in by_role.items()})
    if not isinstance(new, nn.Module) or new is module:
        raise SettingError(
            f"{type(module).__name__}.to_quantized must return a new module, and leave its own as it is."
        )
    return new


def _quantizers_for(
    layer: Layer, named: dict[str, Quantizer | None], by_role: dict[str, Quantizer]
) -> dict[str, Quantizer]:
    if not by_role and not named:
        return {}
    cls, path = quantized_class(type(layer.module)), layer.paths[0]
    roles = cls.parameter_roles(layer.module)
    wanted = {name: by_role.get(role) for name, role in roles.items()}
    wanted |= {name: q for name, q in named.items() if layer.module._parameters.get(name) is not None}
    inputs = {"input": by_role["input"].copy_for(path, "input")} if "input" in by_role and cls.inputs != () else {}
    outputs = {slot: by_role["output"].copy_for(path, slot) for slot in cls.outputs if "output" in by_role}
    own = {name: q.copy_for(path, roles.get(name, "weight"), name) for name, q in wanted.items() if q and q.is_active}
    return inputs | own | outputs


def _matmuls_for(layer: Layer, rule: Rule, policy: Policy, has_roles: bool) -> dict[str, Any]:
    matmuls, accumulator = rule.arithmetic(policy.default)
    if matmuls is None and accumulator is None:
        return {}
    if isinstance(layer.module, _OTHER_PRODUCTS) or (layer.converts_itself and has_roles):
        raise SettingError(
            f"matmuls and accumulate cannot reach into the layer '{layer.paths[0]}', a {type(layer.module).__name__}. "
            "Leave it out with an earlier rule."
        )
    if not quantized_class(type(layer.module)).takes_matmuls:
        return {}
    return {MATMULS: LayerMatmuls(layer.paths[0], matmuls or Matmuls(), accumulator)}


def _matrices_of(layer: Layer) -> list[str]:
    parameters = () if isinstance(layer.module, _NO_PRODUCTS) else layer.module.named_parameters(recurse=False)
    return [f"{layer.paths[0]}.{name}".lstrip(".") for name, p in parameters if sum(n > 1 for n in p.shape) > 1]


def _check_matmuls_effect(name: str, rule: Rule, layers: list[Layer], plan: Plan) -> None:
    slots = [plan.get(layer) for layer in layers]
    asks_for_some = isinstance(rule.matmuls, Matmuls) or isinstance(rule.accumulate, Codec)
    if asks_for_some and not any(isinstance(own, dict) and MATMULS in own for own in slots):
        raise SettingError(
            f"The rule '{name}' gives matmuls or accumulate, but governs no linear, convolutional or attention layer."
        )


def _parameters_without_role(layer: Layer, named: dict[str, Quantizer | None]) -> list[str]:
    known = quantized_class(type(layer.module)).parameter_roles(layer.module)
    # Parameters such as weight_g are the makings of a weight that is known.
    known |= {f"{name}_{part}": "" for name in known for part in ("g", "v", "orig")}
    names = [name for name, _ in layer.module.named_parameters(recurse=False)]
    return [f"{layer.paths[0]}.{name}".lstrip(".") for name in names if name not in known and name not in named]


def _owned_names(layers: list[Layer]) -> list[str]:
    return list(dict.fromkeys(name for layer in layers for name, _ in layer.module.named_parameters(recurse=False)))


def _check_parameter_names(name: str, rule: Rule, layers: list[Layer]) -> None:
    owned = _owned_names(layers)
    for parameter in rule.parameters:
        if parameter not in owned:
            raise SettingError(f"The rule '{name}' finds no parameter '{parameter}'. {choices(parameter, owned)}")


def _check_effect(name: str, rule: Rule, policy: Policy, layers: list[Layer], plan: Plan) -> None:
    _check_parameter_names(name, rule, layers)
    _check_matmuls_effect(name, rule, layers, plan)
    owned, roles = _owned_names(layers), rule.quantizers(policy.default)
    if roles and not any(layer in plan for layer in layers):
        hint = f" Name one of {', '.join(owned)} in `parameters`." if owned else ""
        raise SettingError(f"The rule '{name}' has no effect: its layers have no {' or '.join(roles)}.{hint}")
    if "weight" in rule.quantizers() and not any(layer.owns_parameters or layer.converts_itself for layer in layers):
        warnings.warn(f"The rule '{name}' gives a weight codec to layers that have no parameters.", stacklevel=5)


def _check_attachable(layer: Layer, quantizers: dict[str, Quantizer]) -> None:
    module, name = layer.module, f"The layer '{layer.paths[0]}'"
    if isinstance(module, torch.jit.ScriptModule):
        raise SettingError(f"{name} is TorchScript. Quantize the model before scripting or tracing it.")
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        raise SettingError(f"{name} is lazy. Run one batch through the model before quantizing it.")
    if "forward" in vars(module):
        raise SettingError(f"{name} has had its forward patched. Quantize the model before patching it.")
    if hasattr(module, "quantizers") and not isinstance(module, QuantizedLayer):
        raise SettingError(f"{name} has an attribute 'quantizers', which qgrad needs. Rename it.")
    for slot, quantizer in quantizers.items():
        if isinstance(quantizer, LayerMatmuls):
            continue
        if quantizer.parameter_name and (slot in ("input", "output", MATMULS) or hasattr(nn.ModuleDict, slot)):
            raise SettingError(f"{name} has a parameter '{slot}', a name that qgrad needs. Rename it.")
        is_learned = isinstance(quantizer.observer, LearnedScale)
        if is_learned and not quantizer.parameter_name and getattr(quantizer.forward_codec, "grouping", None):
            raise SettingError(f"{name}: a learned scale per channel is for parameters only. Use one per tensor.")


def attach(model: nn.Module, plan: Plan, changes: Changes) -> None:
    """Carry out `plan`."""
    with_output = {
        path for layer, slots in plan.items() if isinstance(slots, dict) and "output" in slots for path in layer.paths
    }
    device = next((parameter.device for parameter in model.parameters()), None)
    for layer, slots in plan.items():
        if isinstance(slots, nn.Module):
            changes.swap(model, layer, slots)
        else:
            _swap_class(layer.module, slots, device, any(_ancestors(path) & with_output for path in layer.paths))
    for module in [layer.module for layer in layers_of(model)]:
        if isinstance(module, nn.MultiheadAttention) and not isinstance(module, QuantizedLayer):  # noqa: SIM102
            if type(module.out_proj) is not nn.modules.linear.NonDynamicallyQuantizableLinear:
                _swap_class(module, {}, device, False)
        if isinstance(module, nn.TransformerEncoderLayer):
            module.register_forward_pre_hook(keep_children_running)
        elif isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
            changes.set(module, "use_nested_tensor", False)
    for path, module in model.named_modules():
        if isinstance(module, Quantizer) and not module.path and ".quantizers." not in f".{path}":
            module.path = path  # one that the user placed by hand


def _ancestors(path: str) -> set[str]:
    parts = path.split(".") if path else []
    return {".".join(parts[:depth]) for depth in range(len(parts))}


def _swap_class(module: Any, quantizers: dict[str, Quantizer], device: torch.device | None, is_nested: bool) -> None:
    device = next((parameter.device for parameter in module.parameters()), device)
    module.__class__ = quantized_class(type(module))
    vars(module).update(quantizers=nn.ModuleDict(quantizers).train(module.training).to(device), is_nested=is_nested)
    module.tf32_exposure = exposure_of(module, quantizers)
    for name, quantizer in quantizers.items():
        if name != MATMULS and quantizer.parameter_name and isinstance(quantizer.observer, LearnedScale):
            quantizer.watch(getattr(module, name), module.weight_axes(getattr(module, name)))  # to give it its shape


def detach(model: nn.Module, changes: Changes) -> None:
    """Undo `attach`."""
    changes.undo()
    for layer in layers_of(model):
        module = layer.module
        remove_hooks(module, keep_children_running)
        if isinstance(module, QuantizedLayer):
            del vars(module)["quantizers"], vars(module)["is_nested"]
            vars(module).pop("tf32_exposure", None)
            module.__class__ = module.float_class  # type: ignore[assignment]


def remove_hooks(module: nn.Module, *functions: object) -> None:
    """Remove forward hooks by what they call: a handle would not follow a deep copy."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in functions]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
