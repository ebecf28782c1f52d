"""Reads numbers with a decimal point or a decimal comma, and never guesses which."""

import re
from collections.abc import Sequence

import numpy as np

from qgrad.errors import SettingError, check_choice
from qgrad.tasks.readers.table import Column

_SPACES = " '\u2019\u00a0\u202f\u2009"
_SIGNS = {"\u2212": "-", "\u2013": "-"}


class _Style:
    def __init__(self, mark: str, thousands: str) -> None:
        grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})+"
        digits = rf"(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
        self.fits = re.compile(rf"\s*[-+{''.join(_SIGNS)}]?(?:{digits})(?:[eE][-+]?[0-9]+)?\s*").fullmatch
        self._plain = str.maketrans({mark: ".", **_SIGNS, **dict.fromkeys(thousands + _SPACES)})

    def read(self, cell: str) -> float:
        return float(cell.translate(self._plain))

    def misfit(self, columns: Sequence[Column]) -> tuple[Column, int] | None:
        """The first cell that is not a number in this style."""
        rows = ((column, row) for column in columns for row, cell in enumerate(column.cells) if not self.fits(cell))
        return next(rows, None)


_STYLES = {"point": _Style(".", ","), "comma": _Style(",", ".")}


def check_decimal(decimal: str) -> None:
    """Raise unless this is a value of the setting `decimal`."""
    check_choice("decimal", decimal, ("auto", *_STYLES))


def is_number(cell: str) -> bool:
    """Whether the cell is a number in either style."""
    return any(style.fits(cell) for style in _STYLES.values())


def read_numbers(columns: Sequence[Column], delimiter: str | None, decimal: str, way_out: str = "") -> list[np.ndarray]:
    """Each column in float64. They are of one file, so one style must fit them all."""
    styles = {name: style for name, style in _STYLES.items() if decimal in ("auto", name)}
    misfits = {name: style.misfit(columns) for name, style in styles.items()}
    fitting = [styles[name] for name, misfit in misfits.items() if misfit is None]
    if not fitting:
        raise _unreadable(columns, misfits, way_out)
    if len(fitting) > 1:
        # JSON and files with commas between their cells come from where the point is decimal.
        doubt = re.compile("," if delimiter in (",", None) else "[.,]").search
        for column in columns:
            if (row := next((row for row, cell in enumerate(column.cells) if doubt(cell)), None)) is not None:
                point, comma = (f"{style.read(column.cells[row]):.15g}" for style in fitting)
                raise column.error(row, f"is {point} with data.decimal=point, and {comma} with comma. Set one.")
    numbers = [np.fromiter(map(fitting[0].read, column.cells), np.float64) for column in columns]
    for column, values in zip(columns, numbers, strict=True):
        if not np.isfinite(values).all():
            raise column.error(int(np.isfinite(values).argmin()), "is too large.")
    return numbers


def _unreadable(columns: Sequence[Column], misfits: dict[str, tuple[Column, int] | None], way_out: str) -> SettingError:
    for column in columns:
        for row, cell in enumerate(column.cells):
            if not is_number(cell):
                column.check_present(row)
                return column.error(row, f"is not a number. {way_out}".strip())
    (column, row), *others = filter(None, misfits.values())
    if not others:
        return column.error(row, f"does not fit data.decimal={next(iter(misfits))}.")
    other, at = others[0]
    return column.error(
        row, f"has a decimal comma, but {other.cells[at]!r} in line {other.lines[at]} has a point. Use one throughout."
    )
