"""Keeps a parameter's coded values for as long as they are sure to be right."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from qgrad.codecs.already_coded import Fingerprint
from qgrad.codecs.base import Codec
from qgrad.common.seals import Seal, leave_file
from qgrad.common.sharding import as_optimized
from qgrad.common.torch_private import (
    count_dispatch_modes,
    count_function_modes,
    is_jit_tracing,
    lazy_clone,
    version_of,
)
from qgrad.kernels import dispatch
from qgrad.metrics.reporting import is_heard
from qgrad.nn.quantizers.ranges import RangeSource
from qgrad.nn.quantizers.straight_through import Axes

_lock = threading.RLock()


class FrozenWeight:
    """A quantizer's last result, and what it followed from.

    Its readers share the result, so none of them may write to it.
    """

    def __init__(
        self, x: Tensor, coded: Tensor, codec: Codec, axes: Axes, ends: Tensor | None, seal: Seal | None
    ) -> None:
        self.axes = axes
        self.hooks: tuple[Any, Any] | None = None
        """The quantizer's forward hooks and pre-hooks, once only they could make calling it differ from `at_once`."""
        # The result goes with the parameter's memory, as when that is offloaded.
        box = self._box = [coded]
        self._storage = weakref.ref(x.untyped_storage(), lambda _: box.clear())
        self._view = x.shape, x.stride(), x.storage_offset(), x.dtype
        # A kernel may keep a pointer from before the seal, and tell only autograd of its writes.
        self._version = None if x.is_inference() else version_of(x)
        self._ends = None if ends is None else ends.detach().clone()
        self._context = None if x.is_cpu and not codec.is_differentiable else _context(x)  # kernels ignore autocast
        self._is_unchanged = Fingerprint.of(x).fits if seal is None else seal.holds

    @classmethod
    def of(
        cls, x: Tensor, code: Callable[[], Tensor], codec: Codec, axes: Axes, ends: Tensor | None
    ) -> "FrozenWeight | None":
        """Keep what `code` makes of `x`. None if a change could not be noticed without waiting for a device."""
        if codec.learnable_module is not None or not _is_at_rest(x) or not (ends is None or x.is_cpu):
            return None
        with _lock:
            leave_file(x)
            if (seal := Seal.of(x)) is None and not x.is_cpu:
                return None
            try:
                with torch.inference_mode(False), torch.no_grad():  # so that it serves in any mode
                    coded = code()
                    coded = coded if coded.untyped_storage().resizable() else coded.clone()  # as from NumPy
            finally:
                if seal is not None:
                    seal.renew(x)
            return cls(x, coded, codec, axes, ends, seal)

    @property
    def coded(self) -> Tensor:
        """The result."""
        return self._box[0]

    def serves(self, x: Tensor, axes: Axes, ends: Tensor | None) -> bool:
        """Whether coding `x` along these axes and in this range would give the same again."""
        own = self._ends
        has_its_range = own is ends or (own is not None and ends is not None and ends.is_cpu and torch.equal(own, ends))
        return axes == self.axes and has_its_range and self._is_of(x)

    def at_once(self, x: Any) -> Tensor | None:
        """The result, if calling the quantizer would do no more than hand it over. Generating has no time for calls."""
        if (hooks := self.hooks) is None or hooks[0] or hooks[1] or count_function_modes() or is_heard():
            return None
        return self._box[0] if self._is_of(x) and not (torch.is_grad_enabled() and x.requires_grad) else None

    def _is_of(self, x: Tensor) -> bool:
        return (
            type(x) is nn.Parameter
            and not (count_dispatch_modes() or is_jit_tracing())
            and self._storage() is x.untyped_storage()
            and self._view == (x.shape, x.stride(), x.storage_offset(), x.dtype)
            and (self._version is None or self._version == version_of(x))
            and (self._context is None or self._context == _context(x))
            and bool(self._is_unchanged(x))
        )


class KeepsFrozenWeight(nn.Module):
    """The part of a quantizer that makes a `FrozenWeight`, and drops it when the quantizer changes or is copied."""

    keeps_coded_weight = True
    """Whether in eval mode it codes its parameter once and keeps the result, which takes as much memory again."""
    _frozen: FrozenWeight | None = None

    def code_values(self, x: Tensor, axes: Axes) -> Tensor:
        """Code `x` afresh."""
        raise NotImplementedError

    @property
    def _only_codes(self) -> bool:
        """Whether a call does nothing but code, so that a layer may skip it."""
        return False

    def _code_frozen(self, x: Tensor, axes: Axes, codec: Codec | None, source: RangeSource | None) -> Tensor:
        """Code its parameter, unless the last result still holds."""
        if codec is None or codec.may_draw_random_bits or is_heard() or not self.keeps_coded_weight:
            return self.code_values(x, axes)
        frozen, ends = self._frozen, None if source is None else source.range_for(x)
        if frozen is None or not frozen.serves(x, axes, ends):
            frozen = vars(self)["_frozen"] = FrozenWeight.of(x, lambda: self.code_values(x, axes), codec, axes, ends)
        # A lazy clone costs no copy, and a layer that writes to it spoils nothing.
        return self.code_values(x, axes) if frozen is None else lazy_clone(frozen.coded)

    def _allow_shortcut(self, axes: Axes) -> None:
        """Let its layer, which reads with these axes, take the kept result without a call."""
        if (frozen := self._frozen) is not None and frozen.axes == axes and self._only_codes:
            frozen.hooks = self._forward_hooks, self._forward_pre_hooks

    def _release(self) -> None:
        vars(self).pop("_frozen", None)

    def __setattr__(self, name: str, value: Any) -> None:
        self._release()  # on any change: of a codec, of the axis, or of the mode, even from eval to eval
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self._release()
        return super()._apply(fn, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_frozen"}


def _is_at_rest(x: Tensor) -> bool:
    """Whether `x` is a parameter, not something computed from one, and no graph is recording what happens to it."""
    if type(x) is not nn.Parameter or not dispatch.is_plain(x) or x.layout is not torch.strided or not x.numel():
        return False
    if as_optimized(x) is not x:  # FSDP2 lends a layer the whole parameter so that no rank has to keep it
        return False
    return x.is_cpu or (x.is_cuda and not torch.cuda.is_current_stream_capturing())


def _context(x: Tensor) -> tuple[Any, ...]:
    """Autocast may reach a user's codec. Another stream would not wait for the coding, and a graph must replay it."""
    kind = x.device.type
    on_a_gpu = (torch.cuda.current_stream(x.device), torch.cuda.is_current_stream_capturing()) if x.is_cuda else ()
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind), *on_a_gpu
