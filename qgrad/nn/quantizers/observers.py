"""Observers: they fix the range of a scaled codec from the tensors seen so far, instead of from each one."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from qgrad.codecs.base import Codec
from qgrad.codecs.formats.element import ElementCodec
from qgrad.common import capture
from qgrad.common.torch_private import never_compiled, version_of
from qgrad.errors import check_number
from qgrad.kernels import dispatch
from qgrad.kernels.layout import groups_of
from qgrad.metrics import occasions
from qgrad.nn.quantizers.histogram import bin_edges, count_bins
from qgrad.nn.quantizers.past_ranges import PastRanges
from qgrad.nn.quantizers.ranges import RangeSource
from qgrad.nn.quantizers.tensor_scale import has_blocks_under_a_tensor_scale
from qgrad.registry import register

_UNSEEN = "unseen"


def _placeholder(device: torch.device | None = None) -> Tensor:
    return torch.full((2, 1), torch.nan, dtype=torch.float32, device=device)


class Observer(RangeSource):
    """The base of observers, which find a scaled codec's range from the tensors that they see.

    The range is in the buffer `reach`, with a column for the tensor or for each channel: how far values go under zero
    (row 0) and over it (row 1). A subclass defines `update`. It may keep statistics in the buffer `counts`, and compute
    the range from them in `settle`. Register it in the group `observer`. Of two levels of scales, as in NVFP4, the
    range fixes only the tensor's.

    torch's `AveragedModel` copies buffers by position. It follows an observer with one range for the tensor. Others get
    their buffers from the first batch, so run one before you make the average.
    """

    reach: Tensor | None
    counts: Tensor | None
    largest_seen: Tensor | None = None
    """During calibration, the largest magnitude so far."""
    _last_read: tuple[Tensor, int, list[Any]] | None = None
    _past: PastRanges | None = None
    _blank = torch.nan

    def __init__(self) -> None:
        super().__init__()
        self.frozen = False
        self.register_buffer("reach", None)
        self.register_buffer(_UNSEEN, _placeholder(), persistent=False)
        self.register_buffer("counts", None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "reach" and _UNSEEN in self._buffers:
            devices = (buffer.device for buffer in self.buffers())
            self._buffers[_UNSEEN] = _placeholder(next(devices, None)) if value is None else None
        super().__setattr__(name, value)

    def _take_over_a_copied_range(self) -> None:
        """torch's `AveragedModel` copies buffers by position, so a placeholder stands where `reach` will be."""
        if not is_compiling() and (unseen := self._buffers.get(_UNSEEN)) is not None:  # noqa: SIM102
            if dispatch.is_plain(unseen) and not unseen.is_meta and not unseen.isnan().any():
                self.reach = unseen

    def check(self, codec: Codec | None) -> None:
        if self.is_learned or not has_blocks_under_a_tensor_scale(codec):
            super().check(codec)

    def outlives(self, old: Codec | None, new: Codec | None) -> bool:
        if has_blocks_under_a_tensor_scale(old):
            return has_blocks_under_a_tensor_scale(new)
        return super().outlives(old, new)

    def update(self, rows: Tensor, extremes: Tensor) -> None:
        """Take in one tensor.

        Args:
            rows: Its values in float32, in one row or in one for each channel. NaN stands for padding and for what is
                not finite.
            extremes: The range of each row, in the layout of `reach`.
        """
        raise NotImplementedError

    def settle(self, codec: ElementCodec) -> None:
        """Compute the range from the statistics that one or more calls to `update` have gathered."""

    @torch.no_grad()
    def observe(self, x: Tensor, codec: ElementCodec, axis: int | None) -> None:
        """Pass `x` to `update`."""
        if (found := self._rows(x, codec, axis)) is not None:
            self.update(*found)
            if self.is_calibrating:
                largest = found[1].amax()
                self.largest_seen = largest if self.largest_seen is None else largest.maximum(self.largest_seen)

    def _rows(self, x: Tensor, codec: ElementCodec, axis: int | None) -> tuple[Tensor, Tensor] | None:
        """The arguments of `update`, if `x` has any values."""
        scale = "tensor" if has_blocks_under_a_tensor_scale(codec) else codec.scale
        if (groups := groups_of(x.shape, scale, axis)) is None:
            return None
        rows = groups.rows(x.detach().float()).nan_to_num(torch.nan, torch.nan, torch.nan)
        low, high = rows.nan_to_num(0.0).aminmax(dim=1)
        return rows, torch.stack([-low, high]).clamp(min=0).abs()

    def see(self, x: Tensor, codec: ElementCodec, axis: int | None, path: str) -> None:
        self._take_over_a_copied_range()
        if self.is_calibrating or (self.training and not self.frozen):
            self._watch(x, codec, axis, path)

    @never_compiled
    def _watch(self, x: Tensor, codec: ElementCodec, axis: int | None, path: str) -> None:
        if capture.is_capturing(x.device):
            capture.refuse(f"The observer of '{path}' keeps its range in a new tensor each time", "Calibrate first")
        if occasions.backward_pass() is not None:
            if self._past is not None:
                self._past.replay(x, path)
            return
        self.observe(x, codec, axis)
        if not self.is_calibrating:
            self.settle(codec)
            self._past = self._past or PastRanges()
            self._past.note(x, self.reach)

    def end_step(self) -> None:
        if self._past is not None and not is_compiling():
            self._past.has_ended = True

    def range_for(self, x: Tensor | None) -> Tensor | None:
        if self._past is None or self.frozen or not self.training:
            return self.reach
        return self._past.range_now(self.reach)

    @property
    def is_frozen(self) -> bool:
        return self.frozen

    def fixed_range(self) -> list[Any] | None:
        """The frozen range as Python's numbers. An accelerator is asked again only when the range has changed."""
        ends, last = self.reach, self._last_read
        if ends is None or not self.frozen:
            return None
        if ends.is_cpu or ends.is_inference():  # the latter counts no changes
            return ends.tolist()
        if last is None or last[0] is not ends or last[1] != version_of(ends):
            last = self._last_read = ends, version_of(ends), ends.tolist()
        return last[2]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_last_read", "_past")}

    def freeze(self) -> None:
        """Keep the present range for good."""
        self.frozen, self.counts = self.reach is not None, None

    def reset(self) -> None:
        """Forget all that was observed."""
        self.frozen, self.reach, self.counts, self._past = False, None, None, None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._take_over_a_copied_range()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.reach is not None:
            destination[f"{prefix}frozen"] = torch.tensor(self.frozen)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.pop(f"{prefix}frozen", None)  # `load` has taken it
        super()._load_from_state_dict(state_dict, prefix, *args)

    def load(self, saved: dict[str, Tensor], device: torch.device | None) -> None:
        """Take over a saved state, whose shapes a fresh observer cannot know."""
        self.frozen = bool(saved.pop("frozen", True))
        if device is None:
            device = next(
                (tensor.device for tensor in (*self.parameters(), *self.buffers()) if not tensor.is_meta), None
            )
        for name in [name for name in self._buffers if name != _UNSEEN]:
            setattr(self, name, saved.pop(name).to(device, copy=True) if name in saved else None)


@register("observer", "minmax")
class MinMax(Observer):
    """The smallest and the largest value ever seen."""

    def update(self, rows: Tensor, extremes: Tensor) -> None:
        self.reach = extremes if self.reach is None else torch.maximum(self.reach, extremes)


@register("observer", "moving_average")
class MovingAverage(Observer):
    """A running mean of each tensor's extremes.

    Args:
        momentum: The weight of the newest tensor, over 0 and up to 1.
    """

    _batch: tuple[Tensor | None, Tensor | None] | None = None
    """Of a batch that comes in parts: the range before it, and the extremes of the parts so far."""

    def __init__(self, momentum: float = 0.1) -> None:
        super().__init__()
        check_number("momentum", momentum, 0, 1, ends="(]")
        self.momentum = momentum

    def begin_batch(self) -> None:
        if not self.frozen:
            self._batch = self.reach, None

    def update(self, rows: Tensor, extremes: Tensor) -> None:
        before, so_far = self._batch or (self.reach, None)
        extremes = extremes if so_far is None else torch.maximum(so_far, extremes)
        if self._batch is not None:
            self._batch = before, extremes
        self.reach = extremes if before is None else before.lerp(extremes, self.momentum)


class _Histogram(Observer):
    extremes: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("extremes", None)

    def update(self, rows: Tensor, extremes: Tensor) -> None:
        if self.counts is None or self.extremes is None:
            self.counts, self.extremes = count_bins(rows), extremes
        else:
            self.counts, self.extremes = self.counts + count_bins(rows), torch.maximum(self.extremes, extremes)

    def freeze(self) -> None:
        super().freeze()
        self.extremes = None


@register("observer", "percentile")
class Percentile(_Histogram):
    """Leaves out a tail of the values seen: of their magnitudes, or on each side for a format with a zero point.

    It keeps the same bins as `histogram`. A percentile that falls among zeros gives way to the extremes.

    Args:
        percentile: The per cent of values that come before the tail, over 50 and up to 100.
    """

    def __init__(self, percentile: float = 99.99) -> None:
        super().__init__()
        check_number("percentile", percentile, 50, 100, ends="(]")
        self.percentile = percentile

    def settle(self, codec: ElementCodec) -> None:
        if self.counts is None or self.extremes is None:
            return
        counts = self.counts.cpu().double()
        tail = counts.sum((0, 2), keepdim=True) * (1 - self.percentile / 100)
        if codec.element().scale_rule != "affine":
            counts = counts.sum(0, keepdim=True).expand_as(counts)
        beyond = counts.sum(2, keepdim=True) - counts.cumsum(2)
        at = (beyond > tail).sum(2, keepdim=True)
        share = ((tail - beyond.gather(2, at)) / counts.gather(2, at).clamp(min=1)).clamp(max=1)
        edges = bin_edges().double()
        ends = edges[at + 1].lerp(edges[at], share).squeeze(2).float()  # MPS has no float64
        ends[:, (at == 0).all(0).squeeze(1)] = torch.inf  # the tail would be all that is not zero
        self.reach = torch.minimum(ends.to(self.extremes), self.extremes)


@register("observer", "histogram")
class LeastSquares(_Histogram):
    """The range under which the codec makes the least squared error on a histogram of all values seen.

    The bins are logarithmic, 64 to each power of two from 2^-40 to 2^24, so outliers cost no resolution. For NVFP4 it
    takes the extremes, since a narrower range would make no block finer.
    """

    def settle(self, codec: ElementCodec) -> None:
        if self.counts is None or self.extremes is None:
            return
        if has_blocks_under_a_tensor_scale(codec):  # a narrower range would clip, and make no block finer
            self.reach = self.extremes
            return
        edges, extremes = bin_edges(), self.extremes.cpu()
        used = self.counts.sum((0, 1)).nonzero().flatten().cpu()
        centres = torch.where(used == 0, 0.0, (edges[used] + edges[used + 1]) / 2)
        below, above = torch.minimum(centres, extremes[:, :, None])
        values, weights = torch.cat([-below, above], dim=1), torch.cat(list(self.counts.cpu()[:, :, used]), dim=1)
        self.reach = least_squares_range(codec, values, weights, extremes, trials=200).to(self.extremes.device)


def least_squares_range(codec: ElementCodec, values: Tensor, weights: Tensor, extremes: Tensor, trials: int) -> Tensor:
    """For each row of `values`, the range within its `extremes` under which the weighted squared error is least."""
    probe = replace(codec, scale="channel", rounding="nearest", random_bits=None)

    def error(ends: Tensor) -> Tensor:
        errors = probe.with_range(ends)(values, axis=0) - values
        return ((errors if errors.is_mps else errors.double()).square() * weights).sum(1)

    best, least = extremes, error(extremes)
    # Shrink both ends together; an affine format then gets each end on its own.
    for sides in ([0, 1], [1], [0]) if codec.element().scale_rule == "affine" else ([0, 1],):
        for step in range(1, trials):
            trial = best.clone()
            trial[sides] = extremes[sides] * 0.965**step
            found = error(trial)
            best, least = torch.where(found < least, trial, best), torch.minimum(found, least)
    return best
