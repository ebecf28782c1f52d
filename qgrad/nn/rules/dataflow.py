"""What a model does to its input, step by step, as far as `torch.fx` can tell without one."""

import copy
import enum
import inspect
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from qgrad.common.torch_private import AnyConvolution
from qgrad.errors import SettingError
from qgrad.nn.calls.operations import BY_FUNCTION_NAME, CASTS, KEEP_THE_GRID
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.modules import Add, MCDropout, MCDropout1d, MCDropout2d, MCDropout3d
from qgrad.nn.quantizers.quantizer import Quantizer
from qgrad.nn.rules.selection import layers_of


class Kind(enum.Enum):
    """What a step does to values that are on a grid."""

    INPUT = "is one of the model's arguments"
    IDENTITY = "nothing, in eval mode"
    SELECTION = "moves them or picks among them"
    RELU = "the same, and it can be part of the step before it"
    CLAMP = "can be part of the step before it"
    AVERAGE = "stays within their range"
    PRODUCT = "sums their products with weights"
    OTHER = "anything"


def _stock(names: str) -> tuple[type, ...]:
    return tuple(getattr(nn, name.format(axes)) for name in names.split() for axes in (1, 2, 3))


_MODULES: dict[Kind, tuple[type, ...]] = {
    Kind.OTHER: (MCDropout, MCDropout1d, MCDropout2d, MCDropout3d, Add),
    Kind.IDENTITY: _stock("Identity Dropout Dropout{}d AlphaDropout"),
    Kind.SELECTION: _stock(
        "Flatten Unflatten MaxPool{}d AdaptiveMaxPool{}d ZeroPad{}d ReflectionPad{}d ReplicationPad{}d CircularPad{}d "
        "PixelShuffle PixelUnshuffle ChannelShuffle"
    ),
    Kind.RELU: (nn.ReLU,),
    Kind.CLAMP: (nn.Hardtanh,),
    Kind.AVERAGE: _stock("AvgPool{}d AdaptiveAvgPool{}d"),
    Kind.PRODUCT: (nn.Linear, AnyConvolution),
}
_OPERATIONS = {
    **{"relu": Kind.RELU, "relu6": Kind.CLAMP, "hardtanh": Kind.CLAMP},
    **{"max_pool": Kind.SELECTION, "avg_pool": Kind.AVERAGE, "mean": Kind.AVERAGE},
}
_IDENTITIES = ("dropout", "dropout1d", "dropout2d", "dropout3d", "stochastic_depth", "clone", "detach", *CASTS)
_OF_THE_SHAPE = ("size", "dim", "numel", "shape", "ndim", "dtype", "device")
_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "hardsigmoid", "softmax")


@dataclass(eq=False)
class Step:
    """One call of a layer, or of a function in some module's own `forward`.

    Attributes:
        path: That of the layer, or of that module.
        call: Which of that one's calls in a pass this is, or is made in.
        operation: For a function, its name in `ops`; empty if it has none. None for a layer.
        number: Among the calls of that operation in this `forward`.
    """

    kind: Kind
    path: str
    call: int = 0
    operation: str | None = None
    number: int = 0
    sources: list["Step"] = field(default_factory=list, repr=False)
    readers: list["Step"] = field(default_factory=list, repr=False)
    is_a_result: bool = False
    is_never_negative: bool = False


@dataclass(frozen=True)
class Dataflow:
    """The steps that depend on the model's input, in order, and how often each module is called."""

    steps: list[Step]
    calls: Counter[str]


def _placed_by_hand(x: Any) -> Any:
    """Stands for a quantizer in the model's own code."""
    return x


def _float_class(module: nn.Module) -> type[nn.Module]:
    return module.float_class if isinstance(module, QuantizedLayer) else type(module)


def _is_one_layer(module: nn.Module) -> bool:
    home = _float_class(module).forward.__module__
    is_stock = home.startswith(("torch.nn.", "torch.ao.")) and not isinstance(module, nn.Sequential)
    has_only_weights = not module._modules and any(x is not None for x in module._parameters.values())
    return (
        is_stock
        or has_only_weights
        or isinstance(module, (*_MODULES[Kind.OTHER], *_MODULES[Kind.PRODUCT], nn.Identity))
    )


class _Tracer(fx.Tracer):
    """Runs no hook and no quantizer, so that a quantized model gives the float one's graph."""

    proxy_buffer_attributes = True  # or calls on buffers would go uncounted

    def __init__(self, model: nn.Module, marked: Collection[str]) -> None:
        super().__init__()
        self.paths = {layer.module: layer.paths[0] for layer in layers_of(model)}
        self.marked, self.calls = marked, Counter[str]()
        self.running = [("", 0)]

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["caller"] = self.running[-1]
        return node

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        path = self.paths.get(m)
        if isinstance(m, Quantizer):
            return self.create_proxy("call_function", _placed_by_hand, args[:1], {})
        if path is None:  # it was made on the spot, so its calls count as the caller's
            return m.forward(*args, **kwargs)
        self.running.append((path, self.calls[path]))
        self.calls[path] += 1
        try:
            if _is_one_layer(m):
                return self.create_proxy("call_module", path or "model", args, kwargs)
            result = _float_class(m).forward(m, *args, **kwargs)
            is_marked = path in self.marked and isinstance(result, fx.Proxy)
            return self.create_proxy("call_module", path or "model", (result,), {}) if is_marked else result
        finally:
            self.running.pop()


class _Around(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        _, *arguments = inspect.signature(_float_class(model).forward).parameters.values()
        self.count = max(1, sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in arguments))

    def forward(self, arguments: Any) -> Any:
        return self.model(*[arguments[at] for at in range(self.count)])


def trace(model: nn.Module, marked: Collection[str] = ()) -> Dataflow:
    """The steps of a pass in eval mode. The result of a compound module is one too, if its path is `marked`."""
    try:
        flow = _flow(model, marked, training=False)
    except Exception as error:  # any code may run while tracing, and fail in any way
        raise SettingError(
            f"integer_inference follows the data through the model with torch.fx, which failed: {error!r}. A forward "
            "may not branch on its tensors. Otherwise place the sites yourself, with input, output and ops."
        ) from None
    try:
        in_training = _counts(_flow(model, marked, training=True))
    except Exception:  # a model for inference alone need not be traceable in training
        return flow
    if others := [name for name, count in _counts(flow).items() if in_training[name] not in (0, count)]:
        warnings.warn(
            f"integer_inference tells calls apart by their order in eval mode, but training makes another number of "
            f"calls of {', '.join(others)}. So in training those sites code other tensors, and observe wrong ranges. "
            "Before you train, give what runs only in training a module of its own.",
            stacklevel=1,
        )
    return flow


def _flow(model: nn.Module, marked: Collection[str], training: bool) -> Dataflow:
    own = (x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor))
    tensors = {id(x): x for x in itertools.chain(model.parameters(), model.buffers(), own)}
    twin = copy.deepcopy(model, tensors).train(training)  # tracing may set attributes
    tracer = _Tracer(twin, marked)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        graph = tracer.trace(_Around(twin))
    return Dataflow(_steps(graph, twin), tracer.calls)


def _counts(flow: Dataflow) -> Counter[str]:
    """How often each layer or function is called whose result may get a site."""
    steps = (step for step in flow.steps if step.kind not in (Kind.INPUT, Kind.IDENTITY, Kind.SELECTION))
    return Counter(
        f"{step.operation} in " * bool(step.operation) + f"'{step.path}'" for step in steps if step.operation != ""
    )


def _name_of(node: fx.Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _steps(graph: fx.Graph, model: nn.Module) -> list[Step]:
    steps: dict[fx.Node, Step] = {}  # the last that has written each node's memory
    ordered: list[Step] = []
    memory: dict[fx.Node, fx.Node] = {}  # for a view, the node that has made the tensor
    tensors: set[fx.Node] = set()  # constant ones too, since a module's calls are numbered whatever they work on
    numbers = Counter[tuple[str, int, str]]()
    for node in graph.nodes:
        sources, (path, call) = [steps[each] for each in node.all_input_nodes if each in steps], node.meta["caller"]
        if node.op == "output":
            for source in sources:
                source.is_a_result = True
        elif any(each.op == "placeholder" for each in node.all_input_nodes):
            steps[node] = Step(Kind.INPUT, "", number=len(steps))
            ordered.append(steps[node])
            tensors.add(node)
        elif node.op == "get_attr":
            tensors.add(node)
        elif node.op == "call_module" or (tensors & {*node.all_input_nodes} and _name_of(node) not in _OF_THE_SHAPE):
            tensors.add(node)
            step = Step(Kind.OTHER, path, call, sources=sources)
            if node.op == "call_module":
                _describe_layer(step, model.get_submodule(path))
            else:
                _describe_call(step, node, steps)
                step.number = numbers[key := (path, call, step.operation or "")]
                numbers[key] += 1
            if step.kind in (Kind.IDENTITY, Kind.SELECTION, Kind.AVERAGE) and sources:
                step.is_never_negative = sources[0].is_never_negative
            for source in sources:
                source.readers.append(step)
            if sources:
                steps[node] = step
                ordered += [step, *_follow_writes(node, model, steps, memory)]
    return ordered


def _follow_writes(
    node: fx.Node, model: nn.Module, steps: dict[fx.Node, Step], memory: dict[fx.Node, fx.Node]
) -> list[Step]:
    """fx takes a call in place for a new tensor, so tell later readers of the old one. Returns any step that adds."""
    step, name, target = steps[node], _name_of(node), node.args[0] if node.args else None
    if not isinstance(target, fx.Node) or target not in steps:
        return []
    if node.op == "call_module":
        module = model.get_submodule(step.path)
        name, is_in_place = type(module).__name__.lower(), vars(module).get("inplace", False)
    else:
        is_in_place = node.kwargs.get("inplace", False) or (name.endswith("_") and not name.endswith("__"))
    only_moves = step.kind in (Kind.IDENTITY, Kind.SELECTION)
    if is_in_place or (only_moves and not any(word in name for word in ("clone", "pool", "pad"))):
        memory[node] = memory.get(target, target)
    if only_moves or not is_in_place:
        return []
    sharing = [each for each in steps if each is not node and memory.get(each, each) is memory[node]]
    stale = [each for each in sharing if any(node < user for user in each.users)]
    if step.operation and target in stale:  # its site writes in place too
        steps[target] = step
        stale.remove(target)
    if not stale:
        return []
    mixed = Step(Kind.OTHER, step.path, step.call, "", sources=[step])  # on no grid, and of any sign
    step.readers.append(mixed)
    steps |= dict.fromkeys(stale, mixed)
    return [mixed]


def _describe_layer(step: Step, module: Any) -> None:
    step.kind = next((kind for kind, classes in _MODULES.items() if isinstance(module, classes)), Kind.OTHER)
    if isinstance(module, nn.Upsample) and module.mode.startswith("nearest"):
        step.kind = Kind.SELECTION
    if vars(module).get("divisor_override"):  # no average, so it can leave their range
        step.kind = Kind.OTHER
    if isinstance(module, nn.Hardtanh):
        step.is_never_negative = module.min_val >= 0
    elif isinstance(module, Add):
        step.is_never_negative = len(step.sources) == 2 and all(each.is_never_negative for each in step.sources)
    else:
        step.is_never_negative = isinstance(module, nn.ReLU | nn.Sigmoid | nn.Hardsigmoid | nn.Softmax)


def _describe_call(step: Step, node: fx.Node, steps: dict[fx.Node, Step]) -> None:
    name = _name_of(node)
    step.operation = BY_FUNCTION_NAME.get(name, "")
    step.kind = _OPERATIONS.get(step.operation, Kind.OTHER)
    is_filled = name == "pad" and bool(node.kwargs.get("value") or any(node.args[3:]))
    is_nearest = name == "interpolate" and str(node.kwargs.get("mode", "nearest")).startswith("nearest")
    if step.operation == "avg_pool" and (node.kwargs.get("divisor_override") or any(node.args[6:])):
        step.kind = Kind.OTHER
    elif name in _IDENTITIES:
        step.kind = Kind.IDENTITY
    elif ({name, f"__{name}__"} & KEEP_THE_GRID and name != "stack" and not is_filled) or is_nearest:
        step.kind = Kind.SELECTION
    operands: Any = node.args[0] if step.operation == "cat" and node.args else node.args
    keeps_the_sign = step.operation in ("add", "mul", "cat") and isinstance(operands, list | tuple) and bool(operands)
    step.is_never_negative = step.operation in _NEVER_NEGATIVE or (
        keeps_the_sign
        and not node.kwargs.keys() - {"dim"}
        and all(isinstance(each, fx.Node) and each in steps and steps[each].is_never_negative for each in operands)
    )
