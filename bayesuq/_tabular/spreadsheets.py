"""Text that stays text when a spreadsheet opens it."""

import re
from typing import Any

import pandas as pd

# What a spreadsheet would run: a cell that starts like a formula, and is no mere number.
_FORMULA = re.compile(r"(?![+-][0-9.,' ]*(?:[eE][+-]?[0-9]+)?%?$)[=+@\t\r-]")


def for_spreadsheets(frame: pd.DataFrame) -> pd.DataFrame:
    """A frame in which no cell or heading would run as a formula."""
    safe = frame.apply(lambda cells: cells if cells.dtype.kind in "iuf" else cells.map(_as_text))
    return safe.rename(columns=_as_text)


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
