"""A workbook's cells, as someone who opens it would see them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from bayesuq._errors import DataError

# XlsxWriter signs its files with this, and stores 0 for a formula that it has not calculated.
_XLSXWRITER_CALCULATION = 124519


@contextmanager
def _opened(path: Path) -> Iterator[pd.ExcelFile]:
    try:
        # The warnings are about styles and drawings.
        with warnings.catch_warnings(action="ignore"), pd.ExcelFile(path, "openpyxl") as file:
            yield file
    except (DataError, ImportError, OSError, MemoryError):
        raise
    except Exception as error:  # The zip and XML readers have many kinds.
        raise DataError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx, with no "
            "password."
        ) from error


def read_sheets(path: Path) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Every sheet's stored values from cell A1 on, and the names of the sheets that are visible."""
    with _opened(path) as file:
        visible = [each.title for each in file.book.worksheets if each.sheet_state == "visible"]
        return file.parse(None, header=None, dtype=object, na_filter=False), visible


def as_shown(path: Path, name: str, cells: pd.DataFrame) -> pd.DataFrame:
    """A sheet's `cells`, with a merged cell's value in each of its rows.

    Raises:
        DataError: The sheet has formulas without results.
    """
    import openpyxl

    with _opened(path) as file:
        book, cells = openpyxl.load_workbook(path), cells.copy()
        if (formula := _uncalculated(book[name], file.book[name], cells)) is not None:
            raise DataError(
                f"{path}, sheet {name!r}: the formula in {formula.coordinate} was never "
                "calculated. Open the file in a spreadsheet program, recalculate it and save it."
            )
    for area in book[name].merged_cells.ranges:
        # Not sideways too: a title across the top would then pass for a header.
        if (value := _stored(cells, area.min_row, area.min_col)) != "":
            cells.iloc[area.min_row : area.max_row, area.min_col - 1] = value
    return cells


def _stored(cells: pd.DataFrame, row: int, column: int) -> Any:
    return cells.iat[row - 1, column - 1] if row <= len(cells) and column <= cells.shape[1] else ""


def _uncalculated(written: Any, results: Any, cells: pd.DataFrame) -> Any:
    """A formula's cell that has no result, or `None`."""
    rows = written.iter_rows(max_col=max(1, cells.shape[1]))
    formulas = [cell for row in rows for cell in row if cell.data_type == "f"]
    values = [_stored(cells, cell.row, cell.column) for cell in formulas]
    if "" in values:
        blank = formulas[values.index("")]
        # A result that is empty text is marked as text.
        return None if results.cell(blank.row, blank.column).data_type in ("s", "str") else blank
    has_zeros = getattr(written.parent.calculation, "calcId", None) == _XLSXWRITER_CALCULATION
    return formulas[0] if has_zeros and formulas and not any(values) else None
