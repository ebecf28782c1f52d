"""Reads rows of numbers, with their targets, groups and times, from a table or an .npz file."""

import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qgrad.errors import SettingError
from qgrad.limits import check_fits
from qgrad.tasks.datasets.labels import check_classes, read_classes, read_names, renumbered
from qgrad.tasks.readers.numerals import read_numbers
from qgrad.tasks.readers.table import Column, NameIndex, Table, key_of, tidy
from qgrad.tasks.readers.times import ranks_of, read_times

_TRUTH = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Roles:
    """The names of the columns that have a part to play.

    Attributes:
        trained_features, trained_classes: Those of the model that the rows are for, if it is trained already.
    """

    target: str
    features: Sequence[str] | None
    group: str | None
    time: str | None
    trained_features: Sequence[str] | None = None
    trained_classes: tuple[str, ...] | None = None

    def named(self) -> list[str]:
        """Those that must be in the file."""
        return [name for name in (self.target, self.group, self.time, *(self.features or ())) if name is not None]

    def features_among(self, index: NameIndex) -> list[str]:
        """The features: by default all columns without another part, but for the row numbers that pandas and R add."""
        if self.trained_features is not None:
            return self._as_trained(index, self.trained_features)
        if self.features is not None:
            return list(self.features)
        path, names, taken = index.path, index.names, {index.position(name) for name in self.named()}
        features = [name for at, name in enumerate(names) if at not in taken and key_of(name) not in ("", "unnamed:0")]
        if not features:
            raise SettingError(f"{path} has no column left for the features. Name them with data.features=[A,B,...].")
        return features

    def _as_trained(self, index: NameIndex, trained: Sequence[str]) -> list[str]:
        index.check_has_trained(trained)
        places = {index.position(name) for name in trained}
        if self.features is not None:
            named = {index.position(name) for name in self.features}
            for wrong, problem in ((places - named, "lacks"), (named - places, "adds")):
                if wrong:
                    raise SettingError(
                        f"features {problem} {', '.join(repr(index.names[at]) for at in sorted(wrong))}. The model was "
                        f"trained on {', '.join(trained[:30])}, which data.features=null takes."
                    )
            return list(trained)
        known = places | {index.position(name) for name in self.named()}
        if others := [x for at, x in enumerate(index.names) if at not in known and key_of(x) not in ("", "unnamed:0")]:
            warnings.warn(
                f"{index.path}: The model was not trained on these, so they are left out: {', '.join(others[:30])}.",
                stacklevel=1,
            )
        return list(trained)


@dataclass(frozen=True)
class Rows:
    """Arrays with one entry for each row. Groups and times are ranks, and so are targets if there are `classes`."""

    names: Sequence[str]
    features: np.ndarray
    targets: np.ndarray
    classes: tuple[str, ...] | None
    groups: np.ndarray | None
    times: np.ndarray | None


def rows_of_table(table: Table, roles: Roles, has_classes: bool, decimal: str, time_format: str | None) -> Rows:
    """The rows of a CSV, TSV or JSON Lines file."""
    if roles.features is None:
        _check_unnamed(table)
    features = [_truths_as_numbers(table.column(name)) for name in roles.features_among(table.index)]
    target, way_out = table.column(roles.target), "Correct it, or choose the columns with data.features=[A,B,...]."
    numbers = read_numbers(features if has_classes else [*features, target], table.delimiter, decimal, way_out)
    (targets,), classes = read_classes([target], roles.trained_classes) if has_classes else ([numbers.pop()], None)
    for column, values in zip(features, numbers, strict=True):
        if (
            roles.features is None
            and roles.trained_features is None
            and len(values) > 2
            and (np.diff(values) == 1).all()
        ):
            warnings.warn(
                f"{table.path}: the column '{column.name}' only counts the rows, yet it is a feature. Leave it out "
                "with data.features, or name it as data.time.",
                stacklevel=1,
            )
    groups = None if roles.group is None else read_names([table.column(roles.group)])[0][0]
    times = None if roles.time is None else read_times(table.column(roles.time), table.delimiter, decimal, time_format)
    return Rows([column.name for column in features], np.stack(numbers, 1), targets, classes, groups, times)


def _check_unnamed(table: Table) -> None:
    for at in (at for at, name in enumerate(table.names) if at and not name):
        if line := next((line for line, row in zip(table.lines, table.rows, strict=True) if row[at].strip()), None):
            raise SettingError(f"{table.path}, line {line} has a value in column {at + 1}, which has no name.")


def _truths_as_numbers(column: Column) -> Column:
    if not all(tidy(cell).casefold() in _TRUTH for cell in column.cells):
        return column
    return Column(column.path, column.name, [_TRUTH[tidy(cell).casefold()] for cell in column.cells], column.lines)


def rows_of_npz(path: Path, roles: Roles, has_classes: bool) -> Rows:
    """The rows of a file from `numpy.savez`. The first axis of each array counts them."""
    try:
        with np.load(path, allow_pickle=False) as file:
            features = roles.features_among(index := NameIndex(path, file.files))
            members = {name: file.files[index.position(name)] for name in (*roles.named(), *features)}
            sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in file.zip.infolist()}
            check_fits(f"Unpacked, {path}", sum(map(sizes.__getitem__, members.values())), "Use a part of the data.")
            arrays = {name: file[member] for name, member in members.items()}
    except SettingError:
        raise
    except (MemoryError, OverflowError):
        raise SettingError(f"{path} declares an array that is larger than memory. Save it again.") from None
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        hint = "Convert arrays of objects with astype(str) or astype(float)" if "Object" in str(error) else "Save it"
        raise SettingError(f"{path} cannot be read as an .npz file. {hint} with numpy.savez.") from None
    are_features = set(features)
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise SettingError(f"{path} holds '{name}', which is no array. Choose with data.features=[A,B,...].")
    for name, array in arrays.items():
        place = f"{path}, array '{name}'"
        if not array.size or not array.ndim or len(array) != len(np.atleast_1d(arrays[roles.target])):
            raise SettingError(
                f"{place} has the shape {array.shape}, and '{roles.target}' {arrays[roles.target].shape}. Each needs "
                "one entry for each row. Choose among them with data.features=[A,B,...]."
            )
        is_name = name not in are_features and (has_classes or name != roles.target) and name != roles.time
        if array.dtype.kind not in "biuf" + "US" * is_name + "MmUS" * (name == roles.time):
            raise SettingError(f"{place} holds {array.dtype}, not numbers.")
        if array.dtype.kind in "fMm" and not (finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
            raise SettingError(f"{place} has a missing or infinite value at index {finite.argmin()}.")

    def column(name: str) -> np.ndarray:
        if arrays[name].size != len(arrays[name]):
            raise SettingError(
                f"{path}, array '{name}' needs one value for each row, not the shape {arrays[name].shape}."
            )
        return arrays[name].reshape(-1)

    targets, classes = column(roles.target), None
    if has_classes:
        targets, classes = _classes(f"{path}, array '{roles.target}'", targets, roles.trained_classes)
    groups, times = (None if name is None else column(name) for name in (roles.group, roles.time))
    if times is not None and times.dtype.kind in "US":
        cells = Column(path, str(roles.time), _as_text(times), range(1, len(times) + 1))
        times = read_times(cells, None, "point", None)
    groups, times = (None if values is None else ranks_of(values) for values in (groups, times))
    return Rows(features, _joined(path, [arrays[name] for name in features]), targets, classes, groups, times)


def _classes(place: str, labels: np.ndarray, trained: tuple[str, ...] | None) -> tuple[np.ndarray, tuple[str, ...]]:
    if labels.dtype.kind == "f":
        if (fractions := labels % 1 != 0).any():
            raise SettingError(
                f"{place} has {labels[fractions.argmax()]} at index {fractions.argmax()}, which is no class. "
                "To predict a number, set data.task=regression."
            )
        labels = labels.astype(np.int64)
    names, indices = np.unique(labels, return_inverse=True)
    classes = _as_text(names)
    if trained is not None:
        numbers = renumbered(classes, trained, lambda at, why: SettingError(f"{place}: {classes[at]!r} {why}"))
        return numbers[indices], trained
    check_classes(place, len(names), len(labels))
    _warn_of_slips(place, classes)
    return indices.astype(np.int64), tuple(classes)


def _as_text(array: np.ndarray) -> list[str]:
    """NumPy takes bytes for ASCII, where HDF5 files and the like hold UTF-8."""
    return (
        np.char.decode(array, "utf-8", "backslashreplace") if array.dtype.kind == "S" else array.astype(str)
    ).tolist()


def _warn_of_slips(place: str, classes: Sequence[str]) -> None:
    """`astype(str)` turns a missing label into a word, and keeps the spaces around one."""
    counts = Counter(map(tidy, classes))
    if odd := [name for name in classes if counts[tidy(name)] > 1 or tidy(name) in ("", "nan", "<NA>")]:
        warnings.warn(
            f"{place} has labels that are missing or differ only in spaces, and each is a class of its own: "
            f"{', '.join(map(repr, odd[:6]))}. Correct them, or remove those rows.",
            stacklevel=1,
        )


def _joined(path: Path, arrays: Sequence[np.ndarray]) -> np.ndarray:
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    if len({array.shape[2:] for array in arrays}) > 1:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise SettingError(f"{path}: features of the shapes {shapes} cannot be joined. Choose with data.features.")
    return np.concatenate(arrays, 1)
