"""Turns cells that name a class or a group into indices."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np

from qgrad.errors import SettingError, check_choice
from qgrad.tasks.readers.numerals import is_number
from qgrad.tasks.readers.table import Column, tidy
from qgrad.tasks.trained_on import new_class

# pandas may write 1 as 1.0, and NumPy as 1.000000000000000000e+00.
_DECIMAL = re.compile(r"[-+]?[0-9]{1,40}([.,][0-9]*)?([eE][-+][0-9]{1,2})?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,]000")
_REGRESSION = "To predict a number, set data.task=regression."
_FEW_CLASSES = 20


def check_task(task: str) -> None:
    """Raise unless this is a value of the setting `task`."""
    check_choice("task", task, ("classification", "regression"))


def read_names(columns: Sequence[Column]) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Each column as indices, and the names that they stand for: in numerical order, or else in alphabetical."""
    places: dict[str, tuple[Column, int]] = {}
    for column in columns:
        for row, cell in enumerate(column.cells):
            places.setdefault(cell, (column, row))
    for column, row in places.values():
        column.check_present(row)
    names = {cell: tidy(cell).replace("\u2212", "-") for cell in places}
    wholes = {cell: whole for cell, name in names.items() if (whole := _whole(name)) is not None}
    if len(wholes) == len(names):
        if any(map(_THOUSANDS.fullmatch, names.values())):
            _check_spelling(names, places, _whole)
        names, order = {cell: str(whole) for cell, whole in wholes.items()}, list(map(str, sorted({*wholes.values()})))
    else:  # Cat and cat may be one class, but A and a two
        _check_spelling(names, places, lambda name: unicodedata.normalize("NFKC", name).casefold().rstrip("."))
        order = sorted(set(names.values()), key=str.casefold)
    numbers = {name: number for number, name in enumerate(order)}
    return [np.array([numbers[names[cell]] for cell in column.cells], np.int64) for column in columns], tuple(order)


def _whole(name: str) -> int | None:
    if not _DECIMAL.fullmatch(name):
        return None
    value = Decimal(name.replace(",", "."))
    return int(value) if value == int(value) else None


def _check_spelling(
    names: dict[str, str], places: dict[str, tuple[Column, int]], gist: Callable[[str], object]
) -> None:
    """Raise if two names have the same `gist`."""
    firsts: dict[object, str] = {}
    for cell, name in names.items():
        first = firsts.setdefault(gist(name), cell)
        if names[first] != name:
            (column, row), (other, at) = places[cell], places[first]
            where = f"line {other.lines[at]}" + f" of {other.path}" * (other.path != column.path)
            raise column.error(row, f"may or may not mean {first!r} in {where}. Spell them alike, or further apart.")


def read_classes(
    columns: Sequence[Column], trained: tuple[str, ...] | None = None
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """`read_names`, with checks that these are classes. If a model has been `trained`, they are numbered as its are."""
    indices, names = read_names(columns)
    counts = np.bincount(np.concatenate(indices))

    def error(index: int, problem: str) -> SettingError:
        column, found = next(pair for pair in zip(columns, indices, strict=True) if index in pair[1])
        return column.error(int((found == index).argmax()), problem)

    if trained is not None:
        numbers = renumbered(names, trained, error)
        return [numbers[each] for each in indices], trained
    words = [index for index, name in enumerate(names) if not is_number(name)]
    if not words and (fractions := [index for index, name in enumerate(names) if _whole(name) is None]):
        raise error(fractions[0], f"is not a whole number or a name, so it is no class. {_REGRESSION}")
    if len(words) == 1 and len(names) > 2 and counts[words[0]] == 1:
        raise error(words[0], "is the only label that is not a number. Remove the row if it is a note or a total.")
    check_classes(f"{columns[0].path}, column '{columns[0].name}'", len(names), int(counts.sum()))
    if len(lone := np.flatnonzero(counts == 1)):
        others = f" So are {len(lone) - 1} other labels." * (len(lone) > 1)
        warnings.warn(str(error(lone[0], f"is a class of one example. Is it a slip?{others}")), stacklevel=1)
    return indices, names


def renumbered(names: Sequence[str], trained: Sequence[str], error: Callable[[int, str], SettingError]) -> np.ndarray:
    """The place of each name among the `trained` classes. `error` takes the index of one that has none."""
    # An .npz file keeps the spaces around a label, and a table with other labels beside it keeps 1.0 as it is.
    numbers: dict[object, int] = {_whole(name): at for at, name in enumerate(trained) if _whole(name) is not None}
    for spelling in (tidy, str):
        numbers |= {spelling(name): at for at, name in enumerate(trained)}
    found = [numbers.get(name, numbers.get(tidy(name), numbers.get(_whole(name), -1))) for name in names]
    if new := [name for name, number in zip(names, found, strict=True) if number < 0]:
        raise error(found.index(-1), new_class(new, trained))
    return np.array(found, np.int64)


def check_classes(place: str, classes: int, examples: int) -> None:
    """Raise if there is nothing to tell apart, or if the labels look like measurements."""
    if classes < 2:
        raise SettingError(f"{place} has one class only.")
    if classes > max(_FEW_CLASSES, examples / 2):
        raise SettingError(f"{place} has {classes} classes for {examples} examples. {_REGRESSION}")
