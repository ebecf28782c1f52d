"""Records one pass of a model as a `Graph`, by running it on a batch."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from qgrad.common.torch_private import base_of, module_called_in, tree_leaves, version_of
from qgrad.nn.calls import attention
from qgrad.nn.graph.nodes import CONSTANT, INPUT, MATMULS, OVERWRITTEN, QUANTIZE, Graph, Node, exchanged
from qgrad.nn.layers.walking import layers_of
from qgrad.nn.operations import BY_FUNCTION, UNKNOWN, Kind, Operation
from qgrad.nn.quantizers.watchers import CallWatcher, is_to_be_made_again, unwatched


def record(model: nn.Module, args: Any = (), kwargs: Any = None, keeps_tensors: bool = False) -> tuple[Graph, Any]:
    """Call `model` with these arguments. Returns the graph and the model's result."""
    recorder = Recorder(model, keeps_tensors)
    for x in tree_leaves((args, kwargs)):
        if isinstance(x, Tensor):
            recorder.add(x, INPUT)
    with recorder:
        result = model(*args, **(kwargs or {}))
    recorder.graph.outputs = [recorder.node_of(x) for x in tree_leaves(result) if isinstance(x, Tensor)]
    return recorder.graph, result


class Recorder(CallWatcher):
    """While it is active, each call and each quantizer adds to its `graph`.

    Args:
        keeps_tensors: Hold a copy of every tensor. Otherwise the graph has only their shapes.
        opens_attention: Run `nn.MultiheadAttention` product by product, which may change its last bits.
    """

    sees_calls_of_rules = True

    def __init__(self, model: nn.Module, keeps_tensors: bool = False, opens_attention: bool = True) -> None:
        super().__init__()
        self.graph, self._keeps_tensors, self._opens_attention = Graph(), keeps_tensors, opens_attention
        self._paths = {id(layer.module): layer.paths[0] for layer in layers_of(model)}
        self._nodes = WeakIdKeyDictionary()
        """By tensor, its node and the version that it had then."""

    def add(self, x: Tensor | None, operation: Operation, args: Any = (), kwargs: Any = None, **fields: Any) -> Node:
        """Add the node of `x`, which a call with these arguments has made. They hold nodes in the place of tensors."""
        kwargs = kwargs or {}
        sources = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Node)]
        if x is not None:
            has_shape = not (x.is_nested or nn.parameter.is_lazy(x))
            fields |= {"shape": tuple(x.shape) if has_shape else (), "dtype": x.dtype}
            if has_shape and isinstance(base_of(x), nn.Parameter):
                fields["parameter"] = base_of(x)
            if self._keeps_tensors:
                fields["tensor"] = x if isinstance(x, nn.Parameter) else x.detach().clone()
        if operation not in (INPUT, CONSTANT):
            fields["path"], fields["module"] = self._running()
            fields.setdefault("function", operation.name)
        node = Node(operation, args=args, kwargs=kwargs, sources=sources, is_under_a_rule=self.in_rules > 0, **fields)
        self.graph.nodes.append(node)
        if x is not None:
            self._nodes[x] = node, _version(x)
        return node

    def node_of(self, x: Tensor) -> Node:
        """The node that has made the values which `x` has now."""
        if x not in self._nodes:
            return self.add(x, CONSTANT)
        node, version = self._nodes[x]
        return node if version == _version(x) else self.add(x, OVERWRITTEN, (node,))

    def _running(self) -> tuple[str, nn.Module | None]:
        """The innermost of the model's modules on the stack. Hooks on all of them would cost more, and show."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            module = module_called_in(frame)
            if id(module) in self._paths:
                return self._paths[id(module)], module
            frame = frame.f_back
        return "", None

    def saw_quantizer(self, site: nn.Module, x: Tensor, quantized: Tensor, axes: Any) -> None:
        if not is_compiling():
            self.add(quantized, QUANTIZE, (self.node_of(x), axes), site=site)

    def saw_call(self, function: Callable[..., Tensor], args: Any, y: Tensor) -> None:
        if not is_compiling():
            name, kept = _name_of(function), function if self._keeps_tensors else None
            self.add(y, BY_FUNCTION[name], *exchanged(args, {}, Tensor, self.node_of), function=name, callable=kept)

    def saw_matmuls(self, site: nn.Module, x: Tensor, weight: Tensor, y: Tensor, terms: int, is_weight: bool) -> None:
        if not is_compiling():
            self.add(y, MATMULS, (self.node_of(x), self.node_of(weight), y.numel() * terms, is_weight), site=site)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or self.depth:
            return function(*args, **kwargs)
        if is_to_be_made_again(types):
            return NotImplemented
        name = _name_of(function)
        operation = BY_FUNCTION.get(name, UNKNOWN)
        if operation.kind is Kind.SHAPE:
            return function(*args, **kwargs)
        if name == "multi_head_attention_forward" and self._opens_attention:
            with self:
                return attention.multi_head(attention.IN_FLOAT, *args, **kwargs)
        given = unwatched(exchanged, args, kwargs, Tensor, self.node_of)
        fields: dict[str, Any] = {"function": name}
        if self._keeps_tensors:
            fields["callable"] = function
            fields["random_state"] = torch.get_rng_state() if operation.name == "dropout" else None
        result = function(*args, **kwargs)
        if operation.kind is Kind.ESCAPE:
            self.add(None, operation, *given, **fields)
        for part, x in enumerate(result if isinstance(result, list | tuple) else [result]):
            if isinstance(x, Tensor):
                unwatched(self.add, x, operation, *given, part=part, **fields)
        return result


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name  # a property, such as x.T


def _version(x: Tensor) -> int | None:
    return None if nn.parameter.is_lazy(x) or x.is_inference() else version_of(x)
