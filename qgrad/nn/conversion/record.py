"""The record that a quantized model carries in its hooks, and keeping its quantizers true to its policy."""

import functools
from dataclasses import dataclass, field
from inspect import ismethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qgrad.common.copies import Model
from qgrad.common.torch_private import forward_hooks, remove_hooks, tree_leaves
from qgrad.metrics import meter
from qgrad.migrations import pickles
from qgrad.nn.conversion.first_pass import FirstPass
from qgrad.nn.conversion.folding import Fold
from qgrad.nn.conversion.install import attach, detach
from qgrad.nn.conversion.new_layers import plan_new_layers
from qgrad.nn.conversion.packed_sites import carry_over
from qgrad.nn.conversion.padded_passes import read_masks, read_own_masks, stop_reading_masks
from qgrad.nn.conversion.replace import Changes
from qgrad.nn.layers import registrations
from qgrad.nn.layers.base import quantized_layers
from qgrad.nn.layers.walking import layers_of
from qgrad.nn.quantizers import untrained
from qgrad.nn.quantizers.borrowed import passes
from qgrad.nn.rules.call_plan import expected_calls
from qgrad.nn.rules.plan import make_plan
from qgrad.nn.rules.plan_record import Plan
from qgrad.nn.rules.policy import Policy


@dataclass(eq=False)
class Conversion:
    """What has been done to a quantized model, for `recover` to undo.

    Its methods `before` and `after` are the model's forward hooks, so it follows the model into copies and pickles.

    Attributes:
        original: The parameters and buffers from before, if they were to be kept.
        policy: What new layers are to follow. Earlier releases did not keep it.
        known: The layers that it has been applied to.
        folds: The norms that have been folded, for a stored state that holds some of them unfolded.
    """

    replace: dict[Any, Any]
    fold_bn: bool | str
    original: dict[str, Tensor] | None
    replaced: Changes = field(default_factory=Changes)
    folded: Changes = field(default_factory=Changes)
    attached: Changes = field(default_factory=Changes)
    first_pass: FirstPass = field(default_factory=lambda: FirstPass([]))
    policy: Policy | None = None
    known: list[nn.Module] = field(default_factory=list)
    folds: tuple[Fold, ...] = ()
    _looked_at: int | None = None
    _checked_at: int | None = None

    @staticmethod
    def of(model: nn.Module) -> "Conversion | None":
        """The conversion of `model`, if `quantize_model` was called on that very module."""
        if (old := pickles.take_conversion(model)) is not None:
            remove_hooks(model, meter.begin_pass, meter.end_pass, FirstPass.before, FirstPass.after)
            remove_hooks(model, pickles.LateLayers.check)
            old.first_pass = vars(old).get("first_pass") or FirstPass([])
            old.known = _inner_layers(model)
            old.hook_into(model)
        owners = [hook.__self__ for hook in forward_hooks(model) if ismethod(hook)]
        return next((owner for owner in owners if isinstance(owner, Conversion)), None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_looked_at": None, "_checked_at": None}

    def hook_into(self, model: nn.Module) -> None:
        """Register this conversion's hooks on `model`."""
        model.register_forward_pre_hook(self.before, with_kwargs=True)
        model.register_forward_hook(self.after, always_call=True, with_kwargs=True)
        read_masks(model)
        _listen_for_wrappers()

    def before(self, model: nn.Module, *inputs: object) -> None:
        """Begin a pass of the model. This is its forward pre-hook."""
        passes.count += 1
        if not is_compiling() and self._looked_at != registrations.count:
            self.take_in_new_layers(model)
        self.first_pass.before(model, inputs)
        meter.begin_pass()

    def after(self, model: nn.Module, args: Any, kwargs: Any, _: object = None) -> Any:
        """End a pass of the model. This is its forward hook, which runs after an error too."""
        passes.count = max(passes.count - 1, 0)
        meter.end_pass()
        self.first_pass.after(model)
        if is_compiling():
            return None
        if self._checked_at != registrations.count and model.training and torch.is_grad_enabled():
            self._checked_at = registrations.count  # which a new site raises too
            untrained.watch(model)
        if self.first_pass.has_seen_the_future:
            self.first_pass.has_seen_the_future = False
            has_state = not all(isinstance(each, _PLAIN) for each in tree_leaves((args, kwargs)))  # as a cache has
            if not model.training and not has_state:
                with meter.paused():
                    return model.forward(*args, **kwargs)
        return None

    def take_in_new_layers(self, model: nn.Module) -> None:
        """Quantize the layers that have joined `model` since its policy was set."""
        if not vars(model).get("_is_replica"):  # DataParallel's copies of the layers are all new
            with torch.inference_mode(False):
                if (plan := plan_new_layers(model, self.policy, self.known)) is not None:
                    attach(model, plan, self.attached)
                    self.first_pass = FirstPass(self.first_pass.expected)
            self.known = _inner_layers(model)
            read_masks(model)
        self._looked_at = registrations.count


_PLAIN = (Tensor, int, float, str, type(None))


def _inner_layers(model: nn.Module) -> list[nn.Module]:
    """The model itself is not among them, since its hooks would then keep it in a cycle."""
    return [each.module for each in layers_of(model)[1:]]


@functools.cache
def _listen_for_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_being_wrapped)


def _on_being_wrapped(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """The compiler, DistributedDataParallel and peft take a model as it is now, and may never run its hooks eagerly."""
    if child is None or not (name in ("_orig_mod", "module") or type(parent).__module__.startswith("peft.")):
        return
    for hook in forward_hooks(child):
        if isinstance(owner := getattr(hook, "__self__", None), Conversion):
            owner.take_in_new_layers(child)
            if type(parent).__module__.startswith("peft."):
                read_own_masks(parent, child)


def catch_up(model: Model) -> Model:
    """Quantize the layers that have joined `model` since its last call, as its next call would."""
    for path, conversion in conversions_in(model).items():
        if conversion._looked_at != registrations.count:
            conversion.take_in_new_layers(model.get_submodule(path))
    return model


def conversions_in(model: nn.Module) -> dict[str, Conversion]:
    """By path, the conversions of `model` and of the quantized models that it wraps."""
    return {path: found for path, module in model.named_modules() if (found := Conversion.of(module)) is not None}


def install(model: nn.Module, plan: Plan, policy: Policy, record: Conversion) -> None:
    """Put the plan's quantizers in the place of any that the model has."""
    stored = {x: own for layer in quantized_layers(model) for x, own in layer.declarations().items()}
    codecs = {x: own for layer in quantized_layers(model) for x, own in layer.gradient_codecs().items()}
    detach(model, Changes())
    attach(model, plan, record.attached)
    for layer in quantized_layers(model):
        layer.declare_stored(stored)
        layer.declare_gradient_codecs(codecs)
    record.first_pass = FirstPass(expected_calls(policy))
    record.policy, record.known = policy, _inner_layers(model)


@torch.inference_mode(False)
def replan(model: nn.Module, policy: Policy, record: Conversion) -> None:
    """Give a quantized model the quantizers of `policy`."""
    # Plan on the modules as they were, but be ready to go on unchanged if the policy is refused.
    current = [(module, name, getattr(module, name)) for module, name, _ in record.attached.earlier]
    record.attached.undo()
    try:
        plan = make_plan(model, policy)
        carry_over(model, plan)
    except BaseException:
        for change in current:
            record.attached.set(*change)
        raise
    install(model, plan, policy, record)


def take_quantizers_off(model: nn.Module) -> None:
    """Remove the quantizers of `model`, and the forward hooks of its conversions."""
    for path in conversions_in(model):
        remove_hooks(model.get_submodule(path), Conversion.before, Conversion.after)
    stop_reading_masks(model)
    detach(model, Changes())


def read_in_float(model: nn.Module) -> set[str]:
    """The names of the parameters that, in a first pass, another module than their own has multiplied in float."""
    found = conversions_in(model).items()
    return {f"{path}.{name}".lstrip(".") for path, conversion in found for name in conversion.first_pass.parameters}
