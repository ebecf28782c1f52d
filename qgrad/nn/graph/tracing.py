"""Makes the `Graph`s of a model without a batch, by tracing each way through it with torch.fx."""

import dis
import inspect
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from qgrad.common.copies import deep_copy
from qgrad.nn.calls.numbering import CallNumbers, Counts, place_of_call
from qgrad.nn.graph.nodes import CONSTANT, INPUT, OVERWRITTEN, Graph, Node, exchanged
from qgrad.nn.layers.base import float_class_of
from qgrad.nn.layers.walking import layers_of
from qgrad.nn.modes import without_side_effects
from qgrad.nn.operations import BY_FUNCTION, UNKNOWN, Kind, is_in_place, operation_of_layer
from qgrad.nn.quantizers.quantizer import Quantizer


class Untraceable(Exception):
    """What a model computes cannot be told without a batch."""


_MOST_TRACES = 256
_MOST_QUESTIONS = 1000
"""How often one place may ask about a shape in one trace. A `while` on a shape would never stop asking."""


def traces(
    model: nn.Module,
    numbers: dict[str, CallNumbers] | None = None,
    whole_results: Collection[str] = (),
    with_optional_arguments: bool = False,
    training: bool | None = None,
) -> list[Graph]:
    """The graphs of a pass on any input, by `torch.fx`. Each of torch's layers is one node, and no node has a shape.

    A `forward` may ask about a shape, and there is a graph for each set of answers that it does not reject. They may
    differ only in how they move values about, as by padding or pooling.

    Args:
        numbers: By path, the numbers of each module's calls. The trace follows them, and adds to them.
        whole_results: The paths of compound modules whose result is to have a node of its own, as a layer's has.
        with_optional_arguments: Give `forward` a tensor for each of its arguments, and not only for those it needs.
            One that it takes as a flag is given both values, whose graphs may differ in any way.
        training: The mode to trace in, instead of the model's own.
    """
    attributes = (x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor))
    tensors = {id(x): x for x in itertools.chain(model.parameters(), model.buffers(), attributes)}
    untried: list[dict[str, Any]] = [{}]
    graphs: list[Graph] = []
    firsts: dict[frozenset[int], Graph] = {}
    rejection: Exception | None = None
    for _ in range(_MOST_TRACES):
        copied = deep_copy(model, dict(tensors))  # tracing may set attributes
        copied = copied if training is None else copied.train(training)
        tracer = _Tracer(model, copied, {} if numbers is None else numbers, whole_results, untried.pop())
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                without_side_effects(),
                torch.set_grad_enabled(copied.training),
            ):
                tracer.trace(_Caller(copied, _count_of_arguments(copied, with_optional_arguments)))
        except Untraceable:
            raise
        except Exception as error:  # any code may run while tracing, and fail in any way
            if not _is_a_rejection(error):
                raise Untraceable(repr(error)) from None
            rejection = rejection or error
        else:
            graphs.append(tracer.recorded)
            first = firsts.setdefault(frozenset(tracer.raised_flags), graphs[-1])
            if first is not graphs[-1] and _outline(first) != _outline(graphs[-1]):
                break
        untried += tracer.other_answers
        if not untried and graphs:
            return graphs
        if not untried:
            raise Untraceable(repr(rejection))
    raise Untraceable("what it computes depends on the shape of its input")


def _is_a_rejection(error: Exception) -> bool:
    """Whether the model's own `raise` or `assert` has raised `error`."""
    last: Any = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    is_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raised and not last.tb_frame.f_globals["__name__"].startswith(("torch.fx", __name__))


def _outline(graph: Graph) -> list[tuple[Any, ...]]:
    """What is equal for graphs that differ only in how they move values about."""
    nodes = [node for node in graph.nodes if node.is_layer or node.kind not in (Kind.IDENTITY, Kind.SELECTION)]
    positions = {node: at for at, node in enumerate(nodes)}

    def origins(of: list[Node]) -> list[int | None]:
        return [positions.get(origin) for node in of for origin in node.origins]

    def call_of(node: Node) -> int:
        return node.call if graph.calls[node.path] > 1 else 0  # only then has each call its own sites

    calls = [(node.path, call_of(node), node.function, node.number, origins(node.sources)) for node in nodes]
    return [*calls, tuple(origins(graph.outputs))]


def _count_of_arguments(model: nn.Module, with_optional: bool) -> int:
    _, *arguments = inspect.signature(float_class_of(model).forward).parameters.values()
    positional = [each for each in arguments if each.kind < each.VAR_POSITIONAL]
    return max(1, sum(with_optional or each.default is each.empty for each in positional))


class _Caller(nn.Module):
    """Calls a model with so many of the tensors that it is given, so that the tracer meets the model as a module."""

    def __init__(self, model: nn.Module, count: int) -> None:
        super().__init__()
        self.model, self.count = model, count

    def forward(self, tensors: Any) -> Any:
        return self.model(*[tensors[at] for at in range(self.count)])


class _Proxy(fx.Proxy):
    tracer: "_Tracer"

    @property
    def shape(self) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", getattr, (self, "shape"), {})  # one that has a length

    def __int__(self) -> int:
        return self.tracer.size_for(self)

    def __len__(self) -> int:
        return _count_of_parts(self.node) or self.tracer.answer((4, 3, 2, 5, 1))  # of a shape; any will do for a batch


def _count_of_parts(traced: fx.Node) -> int | None:
    """How many tensors a `chunk` or a `split` gives, if its arguments tell."""
    name = getattr(traced.target, "__name__", traced.target)
    given = [*traced.args[1:], *(value for key, value in traced.kwargs.items() if key != "dim")]
    if name == "chunk" and isinstance(given[0], int):
        return given[0]
    return len(given[0]) if name == "split" and isinstance(given[0], list | tuple) else None


def _is_one_layer(module: nn.Module) -> bool:
    home = float_class_of(module).forward.__module__
    is_stock = home.startswith(("torch.nn.", "torch.ao.", "qgrad.nn.")) and not isinstance(module, nn.Sequential)
    has_only_weights = not module._modules and any(x is not None for x in module._parameters.values())
    is_known = operation_of_layer(type(module)).kind is Kind.PRODUCT or isinstance(module, nn.Identity)
    return is_stock or has_only_weights or is_known


class _Tracer(fx.Tracer):
    """Runs no hook and no quantizer, so that a quantized model gives the graph of the float one.

    Attributes:
        answers: By place in the source, what it tells a `forward` that asks about a shape.
        other_answers: The alternatives that it has passed over.
        raised_flags: The numbers of the optional arguments that it has called true.
    """

    proxy_buffer_attributes = True  # or calls on buffers would go uncounted

    def __init__(
        self,
        model: nn.Module,
        copied: nn.Module,
        numbers: dict[str, CallNumbers],
        whole_results: Collection[str],
        answers: dict[str, Any],
    ) -> None:
        super().__init__()
        self.recorded, self.answers, self.other_answers = Graph(), answers, list[dict[str, Any]]()
        self._model, self._copied, self._numbers, self._whole_results = model, copied, numbers, whole_results
        self._paths = {layer.module: layer.paths[0] for layer in layers_of(copied)}
        self._running: list[tuple[str, int, Counts]] = [("", 0, {})]
        self._layer_calls: dict[str, Counts] = {}
        self.raised_flags: set[int] = set()
        self._questions: Counter[str] = Counter()
        # For each of fx's nodes that is a tensor: ours, the list of all that have written its memory, and their count.
        self._tensors: dict[fx.Node, tuple[Node, list[Node], int]] = {}

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def answer(self, options: Sequence[Any], about: str | None = None) -> Any:
        """One of `options`, and the same each time that this place in the source asks, or any place `about` that."""
        place = about or place_of_call() or ""
        self._questions[place] += 1
        if self._questions[place] > _MOST_QUESTIONS:
            raise Untraceable("it loops until its input has a certain shape")
        if place not in self.answers:
            self.other_answers += [self.answers | {place: option} for option in options[1:]]
            self.answers[place] = options[0]
        return self.answers[place]

    def size_for(self, obj: fx.Proxy) -> int:
        """What a `forward` gets that turns a length into a Python number."""
        if obj.node in self._tensors:
            raise Untraceable("it turns a tensor into a Python number")
        return self.answer((32, 7))

    def to_bool(self, obj: fx.Proxy) -> bool:
        if obj.node not in self._tensors:
            return self.answer((False, True))
        node = self._tensors[obj.node][0]
        if node.operation is not INPUT or node.number < _count_of_arguments(self._copied, with_optional=False):
            return super().to_bool(obj)
        self.recorded.has_flags = True
        if is_raised := self.answer((False, True), about=f"argument {node.number}"):
            self.raised_flags.add(node.number)
        return is_raised

    def iter(self, obj: Any) -> Iterator[fx.Proxy]:
        if obj.node in self._tensors and not _count_of_parts(obj.node):
            return super().iter(obj)
        return iter([obj[at] for at in range(len(obj))])

    def _number(self, path: str, operation: str, counts: Counts) -> int:
        return self._numbers.setdefault(path, CallNumbers()).take(operation, counts, self._copied.training)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        path = self._paths.get(m)
        if isinstance(m, Quantizer):
            return self.create_proxy("call_method", "quantize", args[:1], {})
        if path is None:  # it was made on the spot, so its calls count as the caller's
            return m.forward(*args, **kwargs)
        self._running.append((path, self._number(path, "call", self._layer_calls.setdefault(path, {})), {}))
        self.recorded.calls[path] += 1
        try:
            if _is_one_layer(m):
                return self.create_proxy("call_module", path or "model", args, kwargs)
            result = float_class_of(m).forward(m, *args, **kwargs)
            if path in self._whole_results and isinstance(result, fx.Proxy):
                return self.create_proxy("call_module", path or "model", (result,), {})
            return result
        finally:
            self._running.pop()

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        traced = super().create_node(*args, **kwargs)
        sources = [self._read(each) for each in traced.all_input_nodes if each in self._tensors]
        if traced.op == "output":
            self.recorded.outputs = sources
        elif any(each.op == "placeholder" for each in traced.all_input_nodes):
            self._add(traced, Node(INPUT, number=len(self._tensors)))
        elif traced.op == "get_attr":
            self._add(traced, Node(CONSTANT, str(traced.target).removeprefix("model.").rpartition(".")[0]))
        elif sources or traced.op == "call_module":
            self._add_call(traced, sources)
        return traced

    def _add(self, traced: fx.Node, node: Node, writers: list[Node] | None = None) -> None:
        writers = [] if writers is None else writers
        self.recorded.nodes.append(node)
        self._tensors[traced] = node, writers, len(writers)

    def _read(self, traced: fx.Node) -> Node:
        """fx takes a call in place for a new tensor, and tells no later reader of the old one."""
        _, writers, known = self._tensors[traced]
        if len(writers) > known:
            self._add(traced, Node(OVERWRITTEN, writers[-1].path, sources=writers[-1:]), writers)
        return self._tensors[traced][0]

    def _add_call(self, traced: fx.Node, sources: list[Node]) -> None:
        path, call, counts = self._running[-1]
        args, kwargs = exchanged(traced.args, traced.kwargs, fx.Node, lambda each: self._tensors.get(each, [each])[0])
        if traced.op == "call_module":
            name, module = "", self._copied.get_submodule(path)
            operation, writes = operation_of_layer(type(module)), bool(vars(module).get("inplace"))
            kwargs = {**vars(module), **kwargs} if operation.unless or operation.ends else kwargs
        else:
            name = str(args[1] if traced.target is getattr else getattr(traced.target, "__name__", traced.target))
            operation, writes = BY_FUNCTION.get(name, UNKNOWN), is_in_place(name, kwargs)
        if operation.kind is Kind.SHAPE:
            return
        number = self._number(path, operation.name, counts) if name and operation.takes_rules else 0
        module = self._model.get_submodule(path)
        node = Node(operation, path, module, name, args, kwargs, sources, call=call, number=number)
        target = traced.args[0] if traced.args else None
        if not isinstance(target, fx.Node) or target not in self._tensors or not (writes or operation.is_view):
            self._add(traced, node)
            return
        writers = self._tensors[target][1]
        if writes and not (operation.is_view and node.kind is operation.kind):
            writers.append(node)
            if name and operation.takes_rules:  # a site of this call writes in place too
                self._tensors[target] = node, writers, len(writers)
        self._add(traced, node, writers)
