"""What a logger is given, and what it must do."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qgrad.registry import register

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    """What identifies a run: its folder, its name, its sweep, its resolved config, and an id that outlives restarts."""

    folder: Path
    name: str
    group: str | None
    config: dict[str, Any]
    id: str


class Logger:
    """Receives a run's figures, already made `storable`. This one drops them."""

    def log(self, row: Row) -> None:
        """Take the figures of one step. Steps only rise."""

    def log_sites(self, step: int, epoch: int, sites: list[dict[str, Any]]) -> None:
        """Take the table of sites of one step. Only the run folder keeps these as they come."""

    def flush(self) -> None:
        """Make the rows so far last, since a checkpoint is about to rest on them."""

    def finish(self, summary: Row, sites: list[dict[str, Any]]) -> None:
        """Take the final figures and the table of sites, however the run ended."""


@register("logger", "none")
def no_logger() -> Logger:
    """Only the run folder's own files are written."""
    return Logger()


class Expendable(Logger):
    """A logger whose failure must not cost the run. It first gets the `earlier` rows of a run that is resumed."""

    def __init__(self, logger: Logger, earlier: Iterable[Row] = ()) -> None:
        self._logger = logger
        for row in earlier:
            self.log(row)

    def log(self, row: Row) -> None:
        self._attempt(self._logger.log, row)

    def finish(self, summary: Row, sites: list[dict[str, Any]]) -> None:
        self._attempt(self._logger.finish, summary, sites)

    def _attempt(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            work(*arguments)
        except Exception as error:
            warnings.warn(f"The logger failed ({error}). The run folder has every figure.", stacklevel=1)


def storable(row: Row) -> dict[str, Any]:
    """`row` with None for NaN and infinity, which JSON lacks."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
