"""Fake quantization of a tensor on the way forward, and of its gradient on the way back."""

import copy
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qgrad.codecs.base import Codec
from qgrad.codecs.building import CodecLike, optional_codec, refuse_learnable
from qgrad.codecs.capacity import check_holds_fixed_point, warn_if_too_narrow
from qgrad.codecs.formats.element import ElementCodec, takes_a_range
from qgrad.codecs.formats.kernel import KernelCodec
from qgrad.codecs.stored import StoredWeight
from qgrad.codecs.wrappers.matrices import per_expert
from qgrad.codecs.wrappers.per_token import PerToken, per_token, spans_tokens
from qgrad.common.torch_private import count_function_modes, is_autocasting, is_jit_tracing, never_compiled
from qgrad.errors import SettingError, within
from qgrad.kernels import dispatch
from qgrad.metrics import meter, occasions
from qgrad.metrics.reporting import When, has_listeners, key_to_report, report
from qgrad.metrics.site import Address, Site
from qgrad.migrations import pickles
from qgrad.nn.quantizers.estimators import (
    STRAIGHT_THROUGH,
    Estimator,
    EstimatorLike,
    as_estimator,
    masked,
    sides_of,
    zero_clipped,
)
from qgrad.nn.quantizers.functions import Affine, Axes, Estimated, Known, Masked, Rounded, RoundedGradient
from qgrad.nn.quantizers.own_gradients import try_under_autograd
from qgrad.nn.quantizers.padding import current_padding
from qgrad.nn.quantizers.ranges import FixedScales, Floor, ObserverLike, RangeSource, as_range_source
from qgrad.nn.quantizers.real_scales import for_real_tokens
from qgrad.nn.quantizers.saved_ranges import entries_under, loaded_source
from qgrad.nn.quantizers.tensor_scale import UnderTensorScale, has_blocks_under_a_tensor_scale
from qgrad.nn.quantizers.watchers import tell_watchers, unwatched

PARAMETER_ROLES = ("weight", "bias")


class Causal(NamedTuple):
    """What a site in a causal model knows of its tensor. The fields are those of `PerToken`."""

    axis: int | None = None
    is_for_scores: bool = False


class Quantizer(nn.Module):
    """Applies the `forward` codec to its input and the `backward` codec to the gradient. Either may be None.

    This is fake quantization: the results are float tensors that hold only the format's values. Each site gets its own
    copy of a rule's quantizer. It is also an ordinary module, so `Quantizer("bf16", tag="loss")(loss)` quantizes a
    loss.

    Args:
        forward: The codec of the values. None leaves them in float.
        backward: The codec of their gradient, which is rounded before the estimator sees it. None leaves it in float.
        zero_clipped_grad: Give no gradient to values outside the forward codec's range, whatever the estimator. A
            saturated value then never comes back. `outward` masks a channel's clipped values only if their gradients,
            summed over the batch and the positions, would push them further out. Each micro-batch and rank decides for
            itself, and so does each value of a parameter.
        tag: Report to the Meter under `TAG` and `TAG_grad`, instead of as activations or weights.
        axis: The axis of blocks or channels, instead of the one that the layer or the codec picks.
        observer: Where the forward codec's range comes from, instead of from each tensor: a name, a mapping of `kind`
            and its settings, or an `Observer`. It watches in training mode until `calibrate` freezes it. A checkpoint
            that runs a call again finds the range that the call had.
        estimator: How the gradient passes the forward rounding: `ste` (straight through), `clipped`, `trust`, `ewgs`,
            `autograd` or your own; or a mapping of `kind` and its settings. Under `ste`, a codec that has learnable
            parameters or a backward of its own gets `autograd`.

    >>> x = torch.tensor([0.3], requires_grad=True)
    >>> y = Quantizer(forward="q2.2", backward="q2.1")(x)
    >>> y.backward(torch.tensor([0.7]))
    >>> y.item(), x.grad.item()
    (0.25, 0.5)
    """

    estimator: Estimator = STRAIGHT_THROUGH
    _displaced: RangeSource | None = None
    """The observer that the quantizer was set up with, if fixed scales have taken its place."""
    floor: Floor | None = None
    """Set for a weight whose scales must leave room for its bias."""
    causal: Causal | None = None
    """Set for an activation of a causal model."""
    _per_token: Codec | None = None
    """What then takes the forward codec's place while no range is fixed, if that would span tokens."""
    gradient_key: int | None = None
    """The key for rounding the next gradient, if an integer optimizer has given one. It serves once."""
    _adds_straight_through = False
    _is_off = False
    _stacked: str | None = None
    """The layout of the quantizer's parameter, if that is a stack of experts."""
    _checked_dtype: torch.dtype | None = None
    _is_unexamined = False
    """Whether the forward codec is a user's, and has yet to show whether it has a gradient of its own."""

    def __init__(
        self,
        forward: CodecLike | None = None,
        backward: CodecLike | None = None,
        zero_clipped_grad: bool | Literal["outward"] = False,
        tag: str | None = None,
        *,
        axis: int | None = None,
        observer: ObserverLike | None = None,
        estimator: EstimatorLike = "ste",
    ) -> None:
        super().__init__()
        if not isinstance(zero_clipped_grad, bool) and zero_clipped_grad != "outward":
            raise SettingError(f"zero_clipped_grad={zero_clipped_grad!r} must be true or false, or outward.")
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
        self.address, self.fired = Address("", "output"), False

    # One tensor's way: range, round, report, and in the backward pass the estimator.

    def forward(
        self, x: Tensor, axes: Axes = (None, None), affine: Affine | None = None, known: Known | None = None
    ) -> Tensor:
        """Quantize `x`.

        Args:
            axes: The layer's axes of features and of channels.
            affine: A BatchNorm's gain and shift, for a codec that undoes them.
            known: The layer's declaration that `x` is a weight on this codec's grid, which is then left as it is. Or
                the codec's result for the exact sums that `x` stands for.
        """
        if self._is_off:
            return x
        if not count_function_modes():
            return self._quantize(x, axes, affine, known)
        quantized = unwatched(self._quantize, x, axes, affine, known)
        tell_watchers(self, x, quantized, axes)
        return quantized

    def _quantize(self, x: Tensor, axes: Axes, affine: Affine | None, known: Known | None) -> Tensor:
        is_traced = is_compiling()
        if not is_traced and (x.dtype is not self._checked_dtype or not self.fired or meter.active):
            self.note_call(x.dtype)
        step = None
        if (source := self.observer) is not None:
            source.follow(x.device)
            self.watch(x, axes)
            if source.is_calibrating and (source.counts_in_sums or not self.is_parameter):
                return x.clone()
            step = source.learned_step()
        is_exported = (is_traced or is_jit_tracing()) and dispatch.is_exporting_to_onnx()
        if torch.is_grad_enabled() and not is_exported:
            if self._is_unexamined and not is_traced and known is None and affine is None and dispatch.is_plain(x):
                known = self._examine(x, axes)
            if self.estimator.differentiates_the_codec:
                return self._round_differentiably(x, axes)
            if x.requires_grad or step is not None:
                return Estimated.apply(x, step, self, axes, affine, known)
        return self.round(x, axes, affine, known)[0]

    def round(
        self,
        x: Tensor,
        axes: Axes,
        affine: Affine | None = None,
        known: Known | None = None,
        finds_clipped: bool = False,
    ) -> tuple[Tensor, Tensor | None, Codec | None]:
        """Round and report, without autograd. Returns the values, if asked a mask of the clipped, and the codec."""
        if affine is not None:
            gain, shift = affine
            normalised = (x - shift) / torch.where(gain == 0, 1.0, gain)
            values, clipped, codec = self.round(normalised, axes, finds_clipped=finds_clipped)
            return (values * gain + shift).to(x.dtype), clipped, codec
        codec, clipped = self.codec_in_force(x, axes), None
        if codec is None:
            return x.clone(), None, None  # a following in-place op must not change the input
        axis = self.axis_for(codec, axes)
        if isinstance(known, Rounded):
            values, clipped = known.values.detach(), codec.clipped(x, axis) if finds_clipped else None
        elif finds_clipped:
            values, clipped = codec.round_and_find_clipped(x, None, axis)
        else:
            values = codec(x, None, axis)
        if isinstance(known, StoredWeight):
            stored = known.unless_edited(x, values if self.floor is None else values.clone())
            if self.floor is not None and known.packed is None:  # an optimizer knows nothing of the floor
                stored = torch.where(self._is_raised(x, codec, axis), values, stored)
            values = stored
        if has_listeners():
            self._report("forward", codec, x, values, axis, x if self.is_parameter else None)
        return values, clipped, codec

    def _is_raised(self, x: Tensor, in_force: Codec, axis: int | None) -> Tensor:
        """A mask of the values of `x` that have a larger step than their own range gives them."""
        assert self.forward_codec is not None
        return in_force.spacing(x, axis)[0] > self.forward_codec.spacing(x, axis)[0]

    def clipped_to_mask(self, x: Tensor) -> Tensor | None:
        """For a site in fixed point whose estimator only masks: the mask of a CPU's `x`, if any is clipped."""
        if self.forward_codec is None or not (self.zero_clipped_grad or self.estimator.function is zero_clipped):
            return None
        clipped = self.forward_codec.clipped(x)
        return self.mask_of(clipped, x) if clipped.view(torch.uint8).any() else None

    def mask_of(self, clipped: Tensor, x: Tensor) -> Tensor:
        """What `mask_gradient` needs in the backward pass, where these values of `x` were `clipped`."""
        is_one_way = self.zero_clipped_grad == "outward" and self.estimator.function is not zero_clipped
        return sides_of(clipped, x) if is_one_way else clipped

    def mask_gradient(self, gradient: Tensor, mask: Tensor, axes: Axes) -> Tensor:
        """Apply a mask from `mask_of`. A parameter's gradient is a sum over the examples already."""
        if self.is_parameter:
            return masked(gradient, mask, None)
        return masked(gradient, mask, (1 if gradient.dim() >= 4 else -1) if axes[1] is None else axes[1])

    def _examine(self, x: Tensor, axes: Axes) -> Rounded | None:
        """Try a user's codec once. From then on autograd follows one that has a backward or parameters of its own."""
        self._is_unexamined, codec = False, self.codec_in_force(x, axes)
        assert codec is not None
        trial = try_under_autograd(codec, x, self.axis_for(codec, axes))
        if trial.has_its_own_gradient or self.estimator.differentiates_the_codec:
            self.estimator, self._adds_straight_through = as_estimator("autograd"), not trial.passes_a_gradient
            return None
        return None if trial.values is None else Rounded(trial.values)

    def _round_differentiably(self, x: Tensor, axes: Axes) -> Tensor:
        """Quantize `x` for the estimator `autograd`, which differentiates the codec's own torch ops."""
        codec = self.codec_in_force(x, axes)
        assert codec is not None
        codec._check(x, None)
        axis = self.axis_for(codec, axes)
        values = codec.as_written(x, axis)
        parameter = [x] if self.is_parameter and not is_compiling() else []  # a list hides it from autograd
        if self._adds_straight_through:
            values = values + (x - x.detach())
        if x.requires_grad and not values.requires_grad:
            raise SettingError(f"estimator=autograd finds no gradient through {codec}, which detaches x.")
        if has_listeners():
            self._report("forward", codec, x, values, axis, parameter[0] if parameter else None)
        if self.zero_clipped_grad:
            values = Masked.apply(values, self.mask_of(codec.clipped(x.detach(), axis), x), self, axes)
        return values if self.backward_codec is None else RoundedGradient.apply(values, self, axes, parameter)

    def round_gradient(self, gradient: Tensor, axes: Axes, parameter: Tensor | None) -> Tensor:
        """Apply the backward codec. `parameter` is the one that this is the gradient of, if any."""
        codec = self.backward_codec
        if codec is None:
            return gradient
        if gradient.is_sparse:
            gradient = gradient.detach().coalesce().clone()
            gradient.values().copy_(self.round_gradient(gradient.values(), axes, parameter))
            return gradient
        axis = self.axis_for(codec, axes)
        key = key_to_report(codec) if self.gradient_key is None else vars(self).pop("gradient_key")
        # The padding's gradient is zero, which only a mean notices.
        is_by_mean = codec.facts.shares_statistics and not isinstance(codec, KernelCodec)
        if is_by_mean and (real := self.real_tokens(gradient, axes)) is not None:
            codec = for_real_tokens(codec, gradient, axis, real)
        values = codec(gradient, key, axis)
        if has_listeners():
            self._report("backward", codec, gradient, values, axis, parameter, key=key)
        if torch.is_grad_enabled() and gradient.requires_grad:  # straight through for second derivatives too
            return values + (gradient - gradient.detach())
        return values

    @never_compiled
    def _report(
        self, when: When, codec: Codec, x: Tensor, y: Tensor, axis: int | None, parameter: Tensor | None, **more: Any
    ) -> None:
        tag, is_gradient = self.tag or ("weight" if self.is_parameter else "activation"), when == "backward"
        if is_gradient:
            tag += "_grad"
        report(self.site, tag, when, codec, x, y, axis, parameter=parameter, is_gradient=is_gradient, **more)

    def note_call(self, dtype: torch.dtype) -> None:
        """Count this site as fired, and warn once of a `dtype` that is too narrow for its codecs."""
        if meter.active:
            occasions.note_recomputation()
        if dtype is not self._checked_dtype or not self.fired:
            if not self.counts_in_sums:
                what = "the parameters" if self.is_parameter else "the activations"
                if not self.is_parameter and not is_autocasting():
                    check_holds_fixed_point(self.forward_codec, dtype, str(self.address))
                warn_if_too_narrow(self.forward_codec, dtype, what)
            warn_if_too_narrow(self.backward_codec, dtype, "the gradients")
            self.fired, self._checked_dtype = True, dtype

    def watch(self, x: Tensor, axes: Axes) -> None:
        """Show `x` to the range source, with NaN for its padding."""
        codec = self.forward_codec
        if self.observer is not None and isinstance(codec, ElementCodec):
            if not self.observer.is_frozen and (real := self.real_tokens(x, axes)) is not None:
                x = x.where(real, torch.nan)
            self.observer.see(x, codec, self.axis_for(codec, axes), self.address.path)

    def real_tokens(self, x: Tensor, axes: Axes) -> Tensor | None:
        """A mask of what is no padding in this site's tensor, if the pass has any."""
        padding = current_padding()
        return None if padding is None or self.is_parameter else padding.real_in(x, self.address, axes[0])

    def range_for(self, x: Tensor | None) -> Tensor | None:
        """The observer's range for `x`, or the scales that the floor makes of it. None leaves them to the tensor."""
        ends = None if self.observer is None else self.observer.range_for(x)
        return ends if self.floor is None else self.floor.under(ends, x)

    def codec_in_force(self, x: Tensor | None = None, axes: Axes = (None, None)) -> Codec | None:
        """The forward codec, with the range for `x` if its source has one by now. No padding counts in its scales."""
        codec, source, ends = self.forward_codec, self.observer, None
        real = None if x is None else self.real_tokens(x, axes)
        if source is not None:  # of which only a history reads `x`
            ends = source.range_for(x if x is None or real is None or source.can_be_fixed else x.where(real, 0))
        if self.floor is not None:
            ends = self.floor.under(ends, x)
        if ends is not None and isinstance(codec, KernelCodec):
            if self.has_fixed_scales or not has_blocks_under_a_tensor_scale(codec):
                return codec.with_range(ends)
            fixed = UnderTensorScale(codec, ends.amax((0, 1)))
            return fixed if self.causal is None else per_token(fixed, *self.causal)
        other = self._per_token
        # SmaQ and its like have no form with statistics per token, so they train as they were published.
        is_published = isinstance(other, PerToken) and other.takes_rows_in_turn and self.training
        codec = codec if other is None or is_published else other
        if codec is None or x is None or real is None:
            return codec
        return for_real_tokens(codec, x, self.axis_for(codec, axes), real)

    def make_causal(self, causal: Causal) -> bool:
        """Keep later tokens from reaching earlier ones through this site. Returns whether that changes its results."""
        codec, before = self.forward_codec, self._per_token
        self.causal, self._per_token = causal, None
        if codec is not None and (spans_tokens(codec) or (codec.facts.grouping and causal != Causal())):
            self._per_token = per_token(codec, *causal)
        return self._per_token != before

    def axis_for(self, codec: Codec, axes: Axes) -> int | None:
        """The axis that `codec` gets here."""
        return axes[1 if codec.facts.grouping == "channel" else 0] if self.axis is None else self.axis

    def pass_through(self, x: Tensor, axes: Axes) -> Tensor:
        """Return `x`, which an equal quantizer has just made. The site fires, but no total counts it again."""
        if not is_compiling():
            self.fired = True
            codec = self.forward_codec
            if has_listeners() and codec is not None:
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
        along = [(self.axis_for(codec, axes) or 0) % max(dims, 1) for codec in codecs if codec and codec.facts.grouping]
        return *codecs, *along, self._per_token, self.zero_clipped_grad, self.estimator, self.tag, ends

    # Properties of the site.

    @property
    def path(self) -> str:
        """The path of the quantizer's layer."""
        return self.address.path

    @property
    def site(self) -> Site:
        """Where this quantizer sits, and its codecs."""
        options = [] if self.estimator == STRAIGHT_THROUGH else [str(self.estimator)]
        if self._per_token is not None and self.observer is None:
            options.append("per token")
        return Site(self.address, self.forward_codec, self.backward_codec, ", ".join(options))

    @property
    def is_active(self) -> bool:
        """Whether the quantizer has a codec in either direction."""
        return self.forward_codec is not None or self.backward_codec is not None

    @property
    def is_parameter(self) -> bool:
        """Whether the quantized tensor is a parameter."""
        return self.address.tensor in PARAMETER_ROLES

    @property
    def has_state(self) -> bool:
        """Whether the quantizer has a range or parameters of its own."""
        return bool(self._modules) and any(module is not None for module in self._modules.values())

    @property
    def has_fixed_scales(self) -> bool:
        """Whether the quantizer keeps the scales that its parameter was rounded under, as after GPTQ."""
        return isinstance(self.observer, FixedScales)

    @property
    def counts_in_sums(self) -> bool:
        """Whether the quantized tensor is a bias in the units of its layer's sums."""
        return self.observer is not None and self.observer.counts_in_sums

    @property
    def is_calibrating(self) -> bool:
        """Whether `calibrate` is observing this quantizer's range right now."""
        return self.observer is not None and self.observer.is_calibrating

    @property
    def can_be_calibrated(self) -> bool:
        """Whether `calibrate` gives the quantizer an observer if it has none."""
        codec = self.forward_codec
        has_plain_scale = takes_a_range(codec) and codec.facts.grouping != "block"
        return (has_plain_scale or has_blocks_under_a_tensor_scale(codec)) and not self.is_parameter

    def extra_repr(self) -> str:
        shown = [f"forward={self.forward_codec}", f"backward={self.backward_codec}"]
        if self.zero_clipped_grad:
            shown.append(f"zero_clipped_grad={self.zero_clipped_grad}")
        shown += [f"{name}={value}" for name, value in (("tag", self.tag), ("axis", self.axis)) if value is not None]
        if self.estimator != STRAIGHT_THROUGH:
            shown.append(f"estimator={self.estimator}")
        return ", ".join(shown)

    # Changing, copying and loading.

    def _set_codecs(self, forward: CodecLike | None, backward: CodecLike | None) -> None:
        """Check both codecs, then take them. A range that still fits is kept."""
        with within("forward"):
            values = per_expert(optional_codec(forward), self._stacked)
        with within("backward"):
            gradients = per_expert(optional_codec(backward), self._stacked)
        module = None if values is None else values.facts.learnable_module
        learns = module is not None and any(each.requires_grad for each in module.parameters())
        if learns and not (self.estimator.differentiates_the_codec or self.estimator == STRAIGHT_THROUGH):
            raise SettingError(
                f"The codec {values} has learnable parameters, which estimator={self.estimator} cannot train. Name no "
                "estimator, or freeze them with requires_grad_(False)."
            )
        self.estimator.check(values)
        refuse_learnable(gradients, "in a backward codec")
        self._is_unexamined = bool(values and values.facts.is_differentiable and self.estimator == STRAIGHT_THROUGH)
        if learns:
            self.estimator = as_estimator("autograd")
        self._modules.pop("codec_module", None)
        if self.estimator.differentiates_the_codec and module is not None:
            self.codec_module = module
        if self.observer is not None and not self.observer.outlives(self.forward_codec, values):
            self.observer = self._displaced = None
        if self.floor is not None and not self.floor.serves(values):
            self.floor = None
        self._checked_dtype = None
        self.forward_codec: Codec | None = values
        self.backward_codec: Codec | None = gradients
        if self.causal is not None:
            self.make_causal(self.causal)

    def quantize_per_expert(self, layout: str) -> None:
        """Quantize each matrix of a stack as a Linear's weight would be."""
        if self.observer is not None:
            raise SettingError("No observer keeps a range for each stacked expert. Drop it, or give an axis.")
        self._stacked = layout
        self.forward_codec = per_expert(self.forward_codec, layout)
        self.backward_codec = per_expert(self.backward_codec, layout)

    def set_observer(self, observer: ObserverLike) -> None:
        """Give this quantizer its own copy of `observer`."""
        source = copy.deepcopy(as_range_source(observer))
        source.check(self.forward_codec)
        self.observer, self._displaced = source, None

    def fix_scales(self, scales: FixedScales) -> None:
        """Quantize the parameter under these scales from now on, in the place of any observer's range."""
        if self.observer is not None and not self.has_fixed_scales:
            vars(self)["_displaced"] = self.observer  # not as a child, whose state would be saved
        self.observer = scales

    def copy_for(self, address: Address) -> "Quantizer":
        """An independent copy that belongs to the site at `address`."""
        shared = [self.backward_codec]
        if "codec_module" not in self._modules:  # each site learns its own
            shared.append(self.forward_codec)
        copied = copy.deepcopy(self, {id(each): each for each in (*shared, self.estimator)})
        copied.address, copied.fired = address, False
        is_observed = self.observer is not None and not self.has_fixed_scales
        if is_observed and copied.is_parameter and has_blocks_under_a_tensor_scale(self.forward_codec):
            raise SettingError(f"{address}: An observer of {self.forward_codec} is for activations only. Drop it.")
        return copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickles.quantizer_state(state))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._load_observer(state_dict, prefix, None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _load_site(
        self, state_dict: dict[str, Any], prefix: str, device: torch.device | None, missing: list[str]
    ) -> None:
        """Move this quantizer's state out of `state_dict`. A layer calls it, since torch does not visit its sites."""
        self._load_observer(state_dict, prefix, device)
        if "codec_module" in self._modules:
            self.codec_module.load_state_dict(entries_under(state_dict, f"{prefix}codec_module."), strict=False)
        missing += [key for key in self.state_dict(prefix=prefix) if state_dict.pop(key, None) is None]

    def _load_observer(self, state_dict: dict[str, Any], prefix: str, device: torch.device | None) -> None:
        """Take a saved range out of `state_dict`, even if this quantizer has no observer yet."""
        source = loaded_source(
            state_dict, f"{prefix}observer.", self.observer, self.forward_codec, self.can_be_calibrated, device
        )
        if isinstance(source, FixedScales):
            self.fix_scales(source)
        else:
            self.observer = source


def quantizers_of(model: nn.Module) -> list[Quantizer]:
    """All quantizers in `model`, in the order of its layers."""
    return [module for module in model.modules() if isinstance(module, Quantizer)]


QuantizerLike = Quantizer | CodecLike


def as_quantizer(spec: QuantizerLike | None) -> Quantizer | None:
    """`spec` itself if it is a quantizer or None, and otherwise a quantizer with that forward codec."""
    if spec is None or isinstance(spec, Quantizer):
        return spec
    return Quantizer(forward=optional_codec(spec))
