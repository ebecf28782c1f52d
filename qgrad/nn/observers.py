"""Observers: they fix the range of a scaled codec from the tensors seen so far, instead of from each one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from qgrad import registry
from qgrad.codecs.element import ElementCodec
from qgrad.codecs.ranged import Ranged
from qgrad.errors import SettingError, check_number, within
from qgrad.kernels.formats import SMALLEST_SCALE
from qgrad.kernels.layout import groups_of
from qgrad.nn.histogram import bin_edges, count_bins
from qgrad.registry import register


class Observer(nn.Module):
    """Keeps the buffer `reach`: per tensor or channel, how far values go under zero (row 0) and over it (row 1).

    A subclass defines `update`. It may keep more in the buffer `counts`, and turn that into `reach` in `settle`.
    """

    reach: Tensor | None
    counts: Tensor | None
    _last_read: tuple[Tensor, int, list[Any]] | None = None

    def __init__(self) -> None:
        super().__init__()
        self.frozen = False
        self.is_provisional = False  # it came from `calibrate`, whose next call may bring another
        self.register_buffer("reach", None)
        self.register_buffer("counts", None)

    def update(self, rows: Tensor, extremes: Tensor) -> None:
        """Take in one tensor: a row of finite values or NaN per group, and the rows' own reach."""
        raise NotImplementedError

    def settle(self, codec: ElementCodec) -> None:
        """Bring `reach` up to date, after one or more calls to `update`."""

    @torch.no_grad()
    def observe(self, x: Tensor, codec: ElementCodec, axis: int | None) -> None:
        """Pass `x` to `update`."""
        groups = groups_of(x.shape, codec.scale, axis)
        if groups is not None:
            rows = groups.rows(x.detach().float()).nan_to_num(torch.nan, torch.nan, torch.nan)
            low, high = rows.nan_to_num(0.0).aminmax(dim=1)
            self.update(rows, torch.stack([-low, high]).clamp(min=0).abs())

    def current_reach(self) -> Tensor | None:
        """The reach to code with; None until something has been observed."""
        return self.reach

    def listed_reach(self) -> list[Any]:
        """`reach` as Python's numbers. An accelerator is asked again only when it has changed."""
        reach, last = self.reach, self._last_read
        assert reach is not None
        if reach.is_cpu or reach.is_inference():  # the latter counts no changes
            return reach.tolist()
        if last is None or last[0] is not reach or last[1] != reach._version:
            last = self._last_read = reach, reach._version, reach.tolist()
        return last[2]

    def follow(self, device: torch.device) -> None:
        """Move to `device`. One that was made or loaded after its model moved learns the place only from a tensor."""
        for tensor in (*self._buffers.values(), *self._parameters.values()):
            if tensor is not None and tensor.device != device:
                self._move_to(device)
                return

    @torch._disable_dynamo
    def _move_to(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.to(device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_last_read"}

    def freeze(self) -> None:
        """Keep the present range for good."""
        self.frozen, self.counts = self.reach is not None, None

    def reset(self) -> None:
        """Forget all that was observed."""
        self.frozen, self.reach, self.counts = False, None, None

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        # Follow the model to its device, but not to a dtype that would round the range.
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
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
            device = next((tensor.device for tensor in (*self.parameters(), *self.buffers())), None)
        for name in self._buffers:
            setattr(self, name, saved.pop(name).to(device, copy=True) if name in saved else None)


@register("observer", "minmax")
class MinMax(Observer):
    """The smallest and the largest value ever seen."""

    def update(self, rows: Tensor, extremes: Tensor) -> None:
        self.reach = extremes if self.reach is None else torch.maximum(self.reach, extremes)


@register("observer", "moving_average")
class MovingAverage(Observer):
    """A running mean of each tensor's extremes, in which the newest has the weight `momentum`."""

    def __init__(self, momentum: float = 0.1) -> None:
        super().__init__()
        check_number("momentum", momentum, 0, 1, ends="(]")
        self.momentum = momentum

    def update(self, rows: Tensor, extremes: Tensor) -> None:
        self.reach = extremes if self.reach is None else self.reach.lerp(extremes, self.momentum)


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
    """Leaves out a tail of 100 - `percentile` per cent: of the magnitudes, or on each side for an affine code."""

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
        reach = edges[at + 1].lerp(edges[at], share).squeeze(2).float()  # MPS has no float64
        self.reach = torch.minimum(reach.to(self.extremes), self.extremes)


@register("observer", "histogram")
class LeastSquares(_Histogram):
    """The range under which the codec makes the least squared error on a histogram of all values seen."""

    def settle(self, codec: ElementCodec) -> None:
        if self.counts is None or self.extremes is None:
            return
        edges, extremes = bin_edges(), self.extremes.cpu()
        used = self.counts.sum((0, 1)).nonzero().flatten().cpu()
        centres = torch.where(used == 0, 0.0, (edges[used] + edges[used + 1]) / 2)
        below, above = torch.minimum(centres, extremes[:, :, None])
        values, weights = torch.cat([-below, above], dim=1), torch.cat(list(self.counts.cpu()[:, :, used]), dim=1)
        probe = replace(codec, scale="channel", rounding="nearest", random_bits=None)

        def error(reach: Tensor) -> Tensor:
            return ((Ranged(probe, reach)(values, axis=0) - values).double().square() * weights).sum(1)

        best, least = extremes, error(extremes)
        # Shrink both ends together; an affine code then gets each end on its own.
        for ends in ([0, 1], [1], [0]) if codec.element().scale_rule == "affine" else ([0, 1],):
            for step in range(1, 200):
                trial = best.clone()
                trial[ends] = extremes[ends] * 0.965**step
                found = error(trial)
                best, least = torch.where(found < least, trial, best), torch.minimum(found, least)
        self.reach = best.to(self.extremes.device)


@register("observer", "lsq")
class LearnedScale(LeastSquares):
    """LSQ (Esser et al., 2020): the parameter `scale` is trained, from the start that `histogram` gives.

    Make the optimizer after quantizing the model, so that it holds the scales. A zero point stays fixed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def settle(self, codec: ElementCodec) -> None:
        super().settle(codec)
        if self.reach is not None:
            element = codec.element()
            reach = torch.where(self.reach.sum(0) > 0, self.reach, 1.0)
            scale = (reach.sum(0) if element.scale_rule == "affine" else reach.amax(0)) / element.largest
            self.scale.data = scale.to(self.scale.device)
            self.reach = reach / scale  # from here on, in units of the scale
            self.freeze()

    def current_reach(self) -> Tensor | None:
        return None if self.reach is None else self.reach * self.step().detach()

    def step(self) -> Tensor:
        """The scale in force, which stays positive whatever the optimizer does."""
        return self.scale.abs().clamp(min=SMALLEST_SCALE)

    def load(self, saved: dict[str, Tensor], device: torch.device | None) -> None:
        if "scale" in saved:
            self.scale.data = saved.pop("scale").to(self.scale.device, copy=True)
        super().load(saved, device)


ObserverLike = Observer | str | Mapping[str, Any]


def as_observer(spec: ObserverLike) -> Observer:
    """An observer from its name, or from a mapping of `kind` and settings."""
    if isinstance(spec, Observer):
        return spec
    with within("observer"):
        kind, settings = registry.kind_and_settings("observer", spec)
    observer = registry.build("observer", kind, settings)
    if not isinstance(observer, Observer):
        raise SettingError(f"The observer '{kind}' must build a qgrad.nn.Observer, not {type(observer).__name__}.")
    return observer
