"""Turns any optimizer into one that codes its weights, gradients and state."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from qgrad.codecs import Codec
from qgrad.codecs.coding import Coding
from qgrad.codecs.names.building import CodecLike
from qgrad.common.subclassing import subclass
from qgrad.errors import SettingError, check_flag, check_whole
from qgrad.metrics.site import Address, Site
from qgrad.optim import state_dict as state
from qgrad.optim.packed_state import warn_of_limits
from qgrad.optim.settings import Planner, is_kahan
from qgrad.optim.state import footprint
from qgrad.optim.state.inventory import describe, stock_step
from qgrad.optim.stepper import Stepper
from qgrad.optim.steps import take_step
from qgrad.optim.steps.formulas import has_formula
from qgrad.optim.steps.fusion import Fusion, routes_of
from qgrad.optim.steps.mode_switch import switch_mode

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def quantize_optimizer(
    optimizer: AnyOptimizer,
    weights: CodecLike | nn.Module | None = None,
    grads: CodecLike | None = None,
    accumulator: CodecLike | None = None,
    grad_scale: float = 1.0,
    buffers: Mapping[str, CodecLike | None] | CodecLike | None = None,
    packed: bool = False,
    *,
    seed: int = 0,
    fused: bool = False,
    use_coded_buffers: bool = False,
) -> AnyOptimizer:
    """Make `optimizer` code its tensors in each step, and return the same object.

    A step sets gradient = grads(grad_scale * gradient), lets the stock optimizer step on the accumulator or,
    without one, on the weights, and then codes the accumulator, the weights and the buffers. The weights are
    also coded now. A parameter group overrides a setting with a key of the same name, or opts out with None.

    Args:
        weights: The codec that parameters are stored in, or a quantized model for each site's own.
        grads: The codec of the gradients.
        accumulator: The codec of a second copy of the weights, which collects the updates. Or "kahan" or
            "kahan:CODEC", to keep only what rounding took from the weights.
        grad_scale: A positive factor on the gradients, such as one over a loss scale.
        buffers: Codecs by state key, or one codec for all buffers of a parameter's shape. The keys
            "second_moments" (kept positive) and "default" cover such buffers that are not named.
        packed: Between steps, hold those buffers and the accumulator as packed bytes. The results are the same.
        seed: Seeds stochastic rounding. Give every rank the same one, or their weights drift apart.
        fused: Take the step of SGD, Adam or AdamW in one pass of qgrad's own, which is much quicker. Its last bits
            differ from the stock optimizer's. What it cannot take steps as without it, and you are told why.
        use_coded_buffers: With `fused`, the update reads each buffer after it is coded, as hardware does.

    >>> sgd = torch.optim.SGD(nn.Linear(3, 2).parameters(), lr=0.1, momentum=0.9)
    >>> quantize_optimizer(sgd, weights="q4.12:sr", buffers={"momentum_buffer": "q4.12:sr"}) is sgd
    True
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"quantize_optimizer takes a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    if isinstance(optimizer, QuantizedOptimizer):
        raise SettingError("This optimizer is already quantized. Its parameter groups can override its codecs.")
    # A scheduler's patch calls the stock step directly; ours does the scheduler's bookkeeping in its place.
    if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        raise SettingError("This optimizer has had its step patched. Quantize it before patching it.")
    check_whole("seed", seed, 0)
    settings = {"weights": weights, "grads": grads, "accumulator": accumulator, "buffers": buffers}
    planner = Planner(settings | {"grad_scale": grad_scale})
    if planner.names and not any(p in planner.names for group in optimizer.param_groups for p in group["params"]):
        raise SettingError("weights: The optimizer holds none of this model's parameters.")
    wants_kahan = is_kahan(accumulator) or any(is_kahan(group.get("accumulator")) for group in optimizer.param_groups)
    if wants_kahan and not any(member.is_kahan for member in planner.settings_of(optimizer)):
        raise SettingError("accumulator: Kahan compensation needs weights that are rounded. Give `weights` a codec.")
    check_flag("packed", packed)
    if packed:
        members = list(planner.settings_of(optimizer))
        if not any(member.state_codecs() for member in members):
            raise SettingError("packed needs something to pack. Give `buffers` or `accumulator` a codec.")
        warn_of_limits(optimizer, type(optimizer), members, fused and has_formula(type(optimizer)))
    check_flag("fused", fused)
    check_flag("use_coded_buffers", use_coded_buffers)
    if use_coded_buffers and not fused:
        raise SettingError("use_coded_buffers needs fused=True: a stock step reads its buffers before they are coded.")
    stepper = Stepper(type(optimizer), planner, seed, packed, fused, use_coded_buffers)
    if fused:
        ways = [way for _, _, way in routes_of(stepper, optimizer, list(planner.settings_of(optimizer)))]
        if use_coded_buffers and not any(isinstance(way, Fusion) and any(way.codecs) for way in ways):
            raise SettingError("use_coded_buffers needs a buffer that is coded. Give `buffers` a codec.")
    stepper.start(optimizer)
    vars(optimizer).pop("step", None)
    # A fused optimizer would otherwise be handed gradients that a GradScaler has not yet unscaled.
    vars(optimizer).update(_stepper=stepper, _step_supports_amp_scaling=False)
    has_modes = all(callable(getattr(type(optimizer), name, None)) for name in ("train", "eval"))
    optimizer.__class__ = subclass(SwitchingOptimizer if has_modes else QuantizedOptimizer, type(optimizer))
    return optimizer


def quantize_by_site(
    optimizer: Optimizer, codecs: Mapping[Tensor, Mapping[str, Codec]], names: Mapping[Tensor, str], seed: int
) -> None:
    """`quantize_optimizer` with each parameter's own codecs, by the roles of its sites. The groups stay as they are."""
    quantized: Any = quantize_optimizer(optimizer, weights="fp32", seed=seed)
    stepper: Stepper = quantized._stepper
    stepper.planner.by_site, stepper.planner.names = codecs, dict(names)
    stepper.start(optimizer)


class QuantizedOptimizer(Optimizer):
    """The mixin that an optimizer's class gains."""

    _stepper: Stepper

    @Optimizer.profile_hook_step
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Take a stock step between the codecs, and return the closure's loss."""
        self._opt_called = True
        stock = functools.partial(stock_step(self._stepper.stock_class), self)
        if args and callable(args[0]):
            return take_step(self._stepper, self, lambda closure: stock(closure, *args[1:], **kwargs), args[0])
        if kwargs.get("closure") is not None:
            closure = kwargs.pop("closure")
            return take_step(self._stepper, self, lambda closure: stock(*args, closure=closure, **kwargs), closure)
        return take_step(self._stepper, self, lambda: stock(*args, **kwargs), None)

    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)  # so that torch wraps it no further

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, and code its weights."""
        super().add_param_group(param_group)
        try:
            self._stepper.start(self, first_group=len(self.param_groups) - 1)
        except SettingError:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The stock state, with the accumulators and the random stream."""
        return state.save(self, self._stepper, super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of a quantized or a stock optimizer. The codecs stay as they are."""
        state.load(self, self._stepper, state_dict, super().load_state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stepper": self._stepper, "_step_supports_amp_scaling": False}

    def held_bytes(self) -> int:
        """The memory that the state and the accumulators hold now."""
        return footprint.held_bytes(self, self._stepper)

    def footprint_bytes(self) -> int:
        """The memory that they would hold when packed."""
        return int(self._unread_footprint_bytes())

    def _unread_footprint_bytes(self) -> int | Tensor:
        """The same, without waiting for the device: a tensor if a code's length depends on the data."""
        return footprint.footprint_bytes(self, self._stepper)

    def weight_codings(self) -> dict[Tensor, Coding]:
        """The codec and axis of each parameter that is stored on a grid."""
        return {m.parameter: m.weights for m in self._stepper.planner.settings_of(self) if m.weights is not None}

    def sites(self) -> list[Site]:
        """The tensors that a step codes. A foreign optimizer's buffers appear once it has stepped."""
        predicted = self._stepper.inventory.predict(self) or {}
        found = []
        for member in self._stepper.planner.settings_of(self):
            parameter = member.parameter
            codecs = {"weight": member.weights.codec if member.weights else None}
            if parameter.requires_grad:
                codecs |= {
                    "weight_grad": member.grads,
                    "accumulator": member.accumulator.codec if member.accumulator else None,
                }
                buffers = predicted.get(parameter) or describe(parameter, self.state.get(parameter, {}))
                codecs |= {f"optimizer_{name}": member.buffers.codec_for(name, buffers[name]) for name in buffers}
            found += [Site(member.name, role, codec) for role, codec in codecs.items() if codec is not None]
        return found

    def _awaits_buffers(self) -> bool:
        """Whether `sites` may lack buffers that have a codec, since only a step can tell which there are."""
        has_codecs = any(member.buffers for member in self._stepper.planner.settings_of(self))
        return has_codecs and not self._stepper.steps and self._stepper.inventory.predict(self) is None

    def _packs_without_fusing(self) -> bool:
        """Whether the state is packed by the reference step, though the fused one could take it."""
        stepper = self._stepper
        if stepper.fuses or not stepper.packs or not has_formula(stepper.stock_class):
            return False
        routes = routes_of(stepper, self, list(stepper.planner.settings_of(self)))
        return any(isinstance(way, Fusion) and way.recipe is not None for _, _, way in routes)

    def _set_codec(self, address: Address, code: Codec) -> None:
        """Give one of the `sites` another codec, from the next step on."""
        planner = self._stepper.planner
        parameter = next(member.parameter for member in planner.settings_of(self) if member.name == address.path)
        planner.by_site = {**planner.by_site, parameter: {**planner.by_site.get(parameter, {}), address.role: code}}


class SwitchingOptimizer(QuantizedOptimizer):
    """The mixin for an optimizer with `train` and `eval`, as schedule-free ones have."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Switch to the weights that gradients are taken at."""
        stock: Any = super()
        return switch_mode(self._stepper, self, functools.partial(stock.train, *args, **kwargs))

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        """Switch to the averaged weights, coded."""
        stock: Any = super()
        return switch_mode(self._stepper, self, functools.partial(stock.eval, *args, **kwargs))
