"""The training loop and its logs. Importing this registers the loggers and the methods."""

from qgrad.training import methods  # noqa: F401
from qgrad.training.records import wandb_logger  # noqa: F401
from qgrad.training.session import Session

__all__ = ["Session"]
