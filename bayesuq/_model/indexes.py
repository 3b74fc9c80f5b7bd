"""What pandas indexes and columns of dates say of the rows' identity and order."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from bayesuq._errors import DataError

_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?([-/]\d\d?)?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T].*)?$")
_NUMBERED = re.compile(r"(^|^the index )(year|yr|date|month|period)$", re.I)


def is_indexed(value: Any) -> bool:
    return hasattr(value, "iloc")


def require_one_index(values: Mapping[str, Any]) -> None:
    """Refuse pandas objects of one length whose indexes differ.

    Aligning them could be as wrong as not: a table that a scaler rebuilt is numbered afresh.
    """
    first: dict[int, str] = {}
    for name, value in values.items():
        if not is_indexed(value):
            continue
        other = first.setdefault(len(value), name)
        if not value.index.equals(values[other].index):
            raise DataError(
                f"{name!r} and {other!r} have different pandas indexes, so their rows may not "
                f"match. To match by index, pass {name!r} after .reindex(...) with the other's "
                "index; to match by position, after .to_numpy()."
            )


def require_index_of(data: Any, name: str, value: Any) -> None:
    """Refuse a setting with an entry per row, such as weights, whose index is not the data's."""
    if is_indexed(value):
        require_one_index({**dict(_columns(data)), name: value})


def is_reordered(value: Any, index: Any) -> bool:
    """Whether `value` is a pandas object with the labels of `index`, in another order."""
    if index is None or not is_indexed(value) or len(value) != len(index):
        return False
    return not value.index.equals(index) and bool(value.index.isin(index).all())


def refuse_reordered(y: Any, index: Any) -> None:
    """Refuse outcomes whose pandas index shows them to be the predicted rows in another order."""
    if is_reordered(y, index):
        raise DataError(
            "y has the pandas index of the predicted rows in another order. To match by index, "
            "pass it after .reindex(...) with theirs; to match by position, after .to_numpy()."
        )


def index_of(data: Any, size: int) -> Any:
    """The pandas index of the data's columns of this length, or `None`."""
    columns = (column for _, column in _columns(data) if is_indexed(column))
    return next((column.index for column in columns if len(column) == size), None)


def _columns(data: Any) -> Iterator[tuple[str, Any]]:
    """Every column of a table, a dict, or the tables and dicts in it."""
    for name, value in data.items() if hasattr(data, "items") else ():
        if isinstance(value, Mapping) or hasattr(value, "columns"):
            yield from _columns(value)
        elif isinstance(value, list) or getattr(value, "ndim", 0) == 1:
            yield str(name), value


class Dates(NamedTuple):
    """The dates of some rows, in ISO form.

    Attributes:
        disorder: Words on where the dates go back in time; empty if they do not.
    """

    name: str
    first: str
    last: str
    disorder: str = ""


def read_dates(data: Any) -> Dates | None:
    """The data's dates, from an index or any column: the first that is in order, if one is."""
    columns = dict(_columns(data))
    indexes = {len(each): each.index for each in columns.values() if is_indexed(each)}
    for index in indexes.values():
        for level in map(index.get_level_values, range(index.nlevels)):
            columns.setdefault(f"the index {level.name or ''}".strip(), level)
    found = [
        _described(name, moments, columns)
        for name, column in columns.items()
        for moments in _readings(name, column)
        if len(moments) == 1 or moments.min() < moments.max()
    ]
    return min(found, key=lambda dates: bool(dates.disorder), default=None)


def _readings(name: str, column: Any) -> Iterator[Any]:
    """A column as moments, in each way that it can be read: text may put the day first or not."""
    if len(column) and _NUMBERED.search(name) and np.asarray(column).dtype.kind in "iuf":
        yield from _numbered_dates(np.asarray(column, float))
    if not len(column) or getattr(getattr(column, "dtype", None), "kind", "O") not in "MOUT":
        return
    first = next(iter(column))
    is_text = isinstance(first, str) and _DATE.match(first)
    if not (is_text or hasattr(first, "year") or isinstance(first, np.datetime64)):
        return
    import pandas as pd

    index = pd.Index(np.asarray(column))
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    for day_first in (False, True) if is_text and not first.strip()[:4].isdigit() else (False,):
        with suppress(ValueError, TypeError):
            yield pd.to_datetime(index, format="mixed", dayfirst=day_first, utc=True)


def _numbered_dates(numbers: np.ndarray) -> Iterator[Any]:
    """Years, which may have fractions; or dates written as 20240131, or months as 202401."""
    import pandas as pd

    if ((numbers >= 1000) & (numbers < 3000)).all():
        days = (numbers - 1970) * 365.2425 + 1
        yield pd.to_datetime(days.astype("datetime64[D]").astype("datetime64[s]"), utc=True)
    for digits, form in ((6, "%Y%m"), (8, "%Y%m%d")):
        if ((numbers >= 10 ** (digits - 1)) & (numbers < 10**digits)).all():
            with suppress(ValueError):
                yield pd.to_datetime(numbers.astype(int).astype(str), format=form, utc=True)


def _described(name: str, moments: Any, columns: Mapping[str, Any]) -> Dates:
    rows = np.flatnonzero(moments.notna())
    back = rows[1:][np.diff(moments.asi8[rows]) < 0]
    ends = moments[rows[0]].isoformat(), moments[rows[-1]].isoformat()
    others = (column for column in columns.values() if len(column) == len(moments))
    if not len(back) or any(_starts_series(column, back) for column in others):
        return Dates(name, *ends)
    if len(back) == len(rows) - 1:
        return Dates(name, *ends, "run from newest to oldest")
    return Dates(name, *ends, f"go back in time at row {back[0]} (counting from 0)")


def _starts_series(column: Any, rows: np.ndarray) -> bool:
    """Whether a column labels several series, one after another, that start at all these rows."""
    import pandas as pd

    with suppress(TypeError, ValueError):
        codes = pd.factorize(np.asarray(column))[0]
        steps = np.diff(codes)
        return bool((steps >= 0).all() and steps[rows - 1].all() and 2 * codes[-1] < len(codes) - 1)
    return False
