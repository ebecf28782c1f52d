"""A file's cells by column, with the line that each row came from."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qgrad.errors import SettingError, choices

# What spreadsheets, pandas, R and SQL write for no value.
_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", "-", "--", "\u2013", "\u2014"})
_UNSEEN = re.compile(r"[\0\ufeff\u200b\u200e\u200f\u202a-\u202e\u2060]|\x1b\[[0-9;]*m")


def tidy(cell: str) -> str:
    """A name or a label without spaces around it or characters that cannot be seen."""
    return " ".join(_UNSEEN.sub("", cell).split())


def key_of(name: str) -> str:
    """What two spellings of one column's name have in common."""
    plain = unicodedata.normalize("NFKC", tidy(name)).casefold()
    return re.sub(r"^#|[\s_-]+", "", plain)  # numpy.savetxt puts a # before the header


@dataclass(frozen=True)
class Column:
    """One column's cells."""

    path: Path
    name: str
    cells: Sequence[str]
    lines: Sequence[int]

    def error(self, row: int, problem: str) -> SettingError:
        """An error about one cell, which `problem` follows as a predicate."""
        cell = self.cells[row] if len(self.cells[row]) < 40 else self.cells[row][:37] + "..."
        return SettingError(f"{self.path}, line {self.lines[row]}, column '{self.name}': {cell!r} {problem}")

    def check_present(self, row: int) -> None:
        """Raise if the cell stands for no value."""
        if tidy(self.cells[row]).casefold() in _MISSING:
            raise self.error(row, "is a missing value. Fill it in, or remove the row.")


class NameIndex:
    """A file's names, each to be found in constant time."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path, self.names = path, names
        self._exact: dict[str, list[int]] = {}
        self._alike: dict[str, list[int]] = {}
        for at, name in enumerate(names):
            self._exact.setdefault(name, []).append(at)
            self._alike.setdefault(key_of(name), []).append(at)

    def matches(self, name: str) -> list[int]:
        """The places of that very name, or else of its other spellings."""
        return self._exact.get(name) or self._alike.get(key_of(name), [])

    def check_has_trained(self, features: Sequence[str]) -> None:
        """Raise unless all the `features` that a model was trained on are here."""
        if lacking := [name for name in features if not self.matches(name)]:
            listed = ", ".join(map(repr, lacking[:10])) + f" and {len(lacking) - 10} more" * (len(lacking) > 10)
            raise SettingError(
                f"{self.path} lacks {listed}, which the model was trained on. "
                + choices(lacking[0], filter(None, self.names)).replace("Choices:", "It has:")
            )

    def position(self, name: str) -> int:
        """The one place of `name`."""
        found = self.matches(name)
        if not found:
            raise SettingError(f"{self.path} has no column '{name}'. {choices(name, filter(None, self.names))}")
        if len(found) > 1:
            raise SettingError(
                f"{self.path} has {len(found)} columns named '{name}' in its header. Rename all but one."
            )
        return found[0]


@dataclass(frozen=True)
class Table:
    """Rows of as many cells as there are names. `delimiter` is None for JSON."""

    path: Path
    names: Sequence[str]
    rows: Sequence[Sequence[str]]
    lines: Sequence[int]
    delimiter: str | None

    def column(self, name: str) -> Column:
        """The column of that name. Letter case, spaces, hyphens and underscores count only between near namesakes."""
        at = self.index.position(name)
        return Column(self.path, self.names[at], [row[at] for row in self.rows], self.lines)

    @functools.cached_property
    def index(self) -> NameIndex:
        """Finds columns by name."""
        return NameIndex(self.path, self.names)
