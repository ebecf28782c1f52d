"""The module that codes a tensor on the way forward and its gradient on the way back."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qgrad.codecs.base import Codec
from qgrad.codecs.element import ElementCodec
from qgrad.codecs.names import CodecLike, optional_codec
from qgrad.codecs.ranged import Ranged, takes_a_range
from qgrad.codecs.stored import checksum, is_stored
from qgrad.errors import SettingError, check_flag, within
from qgrad.metrics import meter, overflow
from qgrad.metrics.site import Site
from qgrad.nn.observers import LearnedScale, Observer, ObserverLike, as_observer
from qgrad.nn.straight_through import Affine, Axes, StraightThrough, normalised

PARAMETER_ROLES = ("weight", "bias")
CODED_PARAMETER = "_qgrad_coded_parameter"
"""An attribute by which `compress_saved` knows to leave a tensor alone."""


class Quantizer(nn.Module):
    """Applies the `forward` codec to its input and the `backward` codec to the gradient. Either may be None.

    The gradient passes straight through the forward rounding.

    Args:
        zero_clipped_grad: Give no gradient to values outside the forward codec's range.
        tag: Report to the Meter under `tag` and `tag_grad`, instead of as activations or weights.
        axis: The axis of blocks or channels, instead of the one that the layer or the codec picks.
        observer: Take the forward codec's range from an observer, which watches in training mode until frozen.

    >>> x = torch.tensor([0.3], requires_grad=True)
    >>> y = Quantizer(forward="q2.2", backward="q2.1")(x)
    >>> y.backward(torch.tensor([0.7]))
    >>> y.item(), x.grad.item()
    (0.25, 0.5)
    """

    def __init__(
        self,
        forward: CodecLike | None = None,
        backward: CodecLike | None = None,
        zero_clipped_grad: bool = False,
        tag: str | None = None,
        *,
        axis: int | None = None,
        observer: ObserverLike | None = None,
    ) -> None:
        super().__init__()
        with within("forward"):
            self.forward_codec = optional_codec(forward)
        with within("backward"):
            self.backward_codec = optional_codec(backward)
        check_flag("zero_clipped_grad", zero_clipped_grad)
        if tag is not None and not (isinstance(tag, str) and tag):
            raise SettingError(f"tag={tag!r} must be a name.")
        if axis is not None and type(axis) is not int:
            raise SettingError(f"axis={axis!r} must be a whole number.")
        self.zero_clipped_grad, self.tag, self.axis = zero_clipped_grad, tag, axis
        self.observer: Observer | None = None
        if observer is not None:
            self.set_observer(observer)
        self.path, self.role = "", "output"
        self.parameter_name: str | None = None
        self.fired = self.calibrating = False

    def set_observer(self, observer: ObserverLike) -> None:
        """Give this quantizer its own copy of `observer`."""
        codec: Any = self.forward_codec
        if not takes_a_range(codec):
            raise SettingError(f"An observer needs a forward codec with a scale per tensor or channel, not {codec}.")
        observer = copy.deepcopy(as_observer(observer))
        if isinstance(observer, LearnedScale) and codec.scale_rule != "float32":
            raise SettingError(f"A learned scale is a float32, so it does not go with {codec}.")
        self.observer = observer

    @property
    def site(self) -> Site:
        """Where this quantizer sits, and its codecs."""
        return Site(self.path, self.role, self.forward_codec, self.backward_codec, self.parameter_name)

    @property
    def is_active(self) -> bool:
        """Whether it has a codec in either direction."""
        return self.forward_codec is not None or self.backward_codec is not None

    def copy_for(self, path: str, role: str, parameter_name: str | None = None) -> "Quantizer":
        """An independent copy that belongs to one site."""
        codecs = {id(codec): codec for codec in (self.forward_codec, self.backward_codec)}
        twin = copy.deepcopy(self, codecs)
        twin.path, twin.role, twin.parameter_name, twin.fired = path, role, parameter_name, False
        return twin

    def forward(self, x: Tensor, axes: Axes = (None, None), affine: Affine | None = None) -> Tensor:
        """Code `x`. A layer passes the `axes` of its features and channels, and BatchNorm its `affine` map."""
        if not is_compiling() and not self.fired:
            self.fired = True
        step = None
        if self.observer is not None:
            self.observer.follow(x.device)
            if self.calibrating or (self.training and not self.observer.frozen):
                self.watch(x, axes)
            if self.calibrating and self.role not in PARAMETER_ROLES:
                return x.clone()
            if isinstance(self.observer, LearnedScale) and self.observer.reach is not None:
                step = self.observer.step()
        if torch.is_grad_enabled() and (x.requires_grad or step is not None):
            return StraightThrough.apply(x, step, self, axes, affine)
        return self.code_values(x, axes, affine)

    def axis_for(self, codec: Codec, axes: Axes) -> int | None:
        """The axis that `codec` gets here."""
        return axes[codec.grouping == "channel"] if self.axis is None else self.axis

    def codec_in_force(self) -> Codec | None:
        """The forward codec, with the observer's range if there is one by now."""
        reach = None if self.observer is None else self.observer.current_reach()
        if reach is None:
            return self.forward_codec
        assert isinstance(self.forward_codec, ElementCodec)
        return Ranged(self.forward_codec, reach)

    @torch._disable_dynamo
    def watch(self, x: Tensor, axes: Axes) -> None:
        """Show `x` to the observer."""
        assert self.observer is not None and isinstance(self.forward_codec, ElementCodec)
        if meter.backward_pass() is None:
            self.observer.observe(x, self.forward_codec, self.axis_for(self.forward_codec, axes))
            if not self.calibrating:
                self.observer.settle(self.forward_codec)
            self._last_seen = checksum(x)
        elif not torch.equal(self._last_seen, checksum(x)):  # a checkpoint is recomputing, but not the latest call
            warnings.warn(
                f"The range of '{self.path}' has moved since the pass that a checkpoint is recomputing, so its "
                "gradients are off. Calibrate first, which freezes it.",
                stacklevel=1,
            )

    def code_values(self, x: Tensor, axes: Axes, affine: Affine | None = None) -> Tensor:
        """The forward direction, without autograd."""
        return self._code_values(x, axes, affine)[0]

    def _code_values(
        self, x: Tensor, axes: Axes, affine: Affine | None = None, finds_clipped: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The forward direction, without autograd; and if asked, a mask of the values out of range."""
        if affine is not None:
            coded, clipped = self._code_values(normalised(x, affine), axes, None, finds_clipped)
            return (coded * affine[0] + affine[1]).to(x.dtype), clipped
        codec = self.codec_in_force()
        if codec is None or self.forward_codec is None:
            return x.clone(), None  # a following in-place op must not reach the input
        axis = self.axis_for(self.forward_codec, axes)
        is_parameter = self.role in PARAMETER_ROLES
        stored = is_stored(x, self.forward_codec, axis) if is_parameter and not self.forward_codec.idempotent else None
        coded, clipped = codec.round_and_find_clipped(x, None, axis) if finds_clipped else (codec(x, None, axis), None)
        if stored is not None:
            coded = torch.where(stored, x.detach(), coded)
        if is_parameter and not is_compiling():
            vars(coded)[CODED_PARAMETER] = True
        if meter.active:
            self._record(codec, x, coded, axis, x if is_parameter else None, is_gradient=False)
        return coded, clipped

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
        coded = codec(gradient, None, axis)
        if meter.active:
            self._record(codec, gradient, coded, axis, parameter, is_gradient=True)
        if overflow.watchers:
            overflow.report(codec, gradient, axis)
        if torch.is_grad_enabled() and gradient.requires_grad:  # straight through for second derivatives too
            return coded + (gradient - gradient.detach())
        return coded

    def pass_through(self, x: Tensor, axes: Axes) -> Tensor:
        """Return `x`, which an equal quantizer has just coded. The site fires, but no total counts it again."""
        if not is_compiling():
            self.fired = True
            codec = self.forward_codec
            if meter.active and codec is not None:
                self._record(codec, x, x, self.axis_for(codec, axes), None, is_gradient=False, in_totals=False)
        return x

    def effect(self, axes: Axes, dims: int) -> tuple[Any, ...] | None:
        """A value that is equal for quantizers that do the same to a tensor; None if that cannot be told."""
        reach = None
        if self.observer is not None:
            if (
                is_compiling()
                or self.observer.reach is None
                or not self.observer.frozen
                or isinstance(self.observer, LearnedScale)
            ):
                return None
            reach = self.observer.listed_reach()
        codecs = self.forward_codec, self.backward_codec
        along = [(self.axis_for(codec, axes) or 0) % max(dims, 1) for codec in codecs if codec and codec.grouping]
        return *codecs, *along, self.zero_clipped_grad, self.tag, reach

    @torch._disable_dynamo
    def _record(
        self,
        codec: Codec,
        x: Tensor,
        coded: Tensor,
        axis: int | None,
        parameter: Tensor | None,
        is_gradient: bool,
        in_totals: bool = True,
    ) -> None:
        tag = self.tag or ("weight" if self.role in PARAMETER_ROLES else "activation")
        if is_gradient:
            meter.record(self.site, f"{tag}_grad", codec, x, coded, axis, parameter, meter.backward_pass())
        elif meter.backward_pass() is None:  # otherwise a checkpoint is recomputing what was counted
            meter.record(self.site, tag, codec, x, coded, axis, parameter, meter.forward_pass(), in_totals)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.load_observer(state_dict, prefix, None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def load_observer(self, state_dict: dict[str, Any], prefix: str, device: torch.device | None) -> None:
        """Take a saved range out of `state_dict`, even if this quantizer has no observer yet."""
        prefix += "observer."
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if not saved or not takes_a_range(self.forward_codec):
            return
        if self.observer is None:
            self.observer = as_observer("lsq" if "scale" in saved else "minmax").to(device)
            self.observer.is_provisional = True
        if ("scale" in saved) != isinstance(self.observer, LearnedScale):
            raise RuntimeError(f"{prefix}: a learned scale and an observed range cannot stand in for each other.")
        self.observer.load(saved, device)

    def extra_repr(self) -> str:
        options = {"zero_clipped_grad": self.zero_clipped_grad or None, "tag": self.tag, "axis": self.axis}
        shown = "".join(f", {name}={value}" for name, value in options.items() if value is not None)
        return f"forward={self.forward_codec}, backward={self.backward_codec}{shown}"


QuantizerLike = Quantizer | CodecLike


def as_quantizer(spec: QuantizerLike | None) -> Quantizer | None:
    """A quantizer as it is, or one with `spec` as its forward codec."""
    if spec is None or isinstance(spec, Quantizer):
        return spec
    return Quantizer(forward=optional_codec(spec))
