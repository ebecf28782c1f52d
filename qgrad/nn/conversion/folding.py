"""Folds BatchNorm into the convolution before it."""

import copy
import itertools
import warnings
from collections import Counter
from typing import Any

import torch
from torch import fx, nn

from qgrad.common.torch_private import forward_hooks
from qgrad.nn.conversion.replace import Changes
from qgrad.nn.rules.selection import layers_of

_NORM_AFTER = {nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d, nn.Conv3d: nn.BatchNorm3d}


def fold_batch_norms(model: nn.Module, changes: Changes) -> None:
    """Fold each BatchNorm that alone takes a convolution's output, using its running statistics."""
    layers = {layer.module: layer for layer in layers_of(model)}
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    untrained: list[str] = []
    for conv, norm in _pairs(model):
        unshared = all(uses[id(parameter)] == 1 for parameter in conv.parameters()) and len(layers[norm].paths) == 1
        hooked = forward_hooks(conv) or forward_hooks(norm) or forward_hooks(norm, pre=True)
        if unshared and not hooked and norm.running_var is not None and "weight" in conv._parameters:
            untrained += [layers[norm].paths[0]] * bool(torch.all(norm.running_var == 1))  # type: ignore[arg-type]
            _fold(conv, norm, changes)
            changes.swap(model, layers[norm], nn.Identity())
    if untrained:
        warnings.warn(f"fold_bn removed these, which had no statistics yet: {', '.join(untrained)}.", stacklevel=3)
    left = [path for path, module in model.named_modules() if isinstance(module, tuple(_NORM_AFTER.values()))]
    if left:
        warnings.warn(f"fold_bn found no convolution that these can be folded into: {', '.join(left)}.", stacklevel=3)


def _pairs(module: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Follow the data flow, not the order of attributes. What cannot be traced is searched child by child."""
    tensors = {id(tensor): tensor for tensor in itertools.chain(module.parameters(), module.buffers())}
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = fx.Tracer().trace(copy.deepcopy(module, tensors)).nodes  # tracing may set attributes
    except Exception:  # any code may run while tracing, and fail in any way
        children = list(module.children())
        in_a_row = itertools.pairwise(children) if type(module).forward is nn.Sequential.forward else ()
        return [pair for pair in in_a_row if _fit(*pair)] + [pair for child in children for pair in _pairs(child)]
    calls = {node: module.get_submodule(node.target) for node in nodes if node.op == "call_module"}
    counts = Counter(calls.values())
    counts.update(module.get_submodule(node.target.rpartition(".")[0]) for node in nodes if node.op == "get_attr")
    chained = [(first, calls.get(next(iter(node.users)))) for node, first in calls.items() if len(node.users) == 1]
    return [(conv, norm) for conv, norm in chained if norm and _fit(conv, norm) and counts[conv] == counts[norm] == 1]


def _fit(conv: nn.Module, norm: nn.Module) -> bool:
    return _NORM_AFTER.get(type(conv)) is type(norm)  # type: ignore[arg-type]


@torch.no_grad()
def _fold(conv: Any, norm: Any, changes: Changes) -> None:
    statistics = norm.running_mean, norm.running_var, norm.eps
    weight, bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, norm.weight, norm.bias)
    changes.set(conv, "weight", weight)
    changes.set(conv, "bias", bias.requires_grad_(weight.requires_grad))
