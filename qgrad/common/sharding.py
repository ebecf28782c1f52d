"""Tensors that FSDP2 has spread over ranks. They are coded whole, so that sharding changes no result."""

from typing import Any

from torch import Tensor

_SHARDED = "_qgrad_sharded"


def is_sharded(x: Tensor) -> bool:
    """Whether `x` is a DTensor; asked without importing that slow module."""
    return type(x) is not Tensor and hasattr(x, "full_tensor")


def whole(x: Any) -> Tensor:
    """All of `x`. If it is sharded, every rank must ask."""
    return x.detach().full_tensor() if is_sharded(x) else x


def local(x: Any) -> Tensor:
    """The part of `x` that this rank holds."""
    return x.detach().to_local() if is_sharded(x) else x


def sharded_like(x: Tensor, like: Any) -> Tensor:
    """The whole `x`, which all ranks have, spread as `like` is."""
    if not is_sharded(like):
        return x
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [p if not p.is_shard() or p.dim < x.dim() else Replicate() for p in like.placements]
    return distribute_tensor(x, like.device_mesh, placements, src_data_rank=None).clone()  # a view would keep it all


def note_gathered(gathered: Any, sharded: Any) -> None:
    """FSDP2 lends a layer a second, whole parameter for each pass. Remember which one it stands for."""
    if (
        isinstance(sharded, Tensor)
        and is_sharded(sharded)
        and isinstance(gathered, Tensor)
        and not is_sharded(gathered)
    ):
        vars(gathered)[_SHARDED] = sharded


def as_optimized(parameter: Tensor) -> Tensor:
    """The parameter as the optimizer knows it."""
    return getattr(parameter, _SHARDED, parameter)
