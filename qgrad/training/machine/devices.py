"""Which device a run trains on."""

import socket
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import distributed

from qgrad.errors import SettingError
from qgrad.training.machine import ranks


def find_device(name: str) -> torch.device:
    """The device that `trainer.device` names. An accelerator gets an index: without one, the current one's."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu", accelerator.type] if accelerator else ["cpu"]
    kind, colon, index = (available[-1] if name == "auto" else name).partition(":")
    if kind not in available or (colon and not index.isdecimal()):
        raise SettingError(f"device={name} is not available. Choices: auto, {', '.join(available)}.")
    if kind == "cpu":
        return torch.device("cpu")
    if not colon:
        return torch.device(kind, torch.accelerator.current_device_index())
    if int(index) >= (count := torch.accelerator.device_count()):
        listed = ", ".join(f"{kind}:{number}" for number in range(count))
        raise SettingError(f"device={name} is out of range: this process sees only {listed}.")
    return torch.device(kind, int(index))


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` the one that plain "cuda" means inside, as it does to a user's model and to Triton."""
    has_choice = device.type != "cpu" and torch.accelerator.device_count() > 1
    return torch.accelerator.device_index(device.index) if has_choice else nullcontext()


def card_name(device: torch.device) -> str | None:
    """What the maker calls an accelerator, if torch knows."""
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return None if get_name is None else get_name(device)


def check_ranks_can_use(device: torch.device) -> None:
    """Raise on every rank if they could not exchange gradients from their devices. Every rank must call this."""
    if ranks.count() == 1 or device.type == "cpu":
        return
    if device.type == "mps":
        raise SettingError("Ranks cannot exchange tensors on mps. Use trainer.device=cpu, or one process.")
    if f"{device.type}:gloo" in distributed.get_backend_config():  # unlike NCCL, it lets ranks share a GPU
        return
    # An index alone would not do: a scheduler may show each rank another GPU as its number 0.
    card = getattr(torch.get_device_module(device).get_device_properties(device), "uuid", device.index)
    places = ranks.gather((socket.gethostname(), str(card)))
    for rank, place in enumerate(places):
        if (first := places.index(place)) != rank:
            raise SettingError(
                f"Ranks {first} and {rank} would share one GPU, but each needs its own. Start one rank per GPU "
                "(--nproc-per-node gpu) and give trainer.device no index, or use trainer.device=cpu."
            )
