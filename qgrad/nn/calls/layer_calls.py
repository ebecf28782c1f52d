"""The sites of the functions that one module calls in its own `forward`."""

import re
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.utils import checkpoint

from qgrad.common.torch_private import active_pack_hook
from qgrad.errors import SettingError
from qgrad.nn.calls import attention
from qgrad.nn.calls.operations import (
    ATTENTION,
    BY_FUNCTION_NAME,
    CASTS,
    PRODUCTS,
    Call,
    is_a_parameter,
    is_among,
    known_name,
)
from qgrad.nn.products.float32 import in_float32
from qgrad.nn.quantizers.families import SiteFamily
from qgrad.nn.quantizers.straight_through import Axes
from qgrad.nn.quantizers.watchers import CallWatcher, rerouted, watchers

CALLS = "calls"
"""The key of a layer's `quantizers` that holds its `LayerCalls`."""

_ROLE = re.compile(r"(?:call\d+\.)?(relu6(?=_)|[a-z_]+)_?\d+\.([a-z]+)(\d*)")


def call_name(operation: str, number: int) -> str:
    """Such as add0."""
    return f"{operation}{'_' if operation == 'relu6' else ''}{number}"


class LayerCalls(SiteFamily):
    """Its templates are named by operation and role, such as add.output and attention.key. Its sites are numbered.

    Attributes:
        rules: The name of the rule that governs each operation, or attention.
        fired: Those of which an eager pass has coded something.
        is_attention: Whether the module's class says so, which lets products of three axes count as attention's.
        counts_calls: Whether each call of the module has its own sites.
    """

    counts_calls = False

    def __init__(self, path: str, templates: Mapping[str, Any], rules: Mapping[str, str], is_attention: bool) -> None:
        super().__init__(path, templates)
        self.rules, self.is_attention = dict(rules), is_attention
        self.fired: set[str] = set()

    def template_of(self, role: str) -> Any:
        found = _ROLE.fullmatch(role)
        return found and self.templates.get(f"{found[1].rstrip('_')}.{found[2]}")

    def run(self, forward: Callable[..., Any], number: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call `forward` with its calls coded. `number` is that of this call of the module, if it has `per_call`."""
        if self._is_off:
            return forward(*args, **kwargs)
        scope = Scope(self, "" if number is None or not self.counts_calls else f"call{number}.")
        if not is_compiling() and any(name.endswith(".weight") for name in self.templates):
            # torch.func.functional_call puts plain tensors in the place of parameters.
            module = forward.__self__  # type: ignore[attr-defined]
            scope.stand_ins += [each for each in module.parameters() if not isinstance(each, Parameter)]
        with scope:
            result = forward(*args, **kwargs)
        scope.expect_stage(0)
        return result


def enter_child(*_: object) -> None:
    """A forward pre-hook for the modules inside one with `LayerCalls`, whose calls are not that one's own."""
    for watcher in watchers():
        if isinstance(watcher, Scope):
            watcher.depth += 1


def leave_child(*_: object) -> None:
    """The forward hook that goes with `enter_child`."""
    for watcher in watchers():
        if isinstance(watcher, Scope):
            watcher.depth -= 1


def _autograd_state() -> tuple[bool, Any]:
    return torch.is_grad_enabled(), active_pack_hook()


class Scope(CallWatcher):
    """Active for one call of the module. So a checkpoint that calls the module again finds the same sites.

    Attention that is written out goes through three stages: 0 before the scores, 1 before their softmax, and 2 before
    the product with the values.

    Attributes:
        stand_ins: Tensors that count as parameters: those that a layer has coded, or the module has cast.
        probabilities: In stage 2, the softmax's result and what has been made of it.
    """

    def __init__(self, calls: LayerCalls, prefix: str) -> None:
        super().__init__()
        self.calls, self.prefix, self.stage = calls, prefix, 0
        self.counts: dict[str, int] = {}
        self.stand_ins: list[Tensor] = []
        self.probabilities: list[Tensor] = []
        self.began_with = None if is_compiling() else _autograd_state()

    def saw_coding(self, x: Tensor, coded: Tensor, codec: object) -> None:
        if not self.depth and is_a_parameter(x, self.stand_ins):
            self.stand_ins.append(coded)
        if is_among(x, self.probabilities):
            self.probabilities.append(coded)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stage, result = self.stage, self._handle(function, args, kwargs or {})
        if self.stage == 2 and isinstance(result, Tensor):  # noqa: SIM102
            if stage == 1 or any(is_among(each, self.probabilities) for each in args):
                self.probabilities.append(result)
        return result

    def _handle(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        rules = self.calls.rules
        name = "" if self.depth else known_name(function)
        if name in ATTENTION and "attention" in rules:
            own = attention.scaled_dot_product if name == ATTENTION[0] else attention.multi_head
            query = args[0] if args else kwargs["query"]
            return _multiplied(query, own, self._coders(self._count("attention")), *args, **kwargs)
        if name in CASTS and args and isinstance(args[0], Tensor) and is_a_parameter(args[0], self.stand_ins):
            result = function(*args, **kwargs)
            self.stand_ins += [result] if isinstance(result, Tensor) else []
            return result
        operation = BY_FUNCTION_NAME.get(name)
        is_written_out = "attention" in rules and operation in ("matmul", "softmax")
        if operation not in rules and not is_written_out:
            return function(*args, **kwargs)
        call = Call(function, name, args, kwargs, self.stand_ins)
        is_attended = is_written_out and self._follow_attention(call)
        if operation in rules and call.operands:
            return self._code_call(call, self._count(call.operation))
        return _multiplied(call.operands[0].tensor, call.run) if is_attended else call.run()

    def _count(self, operation: str) -> str:
        """The name of the call that begins, such as add0."""
        number = self.counts.get(operation, 0)
        self.counts[operation] = number + 1
        self._refuse_inner_checkpoint()
        return self._name(operation, number)

    def _note_fired(self, operation: str) -> None:
        if not is_compiling():
            self.calls.fired.add(operation)

    def _name(self, operation: str, number: int) -> str:
        return self.prefix + call_name(operation, number)

    def _refuse_inner_checkpoint(self) -> None:
        if is_compiling() or self.began_with is None or not self.began_with[0] or self.began_with == _autograd_state():
            return
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not LayerCalls.run.__code__:
            if frame.f_code.co_filename == checkpoint.__file__:
                raise SettingError(
                    f"'{self.calls.path}' checkpoints a function inside its own forward. That runs again where ops and "
                    "attention cannot reach it, so the gradients would be wrong. Checkpoint a whole module instead."
                )
            frame = frame.f_back

    def _code(self, call: str, operation: str, role: str, x: Tensor, axes: Axes, index: str = "") -> Tensor:
        template = self.calls.templates.get(f"{operation}.{role}")
        if template is None or not template.is_active:
            return x
        self._note_fired(operation)
        return self.calls.site(f"{call}.{role}{index}", template, x.device)(x, axes)

    def _coders(self, call: str) -> attention.Coders:
        def coder(role: str) -> Callable[[Tensor], Tensor] | None:
            if f"attention.{role}" not in self.calls.templates:
                return None
            return lambda x: self._code(call, "attention", role, x, (-1, -1))

        return attention.Coders(*[coder(role) for role in attention.TENSORS])

    def _follow_attention(self, call: Call) -> bool:
        """Code the factors of `call` if it is one of the two products of attention, and say whether it was."""
        factors = call.factors
        if call.operation == "softmax":
            dim = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
            if self.stage == 1 and factors and dim not in (None, -1, factors[0].tensor.dim() - 1):
                self.expect_stage(0)  # the first factor was the key, if anything
            self.stage = 2 if self.stage else 0
            return False
        least = 3 if self.calls.is_attention else 4
        if len(factors) != 2 or any(each.tensor.dim() < least or each.is_parameter for each in factors):
            return False
        if self.stage == 2:
            self._refuse_inner_checkpoint()
            coders = self._coders(self._name("attention", self.counts["attention"] - 1))
            left, right = factors[0].tensor, factors[1].tensor
            if is_among(right, self.probabilities) and not is_among(left, self.probabilities):  # value.mT @ probs.mT
                coded = coders.code("value", left.mT).mT, coders.code("probs", right.mT).mT
            else:
                value = coders.code("value", right)
                coded = coders.code("probs", left), value
            self.probabilities = []
        else:
            self.expect_stage(0)
            coders = self._coders(self._count("attention"))
            coded = coders.code("query", factors[0].tensor), coders.code("key", factors[1].tensor.mT).mT
        self.stage = 0 if self.stage else 1
        for factor, tensor in zip(factors, coded, strict=True):
            call.replace(factor, tensor)
        return True

    def expect_stage(self, stage: int) -> None:
        """Raise if what looked like attention has turned out to be something else."""
        if self.stage != stage:
            raise SettingError(
                f"'{self.calls.path}' multiplies activations in another way than scores, softmax and values, so an "
                "attention rule cannot tell its tensors apart. Leave it out of the rule, and reach it with ops=matmul."
            )

    def _code_call(self, call: Call, name: str) -> Any:
        operation, target, is_in_place = call.operation, call.kwargs.pop("out", None), call.is_in_place
        if is_in_place:  # on a copy, since autograd may keep what the call reads or gives
            target = call.operands[0].tensor
        has_weight = call.factors[-1].is_parameter if call.factors else False
        self._code_operands(call, name)
        if is_in_place and call.operands[0].tensor is target:
            call.replace(call.operands[0], call.operands[0].tensor.clone())
        template = self.calls.templates.get(f"{operation}.matmuls")
        if template is None:
            result = _multiplied(call.operands[0].tensor, call.run) if operation in PRODUCTS else rerouted(call.run)
        else:
            self._note_fired(operation)
            matmuls = self.calls.site(f"{name}.matmuls", template, call.operands[0].tensor.device)
            result = rerouted(_multiply, call, matmuls, has_weight)
        values = result[0] if isinstance(result, tuple) else result  # beside a pool's indices
        if isinstance(values, Tensor) and values.is_floating_point():
            values = self._code(name, operation, "output", values, call.axes_of(values))
        if target is not None:
            return (target if is_in_place else target.resize_as_(values)).copy_(values)
        return (values, *result[1:]) if isinstance(result, tuple) else values

    def _code_operands(self, call: Call, name: str) -> None:
        operation, factors = call.operation, call.factors
        for at, operand in enumerate(factors):
            is_parameter = operand.is_parameter
            role = "weight" if is_parameter and f"{operation}.weight" in self.calls.templates else "input"
            is_the_weight = role == "weight" and at == 1 and operation in PRODUCTS
            index = "" if len(factors) == 1 or is_the_weight else str(at)
            axes = call.axes_of(operand.tensor, at, is_parameter)
            call.replace(operand, self._code(name, operation, role, operand.tensor, axes, index))
        for operand in call.operands:
            if operand.is_bias:
                call.replace(operand, self._code(name, operation, "bias", operand.tensor, (0, 0)))


def _multiplied(operand: Tensor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, whose products have coded operands, in the place of the model's call and without TF32."""
    if operand.dtype is not torch.float32:
        return rerouted(function, *args, **kwargs)
    return rerouted(in_float32, ("matmul", "conv"), operand.device, function, *args, **kwargs)


def _multiply(call: Call, matmuls: Any, has_weight: bool) -> Tensor:
    """A matmul or a linear, by way of its `LayerMatmuls`."""
    (a, b), bias = [each.tensor for each in call.factors], [each.tensor for each in call.operands if each.is_bias]
    if call.operation == "linear" and b.dim() == 2:
        return matmuls.linear(a, b, bias[0] if bias else None, False, has_weight)
    product, alpha, beta = matmuls.product(a, b, has_weight), call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
    product = product if alpha == 1 else product * alpha
    return torch.add(product, bias[0], alpha=beta) if bias and beta != 0 else product
