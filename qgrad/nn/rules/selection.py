"""Works out which rule of a policy governs each layer of a model."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from qgrad.errors import SettingError, choices, within
from qgrad.nn.layers.adapters import BASE, is_adapter
from qgrad.nn.layers.folded import LiveFold
from qgrad.nn.quantizers.quantizer import Quantizer
from qgrad.nn.rules.parts import adapters_of, block_matrices
from qgrad.nn.rules.policy import Policy, Rule

# Most language models have a class of their own for these, such as LlamaRMSNorm, which does not derive from torch's.
_REWRITTEN = ("LayerNorm", "RMSNorm")


@dataclass(eq=False)
class Layer:
    """A module, with every path that leads to it.

    Attributes:
        former_paths: Those that it had before one of peft's adapters took its place. Rules still find it by them.
    """

    module: nn.Module
    paths: list[str] = field(default_factory=list)
    former_paths: list[str] = field(default_factory=list)

    @property
    def owns_parameters(self) -> bool:
        """Whether it has parameters of its own, rather than only its children's."""
        return any(p is not None for p in self.module._parameters.values()) or is_parametrized(self.module)

    @property
    def converts_itself(self) -> bool:
        """Whether its class defines `to_quantized`."""
        return callable(getattr(type(self.module), "to_quantized", None))


def layers_of(model: nn.Module) -> list[Layer]:
    """The modules of `model` in order, without quantizers, folded norms and the insides of parametrizations."""
    layers: dict[int, Layer] = {}

    def visit(module: nn.Module, path: str, former: str | None = None) -> None:
        (layer := layers.setdefault(id(module), Layer(module))).paths.append(path)
        wraps = BASE in module._modules and is_adapter(module)
        layer.former_paths += [former] if former and not wraps else []
        for name, child in () if isinstance(module, LiveFold) else module._modules.items():
            if child is not None and not _is_plumbing(child):
                visit(child, f"{path}.{name}" if path else name, (former or path) if wraps and name == BASE else None)

    visit(model, "")
    return list(layers.values())


def _is_plumbing(module: nn.Module | None) -> bool:
    if isinstance(module, nn.ModuleDict) and len(module):
        return all(isinstance(child, ParametrizationList) for child in module.values())
    return isinstance(module, Quantizer)


def has_type(module: nn.Module, kind: type | str, exactly: bool = False) -> bool:
    """Whether `module` is an instance of the class `kind` or of one so named; unless `exactly`, or a norm like it."""
    if isinstance(kind, type):
        return isinstance(module, kind)
    name, names = kind.rpartition(".")[2], [cls.__name__ for cls in type(module).__mro__]
    if kind in _REWRITTEN and not exactly and all(map(_is_plumbing, module._modules.values())):
        return any(kind in each for each in names)
    return name in names


def check_type_name(kind: type | str, layers: list[Layer]) -> None:
    """Raise for a name that is neither in the model nor in `torch.nn`: it can only be a typing mistake."""
    is_known = not isinstance(kind, str) or hasattr(nn, kind.rpartition(".")[2])
    if not is_known and not any(has_type(layer.module, kind) for layer in layers):
        raise SettingError(f"The model has no layer of type '{kind}'. {choices(kind, _type_names(layers))}")


def _type_names(layers: list[Layer]) -> list[str]:
    return [type(layer.module).__name__.removeprefix("Quantized") for layer in layers]


def _selected(rule: Rule, layers: list[Layer], for_calls: bool = False) -> list[Layer]:
    patterns, kinds, positions = (rule.selector(name) for name in ("match", "types", "index"))
    owners = [layer for layer in layers if layer.owns_parameters]
    indexed = [owners[position] for position in positions if -len(owners) <= position < len(owners)]
    part = None if rule.part is None else _modules_of(rule.part, layers[0].module)

    def selects(layer: Layer) -> bool:
        paths = layer.paths + layer.former_paths
        named = any(path in patterns for path in paths)
        matched = named or any(fnmatchcase(path, pattern) for path in paths for pattern in patterns)
        return (
            (matched or not patterns)
            and (layer in indexed or not positions)
            and (part is None or layer.module in part)
            and (
                any(has_type(layer.module, kind) for kind in kinds)
                if kinds
                else for_calls or named or layer.owns_parameters or layer.converts_itself
            )
        )

    return list(filter(selects, layers))


def _modules_of(part: str, model: nn.Module) -> set[nn.Module]:
    if part == "adapters":
        return adapters_of(model)
    if not (matrices := set(block_matrices(model))):  # even for an optional rule, or all would stay in float unseen
        raise SettingError(
            f"part={part} needs linear layers besides the head, or convolutions besides the first, and the model has "
            "none. Select its layers by match or types, or use policy=weights_only."
        )
    return matrices if part == "block_matrices" else set(model.modules()) - matrices


def _check_selectors(rule: Rule, layers: list[Layer]) -> None:
    """Each item of a list must find something, or one mistyped name among several would go unnoticed."""
    paths = [path for layer in layers for path in layer.paths]
    for pattern in rule.selector("match"):
        if pattern not in paths and not any(fnmatchcase(path, pattern) for path in paths):
            raise SettingError(f"match='{pattern}' matches no layer. {choices(pattern, filter(None, paths))}")
    for kind in rule.selector("types"):
        check_type_name(kind, layers)
    owners = sum(layer.owns_parameters for layer in layers)
    for position in rule.selector("index"):
        if not -owners <= position < owners:
            raise SettingError(f"index={position} matches no layer: the model has {owners} with parameters.")


def _why_empty(rule: Rule, layers: list[Layer]) -> str:
    if rule.part is not None and not (rule.match or rule.types or rule.index):
        return f"The model has no layer with parameters in part={rule.part}."
    if kinds := rule.selector("types"):
        return f"It matches no layer of those types. {choices(kinds[0], _type_names(layers))}"
    owners = (layer.paths[0] for layer in layers if layer.owns_parameters)
    return f"It matches no layer that owns parameters; others need types or an exact path. {choices('', owners)}"


def assign_rules(layers: list[Layer], policy: Policy) -> dict[Layer, str | None]:
    """The name of the rule that governs each covered layer; None stands for the default."""
    assigned: dict[Layer, str | None] = {}
    for name, rule in policy.rules.items():
        if not rule.governs_layers:
            continue
        selected = _selected(rule, layers)
        if not rule.optional:
            try:
                _check_selectors(rule, layers)
                if not selected:
                    raise SettingError(_why_empty(rule, layers))
                if all(layer in assigned for layer in selected):
                    earlier = ", ".join(dict.fromkeys(f"'{assigned[layer]}'" for layer in selected))
                    raise SettingError(f"It is wholly shadowed by {earlier}. Move it up, or remove it.")
            except SettingError as error:
                raise SettingError(f"The rule '{name}' has no effect: {error}") from None
        for layer in selected:
            assigned.setdefault(layer, name)
    if policy.default is not None:
        for layer in layers:
            if layer.owns_parameters or layer.converts_itself:
                assigned.setdefault(layer, None)
    return assigned


def assign_calls(layers: list[Layer], policy: Policy) -> dict[Layer, dict[str, str | None]]:
    """For each module, the name of the rule that governs each of its operations, and its attention.

    The first rule that selects a module and names an operation wins it. None stands for the default.
    """
    assigned: dict[Layer, dict[str, str | None]] = {}
    rules: list[tuple[str | None, Rule | None]] = [*policy.rules.items(), (None, policy.default)]
    for name, rule in rules:
        if rule is None or not (wanted := [*rule.selector("ops"), *["attention"] * (rule.attention is not None)]):
            continue
        selected = _selected(rule, layers, for_calls=True)
        pairs = [(layer, operation) for layer in selected for operation in wanted]
        if not rule.optional and name is not None:
            with within(f"The rule '{name}' has no effect"):
                _check_selectors(rule, layers)
                if not selected:
                    raise SettingError(_why_empty(rule, layers))
                if all(operation in assigned.get(layer, ()) for layer, operation in pairs):
                    earlier = ", ".join(dict.fromkeys(f"'{assigned[layer][operation]}'" for layer, operation in pairs))
                    raise SettingError(f"It is wholly shadowed by {earlier}. Move it up, or remove it.")
        for layer, operation in pairs:
            assigned.setdefault(layer, {}).setdefault(operation, name)
    return assigned
