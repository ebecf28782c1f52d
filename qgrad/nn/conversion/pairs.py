"""Finds the layers whose output goes into one norm and nowhere else."""

import itertools
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from qgrad.nn.conversion.foldable import NormFacts, facts_if_foldable, holds_statistics, is_observed, is_stock
from qgrad.nn.conversion.replace import Changes
from qgrad.nn.graph.nodes import CONSTANT, Graph, Node
from qgrad.nn.graph.tracing import Untraceable, traces
from qgrad.nn.layers.folded import LiveFold
from qgrad.nn.layers.walking import layers_of
from qgrad.nn.operations import Kind, operation_of_layer

_Chain = tuple[str, ...]
"""The paths of a layer, of the dropouts after it, and of the module that then reads its output."""


class Pair(NamedTuple):
    """A layer, the norm that can be folded into it, and the dropouts between the two that a live fold must move."""

    layer: nn.Module
    norm: nn.Module
    dropouts: tuple[nn.Module, ...]
    facts: NormFacts


def pairs_in(model: nn.Module, live: bool, into_linears: bool) -> list[Pair]:
    """The pairs of `model` that can be folded without a change to what it computes.

    Args:
        live: What it computes in training must stay too, and not only what it does in eval mode.
        into_linears: Include linear layers.
    """
    layers, hidden = layers_of(model), Changes()
    try:
        for each in layers[1:]:
            if holds_statistics(each.module):
                hidden.swap(model, each, _Opaque(each.module))
        counts = {path: len(each.paths) for each in layers for path in each.paths}
        chains = _chains_in(model, "", counts, live)
    finally:
        hidden.undo()
    owners = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    pairs = []
    for layer, *dropouts, norm in dict.fromkeys(tuple(map(model.get_submodule, chain)) for chain in chains):
        is_tied = any(owners[id(x)] > 1 for x in layer.parameters())
        if is_tied or (live and not _can_be_live(layer)) or (isinstance(layer, nn.Linear) and not into_linears):
            continue
        if (facts := facts_if_foldable(layer, norm)) is not None:
            pairs.append(Pair(layer, norm, tuple(dropouts), facts))
    return pairs


def _can_be_live(layer: nn.Module) -> bool:
    """Whether no hook sets the layer's weight, and it has none of the names that a `LiveFold` needs."""
    needed = {*dir(LiveFold), *LiveFold.__annotations__} - set(dir(nn.Module))
    return "weight" not in vars(layer) and not any(hasattr(layer, name) for name in needed if "__" not in name)


class _Opaque(nn.Module):
    """Stands for a norm in a trace, so that each call of it is one node, whatever its `forward` does."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(norm).items() if isinstance(value, int | float)})
        vars(self).update(_parameters=dict(norm._parameters), _buffers=dict(norm._buffers))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def _chains_in(module: nn.Module, path: str, counts: dict[str, int], live: bool) -> list[_Chain]:
    """The chains in the model's `module` at `path`. What cannot be traced is searched child by child.

    Args:
        counts: By each path of the model, how many paths lead to that module.
    """
    layers, prefix = layers_of(module), f"{path}." if path else ""
    if not any(isinstance(each.module, _Opaque) for each in layers[1:]):
        return []
    inner, children = [], [name for name in module._modules if prefix + name in counts]
    try:
        in_eval, in_training = _passes(module)
    except Untraceable:
        in_eval, in_training = [], []
    chains, graphs = _in_every_pass(module, in_eval, in_training, live), in_eval + in_training
    # A flag that asks for every layer's output does not keep a Sequential from being folded.
    if not graphs or any(graph.has_flags for graph in graphs):
        chains += _in_a_row(module, {each.paths[0] for each in layers if len(each.paths) == 1}, live)
        inner = [_chains_in(module.get_submodule(name), prefix + name, counts, live) for name in children]
    # Of a module that can also be reached from outside this one, not all calls are known.
    inside = {prefix + each.paths[0]: len(each.paths) * counts[path] for each in layers[1:]}
    chains = [tuple(prefix + part for part in chain) for chain in chains]
    own = [chain for chain in chains if all(inside[part] == counts[part] for part in chain)]
    return [*own, *itertools.chain(*inner)]


def _in_a_row(module: nn.Module, unshared: set[str], live: bool) -> list[_Chain]:
    """The chains among the children of a `Sequential`."""
    if type(module).forward is not nn.Sequential.forward:
        return []
    chains: list[_Chain] = []
    chain: _Chain = ()
    for name, child in module._modules.items():
        if child is None or not _hands_on(child):
            chains.append((*chain, name))
            chain = (name,)
        elif live and not isinstance(child, nn.Identity):
            chain = (*chain, name)
    return [chain for chain in chains if len(chain) > 1 and unshared.issuperset(chain)]


def _hands_on(module: nn.Module) -> bool:
    """Whether `module` is one of torch's identities or dropouts, and nothing looks at what passes through it."""
    return operation_of_layer(type(module)).kind is Kind.IDENTITY and is_stock(module) and not is_observed(module)


def _in_every_pass(module: nn.Module, in_eval: list[Graph], in_training: list[Graph], live: bool) -> list[_Chain]:
    """The chains that each call of their first and their last module is part of, in any pass."""
    found: dict[str, set[_Chain | None]] = defaultdict(set)
    for graph in in_eval + in_training:
        calls = [node for node in graph.nodes if node.is_layer]
        counts, may_drop = Counter(node.path for node in calls), bool(in_eval) and graph in in_training
        chains = Counter(_chain_from(node, graph, live, may_drop) for node in calls if node.kind is Kind.PRODUCT)
        whole = [chain for chain, count in chains.items() if chain and all(counts[path] == count for path in chain)]
        by_path = {path: chain for chain in whole for path in chain}
        for path in counts:
            found[path].add(by_path.get(path))
        for path in _read_from_outside(graph, module):
            found[path].add(None)
    candidates = [chain for path, chains in found.items() for chain in chains if chain and chain[0] == path]
    return [chain for chain in candidates if all(found[path] == {chain} for path in chain)]


def _passes(module: nn.Module) -> tuple[list[Graph], list[Graph]]:
    """The graphs in eval mode and, if any of `module` is in training, those in the modes that it has."""
    is_training, own = any(each.training for each in module.modules()), traces(module, with_optional_arguments=True)
    if any(node.is_layer and not node.path for node in own[0].nodes):
        raise Untraceable("a trace does not look into it, as into a ModuleList")
    in_eval: list[Graph] = []
    if getattr(type(module).forward, "__defaults__", None):
        with suppress(Untraceable):
            in_eval += traces(module, training=False)
    if not is_training:
        return own + in_eval, []
    with suppress(Untraceable):
        in_eval += traces(module, with_optional_arguments=True, training=False)
    return in_eval, own


def _read_from_outside(graph: Graph, module: nn.Module) -> list[str]:
    """The paths of the modules whose tensors another reads. A layer's weight may be asked for its shape or dtype."""
    constants = [
        (node, node.path.partition(".parametrizations")[0]) for node in graph.nodes if node.operation is CONSTANT
    ]
    norms = {each.paths[0] for each in layers_of(module) if isinstance(each.module, _Opaque)} if constants else ()
    return [path for node, path in constants if graph.readers[node] or node in graph.outputs or path in norms]


def _chain_from(node: Node, graph: Graph, live: bool, may_drop: bool) -> _Chain | None:
    """The chain that begins with the call `node`, if one norm alone gets its result.

    Only a live fold has to move the dropouts in between, and it can do that only with modules.
    """
    chain, reader = [node.path], graph.only_reader(node)
    while reader is not None and len(reader.sources) == 1:
        is_dropout = reader.operation.name == "dropout"
        if reader.is_layer and isinstance(reader.module, _Opaque):
            return (*chain, reader.path)
        if reader.is_layer:
            if reader.module is None or not _hands_on(reader.module):
                return None
            chain += [reader.path] if is_dropout and live else []
        elif is_dropout:
            if live or not (may_drop or reader.kind is Kind.IDENTITY):
                return None
        elif reader.function not in ("contiguous", "clone"):
            return None
        reader = graph.only_reader(reader)
    return None
