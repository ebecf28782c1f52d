"""Reads a column of times. Only their order matters."""

import warnings

import numpy as np

from qgrad.errors import SettingError
from qgrad.tasks.readers.numerals import is_number, read_numbers
from qgrad.tasks.readers.table import Column, tidy


def read_times(column: Column, delimiter: str | None, decimal: str, time_format: str | None) -> np.ndarray:
    """The rank of each cell: a number, or a date with or without a time of day. Equal times have one rank."""
    import pandas as pd

    if time_format is None and is_number(column.cells[0]):
        return ranks_of(read_numbers([column], delimiter, decimal)[0])
    cells, readings = list(map(tidy, column.cells)), {}
    for form in [time_format] if time_format else _formats_like(cells[0]):
        try:
            readings[form] = pd.to_datetime(cells, format=form, errors="coerce", utc=True)
        except ValueError as error:
            raise SettingError(f"time_format={form} cannot be used ({error}).") from None
    orders = {
        form: ranks_of(times.tz_localize(None).to_numpy()) for form, times in readings.items() if not times.hasnans
    }
    if not orders:
        row, form = max((int(times.isna().argmax()), form) for form, times in readings.items())
        column.check_present(row)
        raise column.error(row, f"is not a time of the form {form}. Write all alike, or set data.time_format.")
    (form, order), *others = orders.items()
    for other, ranks in others:
        if (ranks != order).any():
            row = int((readings[form] != readings[other]).argmax())
            raise column.error(row, f"may be {form} or {other}. Choose with \"data.time_format='{form}'\".")
    return order


def ranks_of(times: np.ndarray) -> np.ndarray:
    """0 for the earliest, 1 for the next, and so on."""
    return np.unique(times, return_inverse=True)[1]


def _formats_like(cell: str) -> list[str]:
    from pandas.tseries.api import guess_datetime_format

    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(cell, dayfirst=first) or "" for first in (True, False)]
    # Nobody writes the year, then the day, then the month.
    forms = [form for form in guesses if form and not (form.startswith("%Y") and form.find("%d") < form.find("%m"))]
    if not forms or forms[0].startswith("%Y-"):
        return ["ISO8601"]
    return list(dict.fromkeys(forms))
