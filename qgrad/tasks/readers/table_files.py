"""Reads a table from a file of any supported kind."""

from collections.abc import Sequence
from pathlib import Path

from qgrad.errors import SettingError
from qgrad.tasks.readers.decoding import read_text
from qgrad.tasks.readers.delimited import read_delimited
from qgrad.tasks.readers.json_records import is_json, read_records
from qgrad.tasks.readers.table import Table, key_of

_SUMMARIES = frozenset({"total", "totals", "grandtotal", "sum", "average", "mean"})


def read_table(
    path: Path, wanted: Sequence[str], columns: Sequence[str] | None, encoding: str | None, whole: bool = False
) -> Table:
    """A table with at least one row, and at least the `wanted` columns.

    Args:
        columns: The names of all columns, if the file has no header.
        whole: The other columns are needed too.
    """
    text = read_text(path, encoding)
    if not text.strip():
        raise SettingError(f"{path} is empty.")
    if not is_json(path, text):
        table = read_delimited(path, text, wanted, columns)
    elif columns is None:
        table = read_records(path, text, wanted, whole)
    else:
        raise SettingError(f"columns is for a CSV or TSV file without a header, and {path} is JSON.")
    if not table.rows:
        raise SettingError(f"{path} has no rows.")
    _check_last_row(table)
    return table


def _check_last_row(table: Table) -> None:
    """A spreadsheet's row of totals would pass for an example."""
    at, first = next(((at, cell) for at, cell in enumerate(table.rows[-1]) if cell.strip()), (0, ""))
    is_summary = table.delimiter is not None and key_of(first).rstrip(":") in _SUMMARIES
    if is_summary and sum(row[at] == first for row in table.rows) == 1:
        raise SettingError(
            f"{table.path}, line {table.lines[-1]} begins with {first!r}, like a summary of the other rows. Remove it, "
            "or move it up if it is an example."
        )
