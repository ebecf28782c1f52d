"""Reads CSV and its kin: any usual delimiter, with titles above the header and empty rows anywhere."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qgrad.errors import SettingError, choices
from qgrad.tasks.readers.table import Table, key_of, tidy

_DELIMITERS = "\t;,|"
_TOP_LINES = 200


class _Header(NamedTuple):
    line: int
    """0 if the file has none."""
    delimiter: str
    names: list[str]


def read_delimited(path: Path, text: str, wanted: Sequence[str], columns: Sequence[str] | None) -> Table:
    """The rows under the line that names the `wanted` columns, or all rows if `columns` stands in for that line."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    top = text.split("\n", _TOP_LINES)[:_TOP_LINES]
    header = _find_header(path, top, wanted) if columns is None else _given_header(path, top, columns)
    body = text.split("\n", header.line)[header.line :]
    if header.delimiter == "\t" and '"' in text:
        return _tabs_with_quotes(path, "".join(body), header)
    return _table(path, "".join(body), header, quoted=True)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = [tidy(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(path: Path, top: Sequence[str], wanted: Sequence[str]) -> _Header:
    lines = [
        _Header(number, delimiter, _cells(line, delimiter))
        for number, line in enumerate(top, 1)
        for delimiter in _DELIMITERS
    ]
    keys = set(map(key_of, wanted))
    found = [line for line in lines if keys <= set(map(key_of, line.names))]
    if found:
        # A title may mention the columns too, but the header is the widest such line.
        return max(found, key=lambda line: len(line.names))
    line, _, names = max(lines, key=lambda line: (len(keys & set(map(key_of, line.names))), len(line.names)))
    present = set(map(key_of, names))
    name = next(name for name in wanted if key_of(name) not in present)
    raise SettingError(
        f"{path} has no column '{name}', if line {line} is its header. {choices(name, (n[:30] for n in names if n))} "
        "If the file has no header, name its columns with data.columns=[A,B,...]."
    )


def _given_header(path: Path, top: Sequence[str], columns: Sequence[str]) -> _Header:
    def fits(delimiter: str) -> int:
        return sum(len(_cells(line, delimiter)) == len(columns) for line in top)

    return _Header(0, max(_DELIMITERS, key=fits), list(columns))


def _records(path: Path, body: str, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record, with the line on which it begins."""
    reader = csv.reader(
        io.StringIO(body),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise SettingError(
            f'{path}, line {line}: a cell begins with " and does not end with it ({error}). Put the whole cell in '
            "quotes, and double those inside it."
        ) from None


def _table(path: Path, body: str, header: _Header, quoted: bool) -> Table:
    rows, lines, width = [], [], len(header.names)
    keys = list(map(key_of, header.names))
    for line, cells in _records(path, body, header, quoted):
        if not "".join(cells).strip():
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            hint = f" A cell with {header.delimiter!r} in it must be in quotes." if len(cells) > width else ""
            raise SettingError(
                f"{path}, line {line} has {len(cells)} cell{'s' * (len(cells) > 1)}, but there are {width} columns: "
                f"{', '.join(header.names)[:200]}.{hint or ' Complete the line or remove it.'}"
            )
        if _repeats(cells, keys):  # files that were joined, each with its header
            continue
        rows.append(cells[:width])
        lines.append(line)
    return Table(path, header.names, rows, lines, header.delimiter)


def _repeats(cells: Sequence[str], keys: Sequence[str]) -> bool:
    return all(key_of(cell[:200]) == key for cell, key in zip(cells, keys, strict=False))


def _tabs_with_quotes(path: Path, body: str, header: _Header) -> Table:
    """Spreadsheets quote the cells of a TSV file. Most other programs do not, and a quote is then just a character."""
    literal = None
    with suppress(SettingError):
        literal = _table(path, body, header, quoted=False)
    try:
        table = _table(path, body, header, quoted=True)
    except SettingError:
        if literal is None:
            raise
        return literal
    if literal is not None and literal.lines != table.lines:
        swallowed = next(a for a, b in itertools.zip_longest(literal.lines, table.lines) if a != b)
        raise SettingError(
            f"{path}, line {swallowed} may be a row, or part of a cell whose quote opens above it. Save the file as "
            "CSV or JSON Lines."
        )
    return table
