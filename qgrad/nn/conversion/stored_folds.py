"""Loads a state into a folded model although an earlier release, which folded fewer norms, has written it."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from qgrad.common.copies import Model, deep_copy
from qgrad.errors import SettingError, listed
from qgrad.migrations import folds
from qgrad.nn.conversion.record import Conversion, conversions_in, replan, take_quantizers_off
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.walking import layers_of
from qgrad.nn.quantizers.quantizer import quantizers_of


def as_stored(model: Model, keys: Collection[str]) -> Model:
    """`model` as it will be once it has loaded a state with these keys: itself, or a copy that shares its tensors."""
    held = {
        path: _left_unfolded(model.get_submodule(path), keys, f"{path}.".lstrip(".")) for path in conversions_in(model)
    }
    if not any(held.values()):
        return model
    copied = _sharing_tensors(model)
    for path in filter(held.get, held):
        _put_back(copied.get_submodule(path), held[path])
    return copied


def before_loading(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: object) -> None:
    """Give `model` back the norms that an earlier release has stored unfolded. This is its load pre-hook."""
    if not (positions := _left_unfolded(model, state, prefix)):
        return
    own: dict[str, Any] = {}
    if isinstance(model, QuantizedLayer):  # its own sites have taken their part of the state already
        model._save_to_state_dict(own, prefix, keep_vars=False)
    _put_back(model, positions)
    if own:
        model._load_from_state_dict(own, prefix, metadata, False, [], [], [])


def _left_unfolded(model: nn.Module, keys: Collection[str], prefix: str) -> list[int]:
    """The positions of the model's `folds` that a state holds unfolded, if a folded model can have written it."""
    record = Conversion.of(model)
    if record is None or record.policy is None or not record.folds:
        return []
    paths = {layer.module: layer.paths[0] for layer in layers_of(model)}
    if not (positions := [at for at, fold in enumerate(record.folds) if fold.is_held_unfolded(paths, keys, prefix)]):
        return []
    if len(positions) == len(record.folds) and _was_always_folded(_sharing_tensors(model)):
        return []
    planned = {each.address: each.site for each in quantizers_of(_planned_anew(_sharing_tensors(model)))}
    if changed := [
        str(each.address) for each in quantizers_of(model) if planned.get(each.address, each.site) != each.site
    ]:
        raise SettingError(
            "This state holds a norm unfolded, so the policy is applied anew, which would undo the changes to "
            f"{listed(changed)}. Load it first, and change those sites afterwards."
        )
    return positions


def _was_always_folded(model: nn.Module) -> bool:
    """Whether every release has folded some norm that `model` has folded. This takes `model` apart."""
    made = conversions_in(model)[""].folds
    for fold in made:
        fold.put_back(model)
    take_quantizers_off(model)
    return not folds.norms_folded_by_version_2(model).isdisjoint(fold.norm for fold in made)


def _put_back(model: nn.Module, positions: list[int]) -> None:
    record, parameters = conversions_in(model)[""], dict(model.named_parameters())
    for at in positions:
        record.folds[at].put_back(model)
    record.folds = tuple(fold for at, fold in enumerate(record.folds) if at not in positions)
    _planned_anew(model)
    for name, x in list(model.named_parameters()):  # an optimizer may hold the learned scales
        if ".quantizers." in f".{name}" and name in parameters and parameters[name].shape == x.shape:
            path, _, own = name.rpartition(".")
            setattr(dict(model.named_modules())[path], own, parameters[name])


def _sharing_tensors(model: Model) -> Model:
    attributes = [x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor)]
    return deep_copy(model, {id(x): x for x in (*model.parameters(), *model.buffers(), *attributes)})


def _planned_anew(model: Model) -> Model:
    record = conversions_in(model)[""]
    assert record.policy is not None
    replan(model, record.policy, record)
    return model
