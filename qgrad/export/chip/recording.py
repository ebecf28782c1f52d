"""Runs a model once, and notes each call and each coding on the way from its input to its output."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from qgrad.common.torch_private import version_of
from qgrad.errors import SettingError
from qgrad.export.chip import calls
from qgrad.export.chip.program import INPUT, Constant
from qgrad.export.integer_formats import NoIntegers, address_of, format_of_activation, integers_of_parameter
from qgrad.nn.calls.operations import BY_FUNCTION_NAME
from qgrad.nn.quantizers.quantizer import Quantizer, quantizers_of
from qgrad.nn.quantizers.watchers import CallWatcher, unwatched
from qgrad.nn.rules.selection import layers_of

USE_THE_POLICY = "Use policy=integer_inference."
_LEAVE_THE_TENSOR = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__array__", "__setitem__")
_NO_INTEGERS = {
    "batch_norm": f"BatchNorm stays in float, unless it is folded into the layer before it. {USE_THE_POLICY}",
    **dict.fromkeys(("softmax", "log_softmax"), "a softmax stays in float. Export the model up to its logits."),
}


@dataclass(eq=False)
class Event:
    """One call, or one coding.

    Attributes:
        operation: That of a `Layer`, or clamp, code or unknown.
        path: Of the module that made the call.
        result: A copy, since a later call may work in place.
        obstacles: By site, what a chip cannot do here.
    """

    operation: str
    path: str
    result: Tensor = field(repr=False)
    sources: list["Event"] = field(default_factory=list, repr=False)
    settings: dict[str, Any] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)


def record(model: nn.Module, x: Tensor) -> list[Event]:
    """The events that the output depends on, in order. The last is the output."""
    recorder = _Recorder(x := x.clone())
    hooks = [site.register_forward_hook(recorder.saw_site) for site in quantizers_of(model)]
    for layer in layers_of(model):
        enter = lambda *_, path=layer.paths[0]: recorder.running.append(path)  # noqa: E731
        hooks.append(layer.module.register_forward_pre_hook(enter, prepend=True))
        hooks.append(layer.module.register_forward_hook(recorder.leave, always_call=True))
    try:
        with recorder:
            result = model(x)
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(result, Tensor) or (last := recorder.source_of(result)) is None:
        found = (
            "one that does not follow from its input" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        )
        raise SettingError(f"The model must return one tensor, not {found}. Wrap it in a module that does.")
    needed = {last, *recorder.escapes}
    for event in reversed(recorder.events):
        needed |= set(event.sources) if event in needed else set()
    return [event for event in recorder.events if event in needed and event is not last] + [last]


class _Recorder(CallWatcher):
    follows_rerouted = True

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.escapes: list[Event] = []
        self.running = [""]
        # By id, each with its tensor, so that no other can take the id, and the version that this had.
        self._known: dict[int, tuple[Tensor, Event, int]] = {}
        self._constants: dict[int, tuple[Tensor, str, Constant | NoIntegers]] = {}
        self._add(INPUT, x, [])

    def leave(self, *_: object) -> None:
        self.running.pop()

    def event_of(self, x: object) -> Event | None:
        return self._known[id(x)][1] if id(x) in self._known else None

    def source_of(self, x: Any) -> Event | None:
        """The event that has made the values of `x`, which is about to be read."""
        event = self.event_of(x)
        if event is not None and version_of(x) != self._known[id(x)][2]:
            reason = "it reads a tensor whose memory has been written through a view. Do not work in place."
            event = self._add("unknown", x, [event])
            event.obstacles[self.running[-1] or "(model)"] = reason
        return event

    def _know(self, x: Tensor, event: Event) -> None:
        self._known[id(x)] = x, event, version_of(x)

    def _add(self, operation: str, result: Tensor, sources: list[Event], **settings: Any) -> Event:
        event = Event(operation, self.running[-1], result.detach().clone(), sources, settings)
        self.events.append(event)
        self._know(result, event)
        return event

    def saw_site(self, site: Quantizer, args: Any, coded: Tensor) -> None:
        unwatched(self._note_coding, site, args[0], args[1] if len(args) > 1 else (None, None), coded)

    def _note_coding(self, site: Quantizer, x: Tensor, axes: Any, coded: Tensor) -> None:
        source, codes = self.source_of(x), site.forward_codec is not None and not site._is_off
        if source is not None and not codes:
            self._know(coded, source)
        elif source is not None:
            event = self._add("code", coded, [source], codec=site.codec_in_force())
            try:
                event.settings["format"] = format_of_activation(site)
            except NoIntegers as reason:
                event.obstacles[address_of(site)] = str(reason)
        elif codes:
            try:
                self._constants[id(coded)] = coded, "", Constant(*integers_of_parameter(site, x, axes, coded))
            except NoIntegers as reason:
                self._constants[id(coded)] = coded, address_of(site), reason

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [x for each in (*args, *kwargs.values()) for x in (each if isinstance(each, list | tuple) else [each])]
        sources = [] if self.depth else [event for x in given if (event := self.source_of(x)) is not None]
        result = function(*args, **kwargs)
        if sources:
            name = getattr(function, "__name__", "")
            unwatched(self._note, name, function, args, kwargs, sources, result)
        return result

    def _note(self, name: str, function: Any, args: Any, kwargs: Any, sources: list[Event], result: Any) -> None:
        where = self.running[-1] or "(model)"
        if name in _LEAVE_THE_TENSOR:
            self.escapes.append(event := self._add("unknown", sources[0].result.clone(), sources))
            event.obstacles[where] = f"it reads or writes values in Python, by {name}. Use tensor operations."
        parts = result if isinstance(result, list | tuple) else [result]
        for at, part in enumerate(parts):
            if not isinstance(part, Tensor):
                continue

            def again(x: Tensor, at: int = at) -> Tensor:
                made = function(x, *args[1:], **kwargs)
                return made[at] if isinstance(made, list | tuple) else made

            try:
                self._read(name, again, args, kwargs, sources, part)
            except NoIntegers as reason:
                self._add("unknown", part, sources).obstacles[where] = str(reason)

    def _read(self, name: str, again: Any, args: Any, kwargs: Any, sources: list[Event], result: Tensor) -> None:
        operation, first = BY_FUNCTION_NAME.get(name), self.event_of(args[0]) if args else None
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if not result.is_floating_point() or not all(source.result.is_floating_point() for source in sources):
            raise NoIntegers(f"{name} takes or gives indices, which have no scale. Use --format onnx.")
        if name == "copy_" and (copied := self.event_of(args[1])) is not None and args[1].shape == result.shape:
            self._know(result, copied)
        elif first is not None and calls.changes_nothing(name, args, kwargs) and result.dtype is first.result.dtype:
            self._know(result, first)
        elif first is not None and (ends := calls.clamp_of(name, args, kwargs)) is not None:
            self._add("clamp", result, [first], ends=ends)
        elif first is not None and calls.only_moves(name, args, kwargs):
            moved, settings = calls.movement(again, first.result.shape)
            self._add(moved, result, [first], **settings)
        elif operation in ("conv", "linear"):
            self._read_product(operation, args, kwargs, result)
        elif operation in ("max_pool", "avg_pool"):
            self._add(operation, result, sources, **calls.pooling(name, args, kwargs, result))
        elif operation == "mean":
            self._add("avg_pool", result, sources, **calls.mean_as_pooling(args, kwargs))
        elif operation == "cat":
            given = calls.bound("tensors dim", args, kwargs)
            axis = given.get("dim", given.get("axis", 0)) % result.dim()
            if len(sources) != len(given["tensors"]) or not axis:
                raise NoIntegers("it joins a constant, or joins along the batch. Use --format onnx.")
            self._add("concat", result, sources, axis=axis - 1)
        elif first is not None and len(operands) == 1 and operation in (*calls.POINTWISE, *calls.ARITHMETIC):
            self._add("lookup", result, [first], function=name.strip("_"), arguments=(args[1:], kwargs), call=again)
        elif operation in ("add", "sub", "mul") and len(sources) == 2 and kwargs.get("alpha", 1) == 1:
            if len({source.result.dim() for source in sources}) > 1 or name.strip("_") == "rsub":
                raise NoIntegers("its operands differ in their number of axes. Give both the batch's axis.")
            signs = {} if operation == "mul" else {"signs": [1, -1 if operation == "sub" else 1]}
            self._add("mul" if operation == "mul" else "add", result, sources, **signs)
        else:
            raise NoIntegers(_NO_INTEGERS.get(operation or name, f"{name} stays in float. Use --format onnx."))

    def _read_product(self, operation: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        given = calls.bound("input weight bias", args, kwargs)
        source = self.event_of(given["input"])
        if source is None or source.result.dim() < 2:
            raise NoIntegers(
                "its input is no batch of activations. Give the example a first axis that counts examples."
            )
        event = self._add(
            operation, result, [source], **(calls.convolution(args, kwargs) if operation == "conv" else {})
        )
        for role in (role for role in ("weight", "bias") if given.get(role) is not None):
            in_float = None, f"{event.path or '(model)'} {role}", NoIntegers(f"it stays in float. {USE_THE_POLICY}")
            _, address, found = self._constants.get(id(given[role]), in_float)
            if isinstance(found, NoIntegers):
                event.obstacles[address] = str(found)
            else:
                event.settings[role] = found
