"""A run's checkpoints: one file for each time that its method trains, so that a resumed method replays exactly."""

import itertools
import pickle
from pathlib import Path
from typing import Any

import torch

from qgrad.common.files import replacing
from qgrad.errors import SettingError

FORMAT_VERSION = 1


def checkpoint_path(folder: Path, phase: int) -> Path:
    """The file of the run's first, second, ... training phase."""
    return folder / ("checkpoint.pt" if phase == 1 else f"checkpoint_{phase}.pt")


def checkpoints_in(folder: Path) -> list[Path]:
    """The files that `folder` has, in order."""
    return list(itertools.takewhile(Path.is_file, (checkpoint_path(folder, phase) for phase in itertools.count(1))))


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    """Replace the file, or leave it as it was."""
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION} | state, file)
    except (OSError, RuntimeError) as error:  # torch wraps the system's error in one of its own
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from None


def load_checkpoint(path: Path, lazily: bool = False) -> dict[str, Any]:
    """The state in a checkpoint, on the CPU. It never unpickles code."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, OSError, ValueError):
        state = None
    if not isinstance(state, dict) or "format_version" not in state:
        raise SettingError(f"{path} is damaged. Move it away to train from the start.")
    if state["format_version"] != FORMAT_VERSION:
        raise SettingError(f"{path} has format version {state['format_version']}. Upgrade qgrad to read it.")
    return state
