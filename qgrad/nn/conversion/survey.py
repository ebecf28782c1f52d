"""Watches a model's first pass for what stays in float. It changes no result, and later passes run without it."""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from inspect import ismethod
from types import FrameType, MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from qgrad.codecs.base import Codec
from qgrad.codecs.capacity import holds
from qgrad.common.torch_private import (
    base_of,
    forward_hooks,
    function_modes,
    module_called_in,
    push_function_mode,
    remove_function_mode,
)
from qgrad.kernels import dispatch
from qgrad.nn.calls.layer_calls import LayerCalls
from qgrad.nn.calls.operations import ATTENTION, BY_FUNCTION_NAME, KEEP_THE_GRID, PRODUCTS, Call
from qgrad.nn.conversion.causality import says_it_is_causal, warn_if_it_sees_the_future
from qgrad.nn.quantizers.families import families_of
from qgrad.nn.quantizers.quantizer import quantizers_of
from qgrad.nn.quantizers.watchers import CallWatcher
from qgrad.nn.rules.selection import layers_of


class FloatOperation(NamedTuple):
    """Something that a layer does in float: an operation of `ops`, attention, or "input" for a product's own."""

    path: str
    what: str


class FirstPass:
    """The hooks of a whole model, and what they have found.

    Attributes:
        expected: The rules with `ops` or `attention` that must fire, each with an operation.
        operations: What stayed in float; None before the first eager pass.
        parameters: By name, the sizes of those that a module other than their own multiplied in float.
        inexact_sums: By layer, the bits that its fixed-point sums may need, where their dtype has fewer.
    """

    inexact_sums: Mapping[str, int] = MappingProxyType({})

    def __init__(self, expected: list[tuple[str, str]]) -> None:
        self.expected = expected
        self.operations: list[FloatOperation] | None = None
        self.parameters: dict[str, int] = {}
        self._survey: _Survey | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_survey": None}

    @staticmethod
    def read_in_float(model: nn.Module) -> list[str]:
        """The `parameters` of each quantized model within `model`, by their names in that."""
        return [
            f"{path}.{name}".lstrip(".")
            for path, module in model.named_modules()
            for hook in forward_hooks(module)
            if ismethod(hook) and isinstance(hook.__self__, FirstPass)
            for name in hook.__self__.parameters
        ]

    def before(self, model: nn.Module, _: object) -> None:
        """The forward pre-hook."""
        if not is_compiling() and self.operations is None and dispatch.is_plain(torch.empty(0)):
            if self._survey is not None and not self._survey.close():  # an interrupt may have skipped `after`
                return
            self._survey = None
            if any(part._is_off for part in (*quantizers_of(model), *families_of(model))):
                return  # it would find everything in float
            self._survey = _Survey(model)
            self._survey.open()

    def after(self, model: nn.Module, *_: object) -> None:
        """The forward hook, which runs after an error too."""
        if is_compiling() or (survey := self._survey) is None or not survey.close():
            return
        self._survey = None
        if sys.exception() is survey.error_at_start:
            self.operations, self.parameters = list(dict.fromkeys(survey.notes.values())), survey.parameters
            self.inexact_sums = survey.inexact_sums
            if survey.is_causal or says_it_is_causal(model):
                warn_if_it_sees_the_future(model, survey.positions)
            if idle := self.idle_rules(model):
                listed = ", ".join(f"'{rule}' ({operation})" for rule, operation in idle)
                warnings.warn(
                    f"These rules met no such call in the first pass, so they quantize nothing: {listed}. A rule "
                    "reaches the calls in the forward of the modules that it selects, not in their children's; and "
                    "its weight and bias reach only the operands that are parameters or a product's bias.",
                    stacklevel=1,
                )

    def idle_rules(self, model: nn.Module) -> list[tuple[str, str]]:
        """Those of `expected` that no eager pass has met."""
        families = [module for module in model.modules() if isinstance(module, LayerCalls) and not module._is_off]
        fired = {(calls.rules[operation], operation) for calls in families for operation in calls.fired}
        return [each for each in self.expected if each not in fired] if families else []


class _Survey(CallWatcher):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.paths = {id(layer.module): layer.paths[0] for layer in layers_of(model)}
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.attentions = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
        self.thread, self.error_at_start = threading.get_ident(), sys.exception()
        self.notes: dict[object, FloatOperation] = {}
        self.parameters: dict[str, int] = {}
        self.coded: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.sums: dict[int, tuple[weakref.ref[Tensor], object]] = {}
        self.fixed_point_bits = WeakTensorKeyDictionary()
        """The significant bits of the tensors that are in fixed point."""
        self.inexact_sums: dict[str, int] = {}
        self.hooks: list[Any] = []
        self.stepped_aside = self.is_causal = False
        self.positions: int | None = None

    def open(self) -> None:
        push_function_mode(self)
        for module in self.attentions:  # it leaves its fused path under any mode, which would change last bits
            self.hooks.append(module.register_forward_pre_hook(self._step_aside, with_kwargs=True))
            self.hooks.append(module.register_forward_hook(self._step_back, always_call=True))

    def close(self) -> bool:
        """False if it is another thread's."""
        if self.thread != threading.get_ident():
            return False
        for hook in self.hooks:
            hook.remove()
        remove_function_mode(self)
        return True

    def _step_aside(self, module: nn.Module, _: object, kwargs: dict[str, Any]) -> None:
        self.is_causal |= kwargs.get("is_causal") is True
        is_reached = any(isinstance(each, LayerCalls) and "attention" in each.rules for each in module.modules())
        if not is_compiling() and not is_reached and function_modes()[-1:] == [self]:
            self.notes[object()] = FloatOperation(self.paths[id(module)], "attention")
            self.stepped_aside = True
            remove_function_mode(self)

    def _step_back(self, *_: object) -> None:
        if not is_compiling() and self.stepped_aside and self.thread == threading.get_ident():
            self.stepped_aside = False
            push_function_mode(self)

    def saw_matmuls(self, matmuls: Any, x: Tensor, weight: Tensor, result: Tensor, summed: int) -> None:
        if not is_compiling() and (own := matmuls.accumulator_of("output")) and own.codec.fixed_point_step:
            self._note_sums(matmuls.path, own.codec.significant_bits, x.dtype)

    def _note_sums(self, path: str, bits: int, dtype: torch.dtype) -> None:
        if not holds(dtype, bits):
            self.inexact_sums[path] = max(bits, self.inexact_sums.get(path, 0))

    def saw_coding(self, x: Tensor, coded: Tensor, codec: Codec) -> None:
        if not is_compiling():
            self.coded[id(coded)] = coded
            if codec.fixed_point_step is not None:
                self.fixed_point_bits[coded] = codec.significant_bits
            result, note = self.sums.get(id(x), (None, None))
            if result is not None and result() is x:
                self.notes.pop(note, None)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is functional.embedding and not is_compiling() and self.positions is None and result.dim() == 3:
            self.positions = result.shape[1]
        if function is functional.scaled_dot_product_attention and not is_compiling():
            self.is_causal |= (kwargs or {}).get("is_causal", args[5:6] and args[5]) is True
        if not is_compiling() and not self.depth and isinstance(result, Tensor | tuple):
            self._note(getattr(function, "__name__", ""), function, args, kwargs or {}, result)
        return result

    def _is_coded(self, x: Any) -> bool:
        if isinstance(x, list | tuple):
            return bool(x) and all(map(self._is_coded, x))
        return self.coded.get(id(x), self) is x

    def _note(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
        operation = BY_FUNCTION_NAME.get(name)
        source = args[1] if name in ("embedding", "copy_") and len(args) > 1 else args[0] if args else None
        if operation in ("relu", "relu6", "hardtanh") and (pending := self.sums.get(id(source))):  # noqa: SIM102
            if pending[0]() is source:  # a sum may be coded after its activation
                self.sums[id(result)] = weakref.ref(result), pending[1]
        if name in KEEP_THE_GRID or name in ("embedding", "copy_") or operation in ("relu", "max_pool", "cat"):
            for x in result if isinstance(result, tuple) else [result]:
                if isinstance(x, Tensor) and self._is_coded(source):
                    self.coded[id(x)] = x
                    parts = source if isinstance(source, list | tuple) else [source]
                    if all(part in self.fixed_point_bits for part in parts):
                        self.fixed_point_bits[x] = max(self.fixed_point_bits[part] for part in parts)
            return
        if name in ATTENTION:
            self.notes[object()] = FloatOperation(self._caller()[0], "attention")
        elif operation in PRODUCTS:
            self._note_product(Call(function, name, args, kwargs), result)
        elif operation in ("add", "sub") and len(Call(function, name, args, kwargs).operands) == 2:
            self.notes[note := object()] = FloatOperation(self._caller()[0], operation)
            self.sums[id(result)] = weakref.ref(result), note
        if result is source and name.rstrip("_") != name:  # changed in place
            self.coded.pop(id(result), None)
            self.fixed_point_bits.pop(result, None)

    def _note_product(self, call: Call, result: Any) -> None:
        (path, module), uncoded = self._caller(), [each for each in call.factors if not self._is_coded(each.tensor)]
        own = {id(parameter) for parameter in module.parameters(recurse=False)} if module is not None else set()
        is_layers_own = bool(own) and (call.operation in ("linear", "conv") or call.name == "addmm")
        for factor in call.factors:
            parameter = base_of(factor.tensor)
            if factor.is_parameter and id(parameter) not in own and id(parameter) in self.names:
                self.parameters[self.names[id(parameter)]], is_layers_own = parameter.numel(), False
        factors = [each.tensor for each in call.factors]
        if len(factors) == 2 and all(x in self.fixed_point_bits for x in factors) and factors[0].dim():
            summed = factors[1].shape[1:].numel() if call.operation == "conv" else factors[0].shape[-1]
            bits = sum(self.fixed_point_bits[x] for x in factors) + (summed - 1).bit_length()
            self._note_sums(path, bits, result.dtype)
        if is_layers_own:
            uncoded = [each for each in uncoded if each is call.factors[0] or each.place == call.factors[0].place]
        if uncoded:
            self.notes[object()] = FloatOperation(path, "input" if is_layers_own else call.operation)

    def _caller(self) -> tuple[str, nn.Module | None]:
        """The innermost of the model's modules that is running. Hooks on all would cost more, and show."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if id(module := module_called_in(frame)) in self.paths:
                return self.paths[id(module)], module
            frame = frame.f_back
        return "", None
