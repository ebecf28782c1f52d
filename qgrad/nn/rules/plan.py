"""Works out each layer's quantizers from a policy, and checks them. It changes nothing."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from qgrad.common.torch_private import AnyTransposedConvolution
from qgrad.errors import SettingError, choices, within
from qgrad.metrics.site import Address
from qgrad.nn.calls.layer_calls import CALLS
from qgrad.nn.graph.tracing import Untraceable, traces
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.experts import expert_roles, known_layout
from qgrad.nn.layers.state import CALL_NUMBERS
from qgrad.nn.layers.stock import quantized_class
from qgrad.nn.layers.walking import Layer, layers_of
from qgrad.nn.products.matmuls import MATMULS
from qgrad.nn.products.stacks import EXPERTS, ExpertSites
from qgrad.nn.quantizers.families import PerCall, check_range_per_site
from qgrad.nn.quantizers.quantizer import PARAMETER_ROLES, Quantizer, quantizers_of
from qgrad.nn.rules.call_plan import plan_calls
from qgrad.nn.rules.integer_plan import place_for_integers
from qgrad.nn.rules.plan_record import Plan
from qgrad.nn.rules.policy import Policy, Rule
from qgrad.nn.rules.selection import assign_rules

_RESERVED = ("input", "output", MATMULS, CALLS, EXPERTS, CALL_NUMBERS)
_OTHER_PRODUCTS = (AnyTransposedConvolution, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)
_NO_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def make_plan(model: nn.Module, policy: Policy) -> Plan:
    """The quantizers that `policy` gives each layer of `model`. It checks everything, and changes nothing."""
    layers = layers_of(model)
    assigned, plan, unknown, in_float = assign_rules(layers, policy), Plan(multipliers=policy.multipliers), [], []
    governed: dict[str | None, list[Layer]] = {name: [] for name in (*policy.rules, None)}
    for layer, name in assigned.items():
        governed[name].append(layer)
    for layer in layers:
        if layer not in assigned or plan.replaces(layer):
            continue
        name = assigned[layer]
        rule = policy.rule_named(name)
        by_role = rule.quantizers()
        if rule.carrier == "float32":
            plan.in_float32.add(layer)
        if layer.former_paths and _adapter_has_the_rule(layer, rule, governed[name]):
            by_role = {role: each for role, each in by_role.items() if role in PARAMETER_ROLES}
        matmuls = _matmuls_for(layer, rule, bool(by_role))
        matmuls |= _experts_for(layer, rule, by_role)
        if rule.changes_matmuls and not matmuls:
            in_float += _matrices_of(layer)
        if layer.converts_itself and by_role:
            plan.replacements[layer] = _own_conversion(layer, by_role)
            continue
        if quantizers := _quantizers_for(layer, rule, by_role) | matmuls:
            _check_attachable(layer, quantizers)
            plan.quantizers[layer] = quantizers
        if "weight" in by_role:
            unknown += _parameters_without_role(layer, rule)
    for name, rule in policy.rules.items():
        if not rule.optional and rule.governs_layers:
            _check_effect(name, rule, policy, governed[name], plan)
    if policy.default is not None:
        _check_parameter_names("default", policy.default, layers)
        heirs = [layer for layer, name in assigned.items() if name is None or policy.rules[name].inherit]
        _check_matmuls_effect("default", policy.default, heirs, plan)
    for layer, calls in plan_calls(layers, policy).items():
        if not plan.replaces(layer):
            _check_attachable(layer, {})
            plan.quantizers.setdefault(layer, {})[CALLS] = calls
    if policy.integer_inference:
        place_for_integers(layers, assigned, policy, plan)
    else:
        _grow_learned_calls(model, plan)
    if in_float:
        warnings.warn(
            "matmuls and accumulate apply to linear, convolutional, attention and experts' layers, so a product with "
            f"these parameters stays in float: {', '.join(in_float)}. An earlier rule for their layers ends this "
            "warning.",
            stacklevel=4,
        )
    if unknown:
        warnings.warn(
            f"These parameters are neither a weight nor a bias, and stay in float: {', '.join(unknown)}. To quantize "
            "one, name it in a rule's `parameters`; with None there, this warning goes too.",
            stacklevel=4,
        )
    return plan


def _grow_learned_calls(model: nn.Module, plan: Plan) -> None:
    """Make the sites of later calls now if they have parameters, so that an optimizer made before any pass has them."""
    families = [(layer, each) for layer, own in plan.quantizers.items() for each in own.values()]
    learned = [(layer, each) for layer, each in families if isinstance(each, PerCall) and list(each.parameters())]
    if learned:
        with suppress(Untraceable):  # the first steps then refuse a site that no optimizer holds
            calls = traces(model, training=True)[0].calls
            for layer, family in learned:
                for number in range(calls[layer.paths[0]]):
                    family.of_call(number, None)


def _adapter_has_the_rule(layer: Layer, rule: Rule, governed: list[Layer]) -> bool:
    """Whether an exact path gives the rule to the adapter around `layer` too, which then quantizes the activations."""
    exact = set(layer.former_paths).intersection(rule.selector("match"))
    return bool(exact) and any(exact.intersection(other.paths) for other in governed)


def _own_conversion(layer: Layer, by_role: dict[str, Quantizer]) -> nn.Module:
    if "" in layer.paths:
        raise SettingError("The model itself cannot be replaced by its to_quantized. Wrap it in an nn.Sequential.")
    module: Any = layer.module
    new = module.to_quantized({role: each.copy_for(Address(layer.paths[0], role)) for role, each in by_role.items()})
    if not isinstance(new, nn.Module) or new is module:
        raise SettingError(
            f"{type(module).__name__}.to_quantized must return a new module, and leave its own as it is."
        )
    return new


def _quantizers_for(layer: Layer, rule: Rule, by_role: dict[str, Quantizer]) -> dict[str, Any]:
    named, layout = rule.named_quantizers(), _layout(layer, rule)
    if not by_role and not named:
        return {}
    cls, path = quantized_class(type(layer.module)), layer.paths[0]
    roles = _roles(layer, layout)
    wanted = {name: by_role.get(role) for name, role in roles.items()}
    wanted |= {name: q for name, q in named.items() if layer.module._parameters.get(name) is not None}

    def site(role: str, template: Quantizer) -> nn.Module:
        own = template.copy_for(Address(path, role))
        return PerCall(own) if rule.per_call else own

    inputs = {"input": site("input", by_role["input"])} if "input" in by_role and cls.inputs != () else {}
    outputs = {role: site(role, by_role["output"]) for role in cls.outputs if "output" in by_role}
    own = {
        name: quantizer.copy_for(Address(path, roles.get(name, "weight"), name))
        for name, quantizer in wanted.items()
        if quantizer is not None and quantizer.is_active
    }
    for name, quantizer in own.items():
        if layout is not None and getattr(layer.module, name).dim() == 3 and quantizer.axis is None:
            with within(f"The layer '{path}'"):
                quantizer.quantize_per_expert(layout)
    return inputs | own | outputs


def _layout(layer: Layer, rule: Rule) -> str | None:
    return rule.stacked or known_layout(layer.module)


def _roles(layer: Layer, layout: str | None) -> dict[str, str]:
    roles = quantized_class(type(layer.module)).parameter_roles(layer.module)
    return roles if layout is None else expert_roles(layer.module) | roles


def _matmuls_for(layer: Layer, rule: Rule, has_roles: bool) -> dict[str, nn.Module]:
    if not rule.changes_matmuls:
        return {}
    if isinstance(layer.module, _OTHER_PRODUCTS) or (layer.converts_itself and has_roles):
        raise SettingError(
            f"matmuls and accumulate do not support the layer '{layer.paths[0]}', a {type(layer.module).__name__}. "
            "Leave it out with an earlier rule."
        )
    return {MATMULS: rule.layer_matmuls(layer.paths[0])} if quantized_class(type(layer.module)).takes_matmuls else {}


def _experts_for(layer: Layer, rule: Rule, by_role: dict[str, Quantizer]) -> dict[str, ExpertSites]:
    layout, path = _layout(layer, rule), layer.paths[0]
    stacks = [name for name, role in expert_roles(layer.module).items() if role == "weight"] if layout else []
    if layout is None or not stacks:
        return {}
    sites, shapes = ExpertSites(path, stacks, layout), [getattr(layer.module, name).shape for name in stacks]
    for name, shape in zip(stacks, shapes, strict=True):
        reads_the_layers_input = name == stacks[0] or (shape == shapes[0] and name != stacks[-1])  # as a gate's does
        if "input" in by_role and not reads_the_layers_input:
            sites.add(name, "input", by_role["input"])
        if rule.changes_matmuls:
            sites.add(name, MATMULS, rule.layer_matmuls(path))
    return {EXPERTS: sites} if sites._modules else {}


def _matrices_of(layer: Layer) -> list[str]:
    parameters = () if isinstance(layer.module, _NO_PRODUCTS) else layer.module.named_parameters(recurse=False)
    return [layer.name_of(name) for name, p in parameters if sum(n > 1 for n in p.shape) > 1]


def _check_matmuls_effect(name: str, rule: Rule, layers: list[Layer], plan: Plan) -> None:
    if rule.changes_matmuls and not any(plan.quantizers.get(each, {}).keys() & {MATMULS, EXPERTS} for each in layers):
        raise SettingError(
            f"The rule '{name}' gives matmuls or accumulate, but governs no linear, convolutional or attention layer."
        )


def _parameters_without_role(layer: Layer, rule: Rule) -> list[str]:
    known = _roles(layer, _layout(layer, rule))
    # A weight that is known is computed from parameters such as weight_g.
    known |= {f"{name}_{part}": "" for name in known for part in ("g", "v", "orig")}
    names = [name for name, _ in layer.module.named_parameters(recurse=False)]
    return [layer.name_of(name) for name in names if name not in known and name not in rule.parameters]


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
    owned, roles = _owned_names(layers), policy.rule_named(name).quantizers()
    if roles and not any(layer in plan.quantizers or layer in plan.replacements for layer in layers):
        hint = f" Name one of {', '.join(owned)} in `parameters`." if owned else ""
        raise SettingError(f"The rule '{name}' has no effect: its layers have no {' or '.join(roles)}.{hint}")
    if rule.stacked and not any(expert_roles(layer.module) for layer in layers):
        raise SettingError(f"The rule '{name}' has stacked, but its layers have no parameter of three axes.")
    if rule.per_call and not roles.keys() & {"input", "output"}:
        raise SettingError(f"The rule '{name}' has per_call, which is for the roles input and output, and for ops.")
    if "weight" in rule.quantizers() and not any(layer.owns_parameters or layer.converts_itself for layer in layers):
        warnings.warn(f"The rule '{name}' gives a weight codec to layers that have no parameters.", stacklevel=5)


def _check_attachable(layer: Layer, quantizers: dict[str, Any]) -> None:
    module, name = layer.module, f"The layer '{layer.paths[0]}'"
    if isinstance(module, torch.jit.ScriptModule):
        raise SettingError(f"{name} is TorchScript. Quantize the model before scripting or tracing it.")
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        raise SettingError(f"{name} is lazy. Run one batch through the model before quantizing it.")
    if "forward" in vars(module):
        raise SettingError(f"{name} has had its forward patched. Quantize the model before patching it.")
    if hasattr(module, "quantizers") and not isinstance(module, QuantizedLayer):
        raise SettingError(f"{name} has an attribute 'quantizers', which qgrad needs. Rename it.")
    for key, part in quantizers.items():
        for quantizer in quantizers_of(part):
            if quantizer.address.parameter and (key in _RESERVED or hasattr(nn.ModuleDict, key)):
                raise SettingError(f"{name} has a parameter '{key}', a name that qgrad needs. Rename it.")
            check_range_per_site(quantizer)
