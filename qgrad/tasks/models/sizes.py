"""Refuses a model that could not be built, before any of it is."""

import torch

from qgrad.errors import SettingError
from qgrad.limits import MOST_LAYERS, check_fits


def check_depth(setting: str, layers: int) -> None:
    """Raise if `setting` asks for too many layers."""
    if layers > MOST_LAYERS:
        raise SettingError(f"{setting} asks for {layers:,} layers, and the limit is {MOST_LAYERS:,}.")


def check_weights(settings: str, count: int) -> None:
    """Raise if the memory cannot hold so many weights."""
    if torch.get_default_device().type == "cpu":
        check_fits(f"With {settings}, the weights", count * torch.get_default_dtype().itemsize, "Make it smaller.")
