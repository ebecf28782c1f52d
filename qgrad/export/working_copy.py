"""The copy of a model that baking and the exports work on, so that the user's own is left as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from qgrad.common.copies import Model, deep_copy
from qgrad.common.sharding import is_sharded
from qgrad.errors import SettingError
from qgrad.nn.conversion.convert import finish_folding
from qgrad.nn.conversion.record import catch_up
from qgrad.nn.modes import without_side_effects


@contextmanager
def exporting(device: torch.device | None = None) -> Iterator[None]:
    """The context of an export: its passes have no side effects, and its copies are no inference tensors."""
    with torch.inference_mode(False), without_side_effects(device):
        yield


def _check_is_whole(model: nn.Module) -> None:
    if any(is_sharded(parameter) or parameter.is_meta for parameter in model.parameters()):
        raise SettingError(
            "Baking and exporting need whole weights. Load the full state_dict into a model on one device first."
        )


def folded_copy(model: Model) -> Model:
    """A copy of `model` in which `fold_bn="live"` has ended. Raises if its weights are sharded or on `meta`."""
    _check_is_whole(model)
    return finish_folding(deep_copy(catch_up(model)))


@torch.inference_mode(False)
def copy_on_cpu(model: Model) -> Model:
    """A copy of `model` whose float parameters never take an accelerator's memory, which training may have filled."""
    _check_is_whole(model)
    floats = [x for x in catch_up(model).parameters() if type(x) is nn.Parameter]
    return deep_copy(
        model, {id(x): nn.Parameter(x.detach().to("cpu", copy=True), x.requires_grad) for x in floats}
    ).cpu()


def inference_copy(model: nn.Module) -> nn.Module:
    """A `folded_copy` of `model` on the CPU, in eval mode."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"An export takes a torch.nn.Module first, not {type(model).__name__}.")
    return folded_copy(model).cpu().eval()


def dtype_of(model: nn.Module) -> torch.dtype:
    """The dtype of the model's float parameters, those of its quantizers aside."""
    own = (x.dtype for name, x in model.named_parameters() if x.is_floating_point() and "quantizers." not in name)
    return next(own, torch.float32)


def as_batch(example: object, dtype: torch.dtype) -> Tensor:
    """A copy of the user's `example` on the CPU, in `dtype` if it holds floats. Raises if it is no finite batch."""
    if not isinstance(example, Tensor) or not example.dim() or not example.numel():
        raise SettingError("example must be a batch of the model's inputs: a tensor with at least one example.")
    if not example.isfinite().all():
        raise SettingError("example has values that are not finite.")
    return example.detach().to("cpu", dtype if example.is_floating_point() else None, copy=True)
