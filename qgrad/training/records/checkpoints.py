"""A run's checkpoints: one file for each time that its method trains, so that a resumed method replays exactly."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from qgrad.errors import SettingError
from qgrad.training.records import torch_files

FORMAT_VERSION = 1


def checkpoint_path(folder: Path, phase: int) -> Path:
    """The file of the run's first, second, ... training phase."""
    return folder / ("checkpoint.pt" if phase == 1 else f"checkpoint_{phase}.pt")


def checkpoints_in(folder: Path) -> list[Path]:
    """The files that `folder` has, in order."""
    names = (re.fullmatch(r"checkpoint(?:_([1-9][0-9]*))?\.pt", path.name) for path in folder.glob("checkpoint*.pt"))
    paths = (checkpoint_path(folder, phase) for phase in sorted({int(name[1] or 1) for name in names if name}))
    return [path for path in paths if path.is_file()]


class Progress(NamedTuple):
    """The steps that a run had taken at its last checkpoint, and the step of the last row logged by then."""

    step: int = 0
    logged: int = 0


def progress_in(folder: Path) -> Progress:
    """How far the checkpoints reach. Raises unless each is whole and begins where the one before it ended."""
    progress = Progress()
    for phase, path in enumerate(checkpoints_in(folder), 1):
        if path != (expected := checkpoint_path(folder, phase)):
            raise SettingError(
                f"{path} goes on from {expected.name}, which is missing. Put that back, or move {path.name} away too."
            )
        state = load_checkpoint(path, lazily=True)
        if (start := state["step"] - state["steps"]) != progress.step:
            raise SettingError(
                f"{path} goes on from step {start}, but the checkpoint before it is at step {progress.step}. Move "
                f"{path.name} away to train that phase again."
            )
        progress = Progress(state["step"], state["step"] - len(state["losses"]))
    return progress


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    """Replace the file, or leave it as it was."""
    torch_files.save({"format_version": FORMAT_VERSION} | state, path)


def load_checkpoint(path: Path, lazily: bool = False) -> dict[str, Any]:
    """The state in a checkpoint, on the CPU. It never unpickles code."""
    state = torch_files.load(path, lazily)
    if state is None or "format_version" not in state:
        raise SettingError(f"{path} is damaged. Move it away, with any later checkpoint, to train that part again.")
    if state["format_version"] != FORMAT_VERSION:
        raise SettingError(f"{path} has format version {state['format_version']}. Upgrade qgrad to read it.")
    return state
