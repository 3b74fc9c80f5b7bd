"""Which columns and rows of a table take part, with a note or an error for each that does not."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress

import numpy as np
import pandas as pd

from bayesuq._errors import DataError
from bayesuq._tabular.columns import Column, parse
from bayesuq._tabular.table import Table, fold

MAX_CATEGORIES = 1_000
MAX_CLASSES = 200

_IDENTIFIER = re.compile(r"(.*[ .-])?(id|uuid|guid)|index|idx|row( ?(number|no\.?))?|rownames|#")
_SUMMARY = re.compile(r"(grand |sub ?)?totals?|sum|average|mean")


def input_columns(table: Table, names: Iterable[str], categorical: Collection[str]) -> list[Column]:
    """Those of `names` that can explain a target: not empty, constant or an identifier."""
    columns = []
    for name in names:
        spaced = fold(re.sub(r"(?<=[a-z])I(?=[dD]$)", " I", name))
        named_as_identifier = bool(_IDENTIFIER.fullmatch(spaced)) or spaced == "unnamed: 0"
        column = parse(table, name, "text" if named_as_identifier or name in categorical else None)
        # A decimal fraction is a measurement, whatever its column is called.
        guessed = named_as_identifier and name not in categorical
        if guessed and column.values.str.fullmatch(r"-?[0-9]*[.,][0-9]+", na=False).mean() > 0.5:
            column = parse(table, name)
        known = column.values.dropna()
        distinct = known.nunique()
        if distinct == 0:
            table.note(f"Left out {name!r}: it is empty.")
        elif distinct == 1 and len(known) == len(column.values):
            table.note(f"Left out {name!r}: it is the same in every row.")
        elif column.kind == "text" and name not in categorical and _is_mostly_distinct(known):
            table.note(
                f"Left out {name!r}: with {distinct} different values, such as "
                f"{known.iloc[0][:30]!r}, it looks like an identifier or free text."
            )
        else:
            _check_input(table, column)
            columns.append(column)
    return columns


def _is_mostly_distinct(labels: pd.Series) -> bool:
    return labels.nunique() > max(len(labels) / 2, 2)


def _check_input(table: Table, column: Column) -> None:
    distinct = column.values.nunique()
    if column.kind == "text" and distinct > MAX_CATEGORIES:
        raise DataError(
            f"{column.name!r} has {distinct:,} categories; the limit is {MAX_CATEGORIES:,}. Leave "
            "it out with --ignore, or give it to a hierarchical --model as an argument of its name."
        )
    counting = np.arange(len(column.values))
    if column.kind == "number" and any((column.values == counting + n).all() for n in (0, 1)):
        table.note(f"{column.name!r} counts the rows. If it is no input, pass it to --ignore.")


def check_target(column: Column) -> None:
    """Refuse a target from which nothing can be learnt."""
    known = column.values.dropna()
    distinct = known.nunique()
    name = f"The target {column.name!r}"
    if column.kind == "date":
        raise DataError(f"{name} holds dates. Turn them into a number, such as days elapsed.")
    if distinct < 2:
        raise DataError(f"{name} has {distinct} distinct value(s); there is nothing to predict.")
    if column.kind == "text" and distinct > MAX_CLASSES:
        raise DataError(
            f"{name} has {distinct:,} classes, such as {known.iloc[0][:30]!r}; the limit is "
            f"{MAX_CLASSES}. Merge rare classes, or choose another --target."
        )
    if column.kind == "text" and _is_mostly_distinct(known):
        raise DataError(
            f"{name} has {distinct} classes, such as {known.iloc[0][:30]!r}, in {len(known)} rows: "
            "too few rows to learn them. Choose another --target, or write it as plain numbers."
        )


def refuse_totals(table: Table, columns: Iterable[Column]) -> None:
    """Refuse a spreadsheet's row of totals, which would pass for one extreme observation."""
    if len(table.cells) < 6:
        return
    last = table.cells.index[-1]
    remedy = "Remove that row; if it is data, move it up."
    for name, cell in table.cells.loc[last].items():
        summary = isinstance(cell, str) and _SUMMARY.fullmatch(fold(cell).rstrip(":"))
        if summary and (table.cells[name] == cell).sum() == 1:
            raise table.fault(name, table.cells[name] == cell, f"marks a summary. {remedy}")
    for column in columns:
        if column.kind == "number":
            above, total = column.values.iloc[:-1].dropna(), column.values[last]
            plausible = (above != 0).sum() >= 5 and abs(total) > above.abs().max()
            if plausible and np.isclose(total, above.sum(), rtol=1e-4, atol=0):
                marked = pd.Series([True], index=[last])
                raise table.fault(column.name, marked, f"is the sum of the rows above. {remedy}")


def refuse_unsorted_dates(table: Table, names: Iterable[str]) -> None:
    """Refuse a series whose dates, in the columns `names`, show that it is out of order."""
    faults = []
    for name in names:
        with suppress(DataError):  # The model may never read this column.
            column = parse(table, name)
            days = column.values.dropna()
            if column.kind != "date" or days.nunique() < 2:
                continue
            # Dates that repeat may start again, for each series of a panel.
            falls, rises = days.diff() < 0, days.diff() > 0
            if not falls.any() or (not days.is_unique and falls.sum() < rises.sum()):
                return
            complaint = (
                "is earlier than the date above it, and the model reads its rows as a series. "
                "Sort them from oldest to newest, or --ignore this column if it is not their time."
            )
            faults.append(table.fault(name, falls, complaint))
    if faults:
        raise faults[0]


def complete_rows(
    table: Table, fillable: Collection[Column], required: Collection[Column], missing: str
) -> pd.Index:
    """The rows that can be used under the policy `missing`: "refuse", "drop" or "fill"."""
    lost = pd.Series(False, table.cells.index)
    for column in [*required, *fillable]:
        gaps = column.values.isna()
        if not gaps.any():
            continue
        if missing == "refuse":
            remedy = "Complete it, or pass --missing drop to leave such rows out"
            if column in fillable:
                remedy += ", or --missing fill to keep them; or --ignore the column when fitting"
            raise table.fault(column.name, gaps, f"is a missing value. {remedy}.")
        if missing == "fill" and column in fillable:
            filler = "a category of their own" if column.kind == "text" else "the training mean"
            table.note(f"Filled {gaps.sum()} missing value(s) of {column.name!r} with {filler}.")
        else:
            lost |= gaps
            table.note(
                f"Left out {gaps.sum()} row(s) with no {column.name!r}, "
                f"from {table.line(gaps.idxmax())} on."
            )
    if lost.all():
        raise DataError(
            f"Every row of {table.source} has a missing value. Pass --missing fill, or fit "
            "without the emptiest columns by --ignore."
        )
    return lost.index[~lost]
