"""What an export tells its user, and how it refuses."""

from dataclasses import dataclass
from pathlib import Path

from qgrad.errors import SettingError


@dataclass(frozen=True)
class Exported:
    """The result of an export. It prints as a few lines.

    Attributes:
        contents: What the file holds.
        notes: What it does otherwise than the model, or leaves out.
        check: What came of running a batch through its consumer.
        is_exact: Whether that gave the model's outputs to the bit; None if the consumer is not installed.
    """

    path: Path
    contents: str
    notes: tuple[str, ...]
    check: str
    is_exact: bool | None

    def __str__(self) -> str:
        return "\n".join([self.contents, *self.notes, self.check, f"Wrote {self.path}"])


def refuse(target: str, obstacles: dict[str, list[str]]) -> None:
    """Raise if there are `obstacles`: by each reason, with its way out, the sites that it holds for."""
    lines = [f"{', '.join(at[:6])}{f' and {len(at) - 6} more' * (len(at) > 6)}: {why}" for why, at in obstacles.items()]
    if lines:
        raise SettingError("\n  ".join([f"{target} cannot express this model, so nothing was written.", *lines]))
