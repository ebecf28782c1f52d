"""The mixin that a layer's class gains when quantizers are attached to it."""

import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.weak import WeakTensorKeyDictionary

from qgrad.codecs import already_coded
from qgrad.codecs.already_coded import AlreadyCoded, Fingerprint
from qgrad.codecs.coding import Coding
from qgrad.common.sharding import note_gathered
from qgrad.common.torch_private import never_compiled, version_of
from qgrad.errors import SettingError
from qgrad.kernels.products.precision import OLD_SWITCHES
from qgrad.metrics.reporting import is_heard
from qgrad.metrics.site import Site
from qgrad.nn.calls.counter import CallCounter
from qgrad.nn.calls.layer_calls import CALLS
from qgrad.nn.layers import packed_parameters
from qgrad.nn.layers.folded import LiveFold
from qgrad.nn.layers.nested import map_floats
from qgrad.nn.packing.deferred import hidden_from_saving_hooks
from qgrad.nn.packing.packed_weight import PackedParameter, is_packed
from qgrad.nn.products.float32 import Kinds, in_float32
from qgrad.nn.products.matmuls import MATMULS, LayerMatmuls
from qgrad.nn.quantizers.families import SiteFamily
from qgrad.nn.quantizers.quantizer import PARAMETER_ROLES, Quantizer
from qgrad.nn.quantizers.straight_through import Axes

_locks: "weakref.WeakKeyDictionary[nn.Module, threading.RLock]" = weakref.WeakKeyDictionary()
_just_coded = WeakTensorKeyDictionary()
_STOCK_GETATTR = nn.Module.__getattr__  # torch.fx patches it while it traces


def _stamp(x: Tensor) -> int:
    """A number that an in-place op changes."""
    return int(Fingerprint.of(x).value) if x.is_inference() else version_of(x)


_STOCK_FORWARDS = ("torch.nn.", "transformers.pytorch_utils")


class QuantizedLayer(nn.Module):
    """Codes a layer's input, parameters and output around the `forward` of its own class.

    Subclasses say where a kind of layer keeps its features and its weights.
    """

    float_class: ClassVar[type[nn.Module]]
    inputs: ClassVar[tuple[str, ...] | None] = None
    """The leading arguments of `forward` that the input role covers; by default its first float tensor."""
    outputs: ClassVar[tuple[str, ...]] = ("output",)
    """The sites that the output role gives it."""
    underlay: ClassVar[type[nn.Module] | None] = None
    """A class to put between a user's subclass and torch's class, so that `super().forward` reaches it."""
    takes_matmuls: ClassVar[bool] = False
    """Whether it hands its products to `layer_matmuls`."""
    product_kinds: ClassVar[Kinds] = ("matmul", "conv")
    """What it may do with a parameter of several axes: matmul, conv or rnn."""

    quantizers: nn.ModuleDict
    """By parameter name, "input", "output", "matmuls" or "calls". It is no child, or `Sequential` would run it."""

    is_nested: bool
    """Whether a module around this one quantizes its output too."""

    _counter: CallCounter | None = None
    """Numbers its calls, if its rule has `per_call`."""
    _call: int | None = None
    _has_packed = False
    """Whether any of its sites holds a packed parameter."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        modules = [base for base in cls.__mro__ if issubclass(base, nn.Module) and not issubclass(base, QuantizedLayer)]
        cls.float_class = next(base for base in modules if "is_underlay" not in vars(base))
        has_properties = any(hasattr(cls, name) for name in PARAMETER_ROLES)
        if has_properties or cls.coded_parameter is not QuantizedLayer.coded_parameter:
            cls._read = cls.coded_parameter  # type: ignore[method-assign]
        if cls.forward is QuantizedLayer.forward or hasattr(cls.forward, "only_forwards"):
            # Callers such as Hugging Face's Trainer read the signature. A copy spares the call that a wrapper makes.
            forward = types.FunctionType(QuantizedLayer.forward.__code__, globals())
            functools.update_wrapper(forward, cls.float_class.forward)
            vars(forward)["only_forwards"] = True
            cls.forward = forward  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Only a class that builds more of itself gets here, as Sequential does for a slice. That starts in float."""
        vars(self).update(quantizers=nn.ModuleDict(), is_nested=False)
        super().__init__(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter):
            note_gathered(value, self._parameters.get(name))
        replaces_packed = self._has_packed and is_packed(old := self._parameters.get(name)) and value is not old
        super().__setattr__(name, value)
        if replaces_packed and name in self.quantizers:
            self.quantizers[name].packed = None  # type: ignore[assignment]

    def _hold(self, name: str, stand_in: PackedParameter) -> None:
        """Put a packed parameter in the place of the float one."""
        site: Any = self.quantizers[name]
        site._note_coded(None)
        site.packed, self._parameters[name], self._has_packed = stand_in.held, stand_in, True

    @classmethod
    def parameter_roles(cls, layer: nn.Module) -> dict[str, str]:
        """The role, weight or bias, of each parameter of the float `layer` that has one."""
        names = {*layer._parameters, *getattr(layer, "parametrizations", ())}
        # The old weight_norm and pruning compute `weight` in a hook.
        names |= {name for name in PARAMETER_ROLES if isinstance(vars(layer).get(name), Tensor)}
        names |= {*PARAMETER_ROLES} if isinstance(layer, LiveFold) else set()
        return {name: name for name in PARAMETER_ROLES if name in names and layer._parameters.get(name, 0) is not None}

    def feature_axis(self, x: Tensor) -> int:
        """The axis of the features of an input or output."""
        return 1 if x.dim() >= 4 else -1

    def weight_axes(self, weight: Tensor) -> Axes:
        """A parameter's axis of input features, along which blocks run, and of outputs, its channels."""
        return int(weight.dim() > 1), 0

    @property
    def layer_matmuls(self) -> LayerMatmuls | None:
        """What runs this layer's matmuls, if its rule has `matmuls` or `accumulate`."""
        matmuls: Any = self.quantizers._modules.get(MATMULS)
        return None if matmuls is None or matmuls._is_off else matmuls

    def _quantizer(self, role: str, x: Tensor) -> Quantizer:
        """That of an input or an output, in the call under way."""
        found: Any = self.quantizers._modules[role]
        return found if isinstance(found, Quantizer) else found.of_call(self._call or 0, x.device)

    def _begin_call(self) -> None:
        assert self._counter is not None
        number, families = self._counter.take(), self.quantizers.values()
        if number is None and not all(each.are_alike() for each in families if isinstance(each, SiteFamily)):
            raise SettingError(
                f"A checkpoint is running '{self._counter.path}' again, and per_call cannot tell which of its calls "
                "this is. Checkpoint a module around it that is called once in a pass."
            )
        vars(self)["_call"] = number or 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._counter is not None:
            self._begin_call()
        sites = self.quantizers._modules
        if "input" in sites:
            args, kwargs = self._code_inputs(args, kwargs)
        calls: Any = sites.get(CALLS)
        lends = self._has_packed and torch.is_grad_enabled() and not is_compiling()
        compute = self._compute_packed if lends else self.compute
        if calls is not None:
            compute, args, kwargs = calls.run, (compute, self._call, args, kwargs), {}
        if (exposed := self._float32_products()) is None:
            result = compute(*args, **kwargs)
        else:
            result = in_float32(*exposed, compute, *args, **kwargs)
        matmuls = self.layer_matmuls if MATMULS in sites else None
        if matmuls is not None and not matmuls.has_run:
            raise SettingError(
                f"The layer '{matmuls.path}' has a forward of its own that multiplies in float, so matmuls and "
                "accumulate cannot reach it. Have it call super().forward, or leave it out with an earlier rule."
            )
        return self.code_output(result) if "output" in sites else result

    def _float32_products(self) -> tuple[Kinds, torch.device] | None:
        """The kinds of product that it leaves to torch in float32, and where, if TF32 could round their operands."""
        for parameter in self._parameters.values() if self.product_kinds else ():
            if isinstance(parameter, PackedParameter):  # the compiler cannot follow the stand-in
                dtype, device = parameter.held.dtype, parameter.held.stored.device
                if len(parameter.held.shape) > 1:
                    break
            elif parameter is not None and parameter.dim() > 1:
                dtype, device = parameter.dtype, parameter.device
                break
        else:
            is_computed = "parametrizations" in self._modules or "weight" in self.__dict__
            if not (is_computed and self.product_kinds) or (source := next(self.parameters(), None)) is None:
                return None
            dtype, device = source.dtype, source.device
        if dtype is not torch.float32:
            return None
        if device.type not in ("cpu", "cuda"):
            return None
        if not self.float_class.forward.__module__.startswith(_STOCK_FORWARDS):  # which may also turn autocast off
            return (OLD_SWITCHES, *self.product_kinds), device
        return (
            None
            if torch.is_autocast_enabled(device.type) or self._spares_tf32(device)
            else (self.product_kinds, device)
        )

    def _spares_tf32(self, device: torch.device) -> bool:
        """Whether torch multiplies nothing for it, or only values that TF32 holds."""
        return False

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        """Run the float class's `forward` while the names of its parameters stand for coded values."""
        if is_compiling():
            return self._compute_with_stand_ins(args, kwargs)
        # Another thread that removed the stand-ins mid-call would leave this one running in float.
        with _locks.get(self) or _locks.setdefault(self, threading.RLock()):
            return self._compute_with_stand_ins(args, kwargs)

    def _compute_packed(self, *args: Any, **kwargs: Any) -> Any:
        with hidden_from_saving_hooks():
            return self.compute(*args, **kwargs)

    def code_output(self, result: Any) -> Any:
        """Code the floating-point tensors in what `compute` returned."""
        return map_floats(self._code_once, result)

    def _code_once(self, x: Tensor) -> Tensor:
        """A block's output is often its last layer's, which an equal quantizer has only just coded."""
        quantizer = self._quantizer("output", x)
        axes = (self.feature_axis(x),) * 2
        if is_compiling():
            return quantizer(x, axes)
        if self._modules and x in _just_coded and _just_coded[x] == (quantizer.effect(axes, x.dim()), _stamp(x)):
            return quantizer.pass_through(x, axes)
        y = quantizer(x, axes)
        if self.is_nested and (effect := quantizer.effect(axes, x.dim())) is not None:
            _just_coded[y] = effect, _stamp(y)
        return y

    def coded_parameter(self, name: str) -> Any:
        """The parameter `name` as the layer computes with it."""
        if self._has_packed and is_compiling() and name in self.quantizers and name in self._parameters:
            site: Any = self.quantizers[name]
            if site.packed is not None:  # the compiler cannot follow the stand-in
                if is_heard():
                    self._report_packed(name)
                return site.packed.traced()
        parameter = getattr(self, name)
        if name not in self.quantizers:
            return parameter
        return self.quantizers[name](parameter, self.weight_axes(parameter))

    @never_compiled
    def _report_packed(self, name: str) -> None:
        site: Any = self.quantizers[name]
        site._report_packed(self._parameters[name])

    def _read(self, name: str) -> Any:
        """`coded_parameter` of a weight or bias, for one of torch's functions: it only reads, so it may share."""
        if is_dynamo_compiling() or type(self).__getattr__ is not _STOCK_GETATTR:
            return self.coded_parameter(name)
        own = self.__dict__  # `getattr` takes as long as all the checks of a kept result
        if name in own or name not in (parameters := own["_parameters"]):
            return self.coded_parameter(name)
        parameter, quantizer = parameters[name], own["quantizers"]._modules.get(name)
        if quantizer is None:
            return parameter
        if (frozen := quantizer._frozen) is None or (coded := frozen.at_once(parameter)) is None:
            coded = quantizer(parameter, axes := self.weight_axes(parameter))
            if frozen is not None:
                quantizer._allow_shortcut(axes)
        return coded

    def _coder(self, role: str) -> Callable[[Tensor], Tensor]:
        def code(x: Tensor) -> Tensor:
            axis = self.feature_axis(x)
            return self._quantizer(role, x)(x, (axis, axis))

        return code

    def _code_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        if self.inputs is None:  # later tensors may well be masks or positions
            keys = [key for key, x in given.items() if isinstance(x, Tensor) and x.is_floating_point()][:1]
            keys = keys or list(given)[:1]
        else:
            keys = [key for key in (*range(len(self.inputs)), *self.inputs) if key in given]
        given.update(zip(keys, map_floats(self._coder("input"), [given[key] for key in keys]), strict=True))
        return tuple(given[at] for at in range(len(args))), {name: given[name] for name in kwargs}

    def _compute_with_stand_ins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stand_ins = {
            name: self.coded_parameter(name)
            for name in self.quantizers
            if name not in ("input", MATMULS, CALLS, *self.outputs)
        }
        if "parametrizations" in self._modules:  # their properties come before the instance's attributes
            makers = dict(self._modules["parametrizations"].items())  # type: ignore[operator, union-attr]
            coded = {name: functools.partial(stand_ins.get, name) for name in stand_ins if name in makers}
            stand_ins["parametrizations"] = makers | coded
        hidden = {name: self.__dict__[name] for name in stand_ins if name in self.__dict__}
        for name, value in stand_ins.items():
            self.__dict__[name] = value
        try:
            return super().forward(*args, **kwargs)
        finally:
            for name in stand_ins:
                if name in hidden:
                    self.__dict__[name] = hidden[name]
                else:
                    del self.__dict__[name]

    def quantized_parameters(self) -> Iterator[tuple[Tensor, Site, int | None]]:
        """See `qgrad.metrics.site.parameter_sites`."""
        for name, parameter in self._parameters.items():
            quantizer: Any = self.quantizers._modules.get(name)
            if parameter is not None and quantizer is not None and quantizer.forward_codec is not None:
                if is_packed(parameter):  # no optimizer can store it
                    continue
                if quantizer.has_fixed_scales:
                    raise SettingError(
                        f"'{quantizer.path}' keeps the scales that GPTQ gave its {name}, so it must keep a float "
                        "master. Leave it out of the optimizer's weights (updates.weights)."
                    )
                if quantizer.counts_in_sums:
                    raise SettingError(
                        f"The scale of the bias of '{quantizer.path}' follows its input's, so it must keep a float "
                        "master. Store the weights in a codec without blocks or channels, as in updates.weights=q4.12."
                    )
                if quantizer.has_state:
                    verb = "learns the codec of" if quantizer.observer is None else "observes"
                    raise SettingError(f"'{quantizer.path}' {verb} its {name}, so it must keep a float master.")
                axis = quantizer.axis_for(quantizer.forward_codec, self.weight_axes(parameter))
                yield parameter, quantizer.site, axis

    def _readers(self) -> Iterator[tuple[str, Tensor, Any]]:
        """The parameters that it reads through a forward codec, with their names and quantizers."""
        for name, parameter in self._parameters.items():
            quantizer: Any = self.quantizers._modules.get(name)
            if parameter is not None and quantizer is not None and quantizer.forward_codec is not None:
                yield name, parameter, quantizer

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("tf32_exposure", None)  # version 2 kept what its warning was about
        super().__setstate__(state)
        for _, parameter, quantizer in self._readers():
            if mark := vars(parameter).get("_qgrad_stored"):  # version 1 kept the record on the parameter
                quantizer._already_coded = quantizer._already_coded or AlreadyCoded(
                    Coding(*mark[:2]), Fingerprint(mark[2], is_sum=True)
                )
        already_coded.enrol(self)

    def _coded_parameters(self) -> Iterator[tuple[Tensor, AlreadyCoded]]:
        """See `already_coded.Holder`."""
        return ((parameter, q._already_coded) for _, parameter, q in self._readers() if q._already_coded is not None)

    def _note_coded(self, records: Mapping[Tensor, AlreadyCoded]) -> None:
        """See `already_coded.Holder`."""
        for _, parameter, quantizer in self._readers():
            if parameter in records:
                quantizer._note_coded(records[parameter])

    # The rest makes `quantizers` follow the layer as a child would.

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        memo = set() if memo is None else memo
        yield from super().named_modules(memo, prefix, remove_duplicate)
        yield from self.quantizers.named_modules(memo, f"{prefix}.quantizers".lstrip("."), remove_duplicate)

    def train(self, mode: bool = True) -> Self:
        self.quantizers.train(mode)
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self.quantizers._apply(fn)
        with packed_parameters.set_aside(self) as packed:
            packed_parameters.follow(packed, fn)
            return super()._apply(fn, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination.update({prefix + name: x.held.stored for name, x in packed_parameters.packed_in(self).items()})
        self.quantizers.state_dict(destination=destination, prefix=f"{prefix}quantizers.", keep_vars=keep_vars)
        records = {name: q._already_coded.plain() for name, _, q in self._readers() if q._already_coded is not None}
        if records and hasattr(destination, "_metadata"):  # there, so that the keys stay those of the float model
            destination._metadata.setdefault(prefix[:-1], {})["already_coded"] = records

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        device = next((parameter.device for parameter in self.parameters()), None)
        if device is None or device.type == "meta":  # its parameters may be about to be assigned
            given = (x.device for key, x in state_dict.items() if key.startswith(prefix) and isinstance(x, Tensor))
            device = next(given, device)
            if any(x.is_meta for x in (*self.quantizers.parameters(), *self.quantizers.buffers())):
                self.quantizers._apply(lambda x: torch.empty_like(x, device=device) if x.is_meta else x)
        quantizer: Any
        for name, quantizer in self.quantizers.items():
            if isinstance(quantizer, Quantizer) and quantizer.has_fixed_scales and prefix + name in state_dict:
                # They were for the weights that are going. A partial state_dict, as an adapter's, leaves both.
                quantizer.observer, quantizer._displaced = quantizer._displaced, None
            quantizer._load_site(state_dict, f"{prefix}quantizers.{name}.", device, missing)
        for name, _, quantizer in self._readers():
            if saved := metadata.get("already_coded", {}).get(name):
                quantizer._note_coded(AlreadyCoded.from_plain(saved, quantizer.forward_codec))
        packed_parameters.load_packed_parameters(self, state_dict, prefix, missing, errors)
        with packed_parameters.set_aside(self):
            super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)

    def extra_repr(self) -> str:
        shown = [f"{name}=({quantizer.extra_repr()})" for name, quantizer in self.quantizers.items()]
        return ", ".join(filter(None, [super().extra_repr(), *shown]))
