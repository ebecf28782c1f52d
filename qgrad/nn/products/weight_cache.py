"""Keeps the rounded weights of recipes for as long as the caller says that the weights stay as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from qgrad.common import capture
from qgrad.common.sharding import as_optimized
from qgrad.common.torch_private import base_of, version_of
from qgrad.kernels import dispatch
from qgrad.kernels.products.operands import Carried


class RoundedWeight(NamedTuple):
    """A weight as one matmul reads it, and the delayed range that it was rounded in, if any."""

    operand: Carried
    ends: Tensor | None


class WeightCache:
    """What one layer's matmuls have made of its weights. An attention layer has several."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], tuple[tuple[Any, ...], list[Tensor], RoundedWeight]] = {}

    @staticmethod
    def takes(weight: Tensor) -> bool:
        """Whether `weight` is a parameter or a view of one. FSDP2's are left out, so that no rank keeps a whole one."""
        base = base_of(weight)
        return type(base) is nn.Parameter and as_optimized(base) is base and dispatch.is_plain(weight)

    @staticmethod
    def _place_and_stamp(weight: Tensor, matmul: str, settings: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        place = matmul, id(base_of(weight)), weight.storage_offset(), weight.shape, weight.stride()
        version = None if weight.is_inference() else version_of(weight)
        modes = torch.is_inference_mode_enabled(), capture.is_capturing(weight.device)  # a graph must hold the rounding
        return place, (version, weight.data_ptr(), weight.dtype, settings, modes)

    def get(self, weight: Tensor, matmul: str, settings: Any) -> RoundedWeight | None:
        """The result of `put` under equal `settings`, unless torch knows that the weight has changed since."""
        place, stamp = self._place_and_stamp(weight, matmul, settings)
        entry = self._entries.get(place)
        return entry[2] if entry is not None and entry[0] == stamp else None

    def put(self, weight: Tensor, matmul: str, settings: Any, rounded: RoundedWeight) -> None:
        """Keep `rounded`, and the parameter and its memory, so that no other can take their place."""
        place, stamp = self._place_and_stamp(weight, matmul, settings)
        self._entries[place] = stamp, [base_of(weight), weight.detach()], rounded

    def clear(self) -> None:
        """Forget all."""
        self._entries.clear()


class CachesWeights(nn.Module):
    """A module that `cached_weights` gives a cache. A copy or a pickle of it has none."""

    weight_cache: WeightCache | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "weight_cache"}


@contextmanager
def cached_weights(model: nn.Module) -> Iterator[None]:
    """Inside, a recipe rounds each weight once, and not in every pass. Use it around the micro-batches of one step.

    Weights that are rounded at random are still rounded each time. Under delayed scaling a weight keeps the scale that
    it got first, so the whole block is one step of its history. Do not change a weight through `.data` inside.

    >>> layer = quantize_model(nn.Linear(32, 8), Rule(matmuls="mxfp8"))
    >>> with cached_weights(layer):
    ...     for batch in torch.randn(4, 16, 32):
    ...         layer(batch).sum().backward()
    """
    holders = [each for each in model.modules() if isinstance(each, CachesWeights) and each.weight_cache is None]
    caches = [vars(holder).setdefault("weight_cache", WeightCache()) for holder in holders]

    def forget(*_: object) -> None:
        for cache in caches:
            cache.clear()

    try:
        with register_optimizer_step_post_hook(forget):  # torch's fused steps raise no weight's version
            yield
    finally:
        for holder in holders:
            del vars(holder)["weight_cache"]
