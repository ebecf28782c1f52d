"""A run's model.pt: a format version and a `state_dict`."""

import warnings
from pathlib import Path

from torch import nn

from qgrad.errors import SettingError
from qgrad.training.records import torch_files
from qgrad.training.records.checkpoints import checkpoints_in

FORMAT_VERSION = 1


def save_model(model: nn.Module, path: Path) -> None:
    """Write the model's state."""
    torch_files.save({"format_version": FORMAT_VERSION, "state_dict": model.state_dict()}, path)


class _OtherModel(SettingError):
    """The file is whole, but its tensors are not this model's."""


def load_model(model: nn.Module, path: Path, prefers_float: bool = False) -> Path:
    """Load a model.pt, a plain `state_dict` or a run folder's model, without ranges and histories. Returns the file.

    Args:
        prefers_float: From a run that quantized after training, take the weights from before that.
    """
    if not path.is_dir():
        return _load_file(model, path)
    final, in_float = path / "model.pt", path / "model_float.pt"
    if prefers_float and in_float.exists():
        return _load_file(model, in_float)
    if not final.exists() and (checkpoints_in(path) or in_float.exists()):
        raise SettingError(f"The run in {path} has not finished, so it has no model.pt. Resume it first.")
    try:
        return _load_file(model, final)
    except _OtherModel:
        if not in_float.exists():
            raise
    _load_file(model, in_float)
    warnings.warn(
        f"{final} does not fit the float model, as happens after policy.fold_bn. So {in_float.name} is taken, whose "
        "weights are from before quantizing and any fine-tuning.",
        stacklevel=1,
    )
    return in_float


def _load_file(model: nn.Module, path: Path) -> Path:
    if not path.is_file():
        raise SettingError(f"There is no file {path}.")
    if (saved := torch_files.load(path)) is None:
        raise SettingError(f"{path} is damaged, or is not a state_dict saved with torch.save.")
    if saved.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise SettingError(f"{path} has format version {saved['format_version']}. Upgrade qgrad to read it.")
    state, own = saved.get("state_dict", saved), model.state_dict()
    for key in [key for key in state if ".quantizers." in f".{key}" and key not in own]:
        del state[key]
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise _OtherModel(f"{path} is for another model. {str(error).splitlines()[1].strip()[:300]}") from None
    return path
