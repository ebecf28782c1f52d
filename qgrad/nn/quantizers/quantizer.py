"""The module that codes a tensor on the way forward and its gradient on the way back."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qgrad.codecs.already_coded import AlreadyCoded
from qgrad.codecs.base import Codec
from qgrad.codecs.capacity import warn_if_too_narrow
from qgrad.codecs.coding import Coding
from qgrad.codecs.names.building import CodecLike, optional_codec, warn_if_learnable
from qgrad.codecs.wrappers.matrices import per_expert
from qgrad.common import capture
from qgrad.common.torch_private import count_function_modes, is_jit_tracing, never_compiled
from qgrad.errors import SettingError, check_flag, within
from qgrad.kernels import dispatch
from qgrad.metrics import meter
from qgrad.metrics.reporting import When, is_heard, key_to_tell, report, report_decoding
from qgrad.metrics.site import Site
from qgrad.nn.packing.packed_weight import PackedParameter, PackedWeight
from qgrad.nn.quantizers.estimators import STRAIGHT_THROUGH, Estimator, EstimatorLike, as_estimator
from qgrad.nn.quantizers.frozen_weights import KeepsFrozenWeight
from qgrad.nn.quantizers.own_gradients import first_round_trip, warn_of_ignored
from qgrad.nn.quantizers.ranges import FixedScales, ObserverLike, RangeSource, as_range_source
from qgrad.nn.quantizers.straight_through import Affine, Axes, CodedGradient, Estimated, normalised
from qgrad.nn.quantizers.watchers import unwatched, watchers

PARAMETER_ROLES = ("weight", "bias")


class Quantizer(KeepsFrozenWeight):
    """Applies the `forward` codec to its input and the `backward` codec to the gradient. Either may be None.

    Args:
        zero_clipped_grad: Give no gradient to values outside the forward codec's range, whatever the estimator.
        tag: Report to the Meter under `tag` and `tag_grad`, instead of as activations or weights.
        axis: The axis of blocks or channels, instead of the one that the layer or the codec picks.
        observer: Where the forward codec's range comes from, instead of from each tensor. An observer watches in
            training mode until it is frozen.
        estimator: How the gradient passes the forward rounding: ste (straight through), clipped, trust, ewgs, autograd
            or your own; or a mapping of `kind` and its settings.

    >>> x = torch.tensor([0.3], requires_grad=True)
    >>> y = Quantizer(forward="q2.2", backward="q2.1")(x)
    >>> y.backward(torch.tensor([0.7]))
    >>> y.item(), x.grad.item()
    (0.25, 0.5)
    """

    estimator: Estimator = STRAIGHT_THROUGH
    packed: PackedWeight | None = None
    """Its parameter, once `pack_weights` has packed that. It then decodes instead of coding."""
    seen: tuple[tuple[int, ...], Axes] | None = None
    """The shape of the first tensor that it was given, and its axes."""
    _displaced: RangeSource | None = None
    """The observer that it was set up with, if fixed scales have taken its place."""
    _is_off = False
    _already_coded: AlreadyCoded | None = None
    """Of its parameter, from whoever has stored that in the forward codec."""
    _stacked: str | None = None
    """The layout of its parameter, if that is a stack of experts."""
    _checked_dtype: torch.dtype | None = None
    _is_unexamined = False
    """Whether its forward codec is a user's, and has yet to show whether it has a gradient of its own."""

    def __init__(
        self,
        forward: CodecLike | None = None,
        backward: CodecLike | None = None,
        zero_clipped_grad: bool = False,
        tag: str | None = None,
        *,
        axis: int | None = None,
        observer: ObserverLike | None = None,
        estimator: EstimatorLike = "ste",
    ) -> None:
        super().__init__()
        check_flag("zero_clipped_grad", zero_clipped_grad)
        if tag is not None and not (isinstance(tag, str) and tag):
            raise SettingError(f"tag={tag!r} must be a name.")
        if axis is not None and type(axis) is not int:
            raise SettingError(f"axis={axis!r} must be a whole number.")
        self.zero_clipped_grad, self.tag, self.axis = zero_clipped_grad, tag, axis
        self.estimator = as_estimator(estimator)
        self.observer: RangeSource | None = None
        self._set_codecs(forward, backward)
        if observer is not None:
            self.set_observer(observer)
        self.path, self.role = "", "output"
        self.parameter_name: str | None = None
        self.fired = self.calibrating = False

    def _set_codecs(self, forward: CodecLike | None, backward: CodecLike | None) -> None:
        """Check both, then take them. A range that still fits is kept."""
        with within("forward"):
            values = per_expert(optional_codec(forward), self._stacked)
        with within("backward"):
            gradients = per_expert(optional_codec(backward), self._stacked)
        if self.packed is not None and values != self.forward_codec:
            self.packed.refuse(f"its codec cannot change to {values}")
        self.estimator.check(values)
        warn_if_learnable(gradients, "in a backward codec")
        module = None if values is None else values.learnable_module
        self._is_unexamined = bool(values and values.is_differentiable and not self.estimator.differentiates_the_codec)
        self._modules.pop("codec_module", None)
        if self.estimator.differentiates_the_codec and module is not None:
            self.codec_module = module
        elif values is not None and module is not None and any(each.requires_grad for each in module.parameters()):
            warn_of_ignored(values, "learnable parameters", self.estimator)
            self._is_unexamined = False
        if self.observer is not None and not self.observer.outlives(self.forward_codec, values):
            self.observer = self._displaced = None
        self._checked_dtype = None
        self.forward_codec: Codec | None = values
        self.backward_codec: Codec | None = gradients

    def code_per_expert(self, layout: str) -> None:
        """Code each matrix of a stack as a Linear's weight would be."""
        if self.observer is not None:
            raise SettingError("No observer keeps a range for each stacked expert. Drop it, or give an axis.")
        self._stacked = layout
        self.forward_codec = per_expert(self.forward_codec, layout)
        self.backward_codec = per_expert(self.backward_codec, layout)

    def set_observer(self, observer: ObserverLike) -> None:
        """Give this quantizer its own copy of `observer`."""
        if self.packed is not None:
            self.packed.refuse("its range cannot change")
        source = copy.deepcopy(as_range_source(observer))
        source.check(self.forward_codec)
        self.observer, self._displaced = source, None

    def fix_scales(self, scales: FixedScales) -> None:
        """Keep its parameter under these scales, in the place of any observer's range."""
        if self.observer is not None and not self.has_fixed_scales:
            vars(self)["_displaced"] = self.observer  # not as a child, whose state would be saved
        self.observer = scales

    @property
    def site(self) -> Site:
        """Where this quantizer sits, and its codecs."""
        options = "" if self.estimator == STRAIGHT_THROUGH else str(self.estimator)
        return Site(self.path, self.role, self.forward_codec, self.backward_codec, self.parameter_name, options)

    @property
    def is_active(self) -> bool:
        """Whether it has a codec in either direction."""
        return self.forward_codec is not None or self.backward_codec is not None

    @property
    def is_parameter(self) -> bool:
        """Whether what it codes is a parameter."""
        return self.role.rstrip("0123456789").endswith(PARAMETER_ROLES)

    @property
    def has_state(self) -> bool:
        """Whether it has a range or parameters of its own."""
        return bool(self._modules) and any(module is not None for module in self._modules.values())

    @property
    def has_fixed_scales(self) -> bool:
        """Whether it keeps the scales that its parameter was rounded under."""
        return self.observer is not None and self.observer.belongs_to_the_weights

    @property
    def counts_in_sums(self) -> bool:
        """Whether it codes a bias in the units of its layer's sums."""
        return self.observer is not None and self.observer.counts_in_sums

    @property
    def can_be_calibrated(self) -> bool:
        """Whether `calibrate` gives it an observer if it has none."""
        codec = self.forward_codec
        return codec is not None and codec.takes_a_range and codec.grouping != "block" and not self.is_parameter

    def copy_for(self, path: str, role: str, parameter_name: str | None = None) -> "Quantizer":
        """An independent copy that belongs to one site."""
        shared = [self.backward_codec, *([] if "codec_module" in self._modules else [self.forward_codec])]
        twin = copy.deepcopy(self, {id(each): each for each in (*shared, self.estimator)})
        twin.path, twin.role, twin.parameter_name, twin.fired = path, role, parameter_name, False
        return twin

    def forward(self, x: Tensor, axes: Axes = (None, None), affine: Affine | None = None) -> Tensor:
        """Code `x`. A layer passes the `axes` of its features and channels, and BatchNorm its `affine` map."""
        if self._is_off:
            return x
        if not count_function_modes():
            return self._code(x, axes, affine)
        coded = unwatched(self._code, x, axes, affine)
        if self.forward_codec is not None:
            for watcher in watchers():
                watcher.saw_coding(x, coded, self.forward_codec)
        return coded

    def _code(self, x: Tensor, axes: Axes, affine: Affine | None) -> Tensor:
        if not is_compiling():
            if not self.fired or x.dtype is not self._checked_dtype:
                self._note_first(x.dtype)
                self.seen = tuple(x.shape), axes
            if meter.active:
                meter.note_recomputation()
        if self.packed is not None and isinstance(x, PackedParameter) and x.held is self.packed:
            return self._decode(x, axes)
        step = None
        if (source := self.observer) is not None:
            source.follow(x.device)
            self.watch(x, axes)
            if (self.calibrating or source.awaits_calibration) and not self.is_parameter:
                return x.clone()
            step = source.learned_step()
        if (is_compiling() or is_jit_tracing()) and dispatch.is_exporting_to_onnx():
            return self._code_for_onnx(x, axes)
        if torch.is_grad_enabled():
            if self.estimator.differentiates_the_codec:
                return self._code_as_written(x, axes)
            if x.requires_grad or step is not None:
                return Estimated.apply(x, step, self, axes, affine)
        if not self.training and self.parameter_name is not None and not is_compiling():
            return self._code_frozen(x, axes, self.forward_codec, source)
        return self._code_values(x, axes, affine)[0]

    def _code_for_onnx(self, x: Tensor, axes: Axes) -> Tensor:
        if (codec := self.codec_in_force(x)) is None:
            return x.clone()
        with within(f"{self.path or '(model)'} {self.role}"):
            if self._already_coded is not None and not codec.idempotent:  # a trace cannot see if that still holds
                raise SettingError(f"It was stored in {codec}, and coding it again may move it. Use qgrad.export_onnx.")
            return codec(x, None, self.axis_for(codec, axes))

    def _decode(self, x: PackedParameter, axes: Axes) -> Tensor:
        held, codec = x.held, self.forward_codec
        if x.requires_grad and torch.is_grad_enabled():
            held.refuse("it cannot be trained, though its requires_grad is on")
        if codec is None or not held.is_in(Coding(codec, self.axis_for(codec, axes))):
            held.refuse("its codec and its axis cannot change")
        coded = held.lend()
        if is_heard():
            self._report_packed(x, coded)
        return coded

    def _report_packed(self, x: PackedParameter, coded: Tensor | None = None) -> None:
        report_decoding(self.site, self.tag or "weight", x.held.coding.codec, x.held.reading, x, coded)

    @property
    def _only_codes(self) -> bool:
        return type(self) is Quantizer and not self.estimator.differentiates_the_codec and self.observer is None

    def _note_coded(self, record: AlreadyCoded | None) -> None:
        self._release()
        vars(self)["_already_coded"] = record  # torch's `__setattr__` is too slow for every step

    def _note_first(self, dtype: torch.dtype) -> None:
        self.fired, self._checked_dtype = True, dtype
        if not self.counts_in_sums:
            warn_if_too_narrow(self.forward_codec, dtype, "the parameters" if self.is_parameter else "the activations")
        warn_if_too_narrow(self.backward_codec, dtype, "the gradients")

    def axis_for(self, codec: Codec, axes: Axes) -> int | None:
        """The axis that `codec` gets here."""
        return axes[1 if codec.grouping == "channel" else 0] if self.axis is None else self.axis

    def codec_in_force(self, x: Tensor | None = None) -> Codec | None:
        """The forward codec, with the range for `x` if its source has one by now."""
        ends = None if self.observer is None else self.observer.range_for(x)
        return self.forward_codec if ends is None or self.forward_codec is None else self.forward_codec.with_range(ends)

    def watch(self, x: Tensor, axes: Axes) -> None:
        """Show `x` to the range source."""
        codec: Any = self.forward_codec
        assert self.observer is not None
        self.observer.see(x, codec, self.axis_for(codec, axes), self.path)

    def code_values(self, x: Tensor, axes: Axes, affine: Affine | None = None) -> Tensor:
        """The forward direction, without autograd."""
        return self._code_values(x, axes, affine)[0]

    def _code_values(
        self, x: Tensor, axes: Axes, affine: Affine | None = None, finds_clipped: bool = False
    ) -> tuple[Tensor, Tensor | None, Codec | None]:
        """The coded values; if asked, a mask of those out of range; and the codec in force."""
        if affine is not None:
            coded, clipped, codec = self._code_values(normalised(x, affine), axes, None, finds_clipped)
            return (coded * affine[0] + affine[1]).to(x.dtype), clipped, codec
        codec, clipped = self.codec_in_force(x), None
        if codec is None:
            return x.clone(), None, None  # a following in-place op must not reach the input
        axis = self.axis_for(codec, axes)
        if self._is_unexamined and not is_compiling() and x.requires_grad and dispatch.is_plain(x):
            self._is_unexamined = False
            codec._check(x, None)
            coded = first_round_trip(codec, x, axis, self.estimator)
            clipped = codec.clipped(x, axis) if finds_clipped else None
        elif finds_clipped:
            coded, clipped = codec.round_and_find_clipped(x, None, axis)
        else:
            coded = codec(x, None, axis)
        record = self._already_coded
        if record is not None and self.forward_codec and record.describes(Coding(self.forward_codec, axis), x):
            if not is_compiling() and self.training and x.requires_grad and capture.is_capturing(x.device):
                capture.refuse(f"Each step makes a new record of '{self.path}', which is stored in {codec}")
            fits = record.fingerprint.fits(x)
            if not dispatch.can_read_for_free(fits):
                coded = torch.where(fits, x.detach(), coded)
            elif fits:
                coded = coded.copy_(x.detach())
        if is_heard():
            self._report("forward", codec, x, coded, axis, x if self.is_parameter else None)
        return coded, clipped, codec

    def _code_as_written(self, x: Tensor, axes: Axes) -> Tensor:
        codec = self.codec_in_force(x)
        assert codec is not None
        codec._check(x, None)
        axis = self.axis_for(codec, axes)
        coded, parameter = codec.as_written(x, axis), [x] if self.is_parameter and not is_compiling() else []
        if x.requires_grad and not coded.requires_grad:
            raise SettingError(f"estimator=autograd finds no gradient through {codec}, since its code detaches x.")
        if is_heard():
            self._report("forward", codec, x, coded, axis, parameter[0] if parameter else None)
        if self.zero_clipped_grad:
            coded = torch.where(codec.clipped(x.detach(), axis), coded.detach(), coded)
        return coded if self.backward_codec is None else CodedGradient.apply(coded, self, axes, parameter)

    def code_gradient(self, gradient: Tensor, axes: Axes, parameter: Tensor | None) -> Tensor:
        """The backward direction. `parameter` is the one that this is the gradient of, if any."""
        codec = self.backward_codec
        if codec is None:
            return gradient
        if gradient.is_sparse:
            gradient = gradient.detach().coalesce().clone()
            gradient.values().copy_(self.code_gradient(gradient.values(), axes, parameter))
            return gradient
        axis = self.axis_for(codec, axes)
        coded = codec(gradient, key := key_to_tell(codec), axis)
        if is_heard():
            self._report("backward", codec, gradient, coded, axis, parameter, key=key)
        if torch.is_grad_enabled() and gradient.requires_grad:  # straight through for second derivatives too
            return coded + (gradient - gradient.detach())
        return coded

    def pass_through(self, x: Tensor, axes: Axes) -> Tensor:
        """Return `x`, which an equal quantizer has just coded. The site fires, but no total counts it again."""
        if not is_compiling():
            self.fired = True
            codec = self.forward_codec
            if is_heard() and codec is not None:
                unwatched(self._report, "forward", codec, x, x, self.axis_for(codec, axes), None, in_totals=False)
        return x

    def effect(self, axes: Axes, dims: int) -> tuple[Any, ...] | None:
        """A value that is equal for quantizers that do the same to a tensor; None if that cannot be told."""
        ends = None
        if self._is_off or "codec_module" in self._modules:
            return None
        if self.observer is not None and (is_compiling() or (ends := self.observer.fixed_range()) is None):
            return None
        codecs = self.forward_codec, self.backward_codec
        along = [(self.axis_for(codec, axes) or 0) % max(dims, 1) for codec in codecs if codec and codec.grouping]
        return *codecs, *along, self.zero_clipped_grad, self.estimator, self.tag, ends

    @never_compiled
    def _report(
        self,
        when: When,
        codec: Codec,
        x: Tensor,
        coded: Tensor,
        axis: int | None,
        parameter: Tensor | None,
        in_totals: bool = True,
        key: int | None = None,
    ) -> None:
        is_gradient = when == "backward"
        tag = (self.tag or ("weight" if self.is_parameter else "activation")) + "_grad" * is_gradient
        report(
            self.site,
            tag,
            when,
            codec,
            x,
            coded,
            axis,
            parameter=parameter,
            is_gradient=is_gradient,
            in_totals=in_totals,
            key=key,
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.load_observer(state_dict, prefix, None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def load_observer(self, state_dict: dict[str, Any], prefix: str, device: torch.device | None) -> None:
        """Take a saved range out of `state_dict`, even if this quantizer has no observer yet."""
        prefix += "observer."
        saved, codec = _under(state_dict, prefix), self.forward_codec
        if "scales" in saved:
            self.fix_scales(FixedScales.from_saved(saved, codec, prefix).to(device))
            return
        if not saved or codec is None or not codec.takes_a_range:
            return
        if self.observer is None:
            if codec.grouping == "block" and "scale" not in saved:
                return
            provisional: Any = as_range_source("lsq" if "scale" in saved else "minmax").to(device)
            self.observer, provisional.is_provisional = provisional, True
        if self.observer is None or ("scale" in saved) != self.observer.is_learned:
            raise RuntimeError(f"{prefix}: a learned scale and an observed range cannot stand in for each other.")
        self.observer.load(saved, device)

    def _load_site(
        self, state_dict: dict[str, Any], prefix: str, device: torch.device | None, missing: list[str]
    ) -> None:
        """For a layer, whose quantizers torch does not reach: take all of this one's state out of `state_dict`."""
        self._release()
        self.load_observer(state_dict, prefix, device)
        if "codec_module" in self._modules:
            self.codec_module.load_state_dict(_under(state_dict, f"{prefix}codec_module."), strict=False)
        missing += [key for key in self.state_dict(prefix=prefix) if state_dict.pop(key, None) is None]

    def extra_repr(self) -> str:
        options = {"zero_clipped_grad": self.zero_clipped_grad or None, "tag": self.tag, "axis": self.axis}
        options["estimator"] = None if self.estimator == STRAIGHT_THROUGH else str(self.estimator)
        shown = "".join(f", {name}={value}" for name, value in options.items() if value is not None)
        return f"forward={self.forward_codec}, backward={self.backward_codec}{shown}"


def _under(state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}


def quantizers_of(model: nn.Module) -> list[Quantizer]:
    """All quantizers in `model`, in the order of its layers."""
    return [module for module in model.modules() if isinstance(module, Quantizer)]


QuantizerLike = Quantizer | CodecLike


def as_quantizer(spec: QuantizerLike | None) -> Quantizer | None:
    """A quantizer as it is, or one with `spec` as its forward codec."""
    if spec is None or isinstance(spec, Quantizer):
        return spec
    return Quantizer(forward=optional_codec(spec))
