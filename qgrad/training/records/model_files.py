"""A run's model.pt: a format version and a `state_dict`."""

from pathlib import Path

from torch import nn

from qgrad.errors import SettingError
from qgrad.training.records import torch_files
from qgrad.training.records.checkpoints import checkpoints_in

FORMAT_VERSION = 1


def save_model(model: nn.Module, path: Path) -> None:
    """Write the model's state."""
    torch_files.save({"format_version": FORMAT_VERSION, "state_dict": model.state_dict()}, path)


def load_model(model: nn.Module, path: Path) -> None:
    """Load a model.pt, a plain `state_dict`, or a run folder's float model. Ranges and histories are left out."""
    if path.is_dir():
        path = path / "model_float.pt" if (path / "model_float.pt").exists() else path / "model.pt"
        if not path.exists() and checkpoints_in(path.parent):
            raise SettingError(f"The run in {path.parent} has not finished, so it has no model.pt. Resume it first.")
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
        raise SettingError(f"{path} is for another model. {str(error).splitlines()[1].strip()[:300]}") from None
