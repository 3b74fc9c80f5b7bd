"""From a file, or the name of a bundled data set, to a `Table`."""

import csv
import io
import statistics
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from bayesuq._errors import DataError
from bayesuq._tabular.table import Table, as_text, fold, listing
from bayesuq._tabular.workbooks import as_shown, read_sheets

# Each of scikit-learn's bundled data sets, and the name that its target gets.
BUNDLED = {
    "breast_cancer": "diagnosis",
    "diabetes": "progression",
    "digits": "digit",
    "iris": "species",
    "wine": "cultivar",
}
_WORKBOOKS = {".xlsx", ".xlsm"}
_OTHER_WORKBOOKS = {".xls", ".xlsb", ".ods", ".numbers"}
# The comma comes last: it alone also occurs inside numbers.
_SEPARATORS = "\t;|,"
_ROWS_TO_INSPECT = 60

Row = tuple[int, list[str]]


def read_table(
    source: str, expected: Collection[str], *, encoding: str = "utf-8", sheet: str | None = None
) -> Table:
    """Read CSV, TSV, Excel or Parquet, or a bundled data set where no file has that name.

    Args:
        source: A path, or a key of `BUNDLED`.
        expected: Names that the header should hold. They tell it from a title above it.
        encoding: The encoding of a text file.
        sheet: The name of a workbook's sheet, or its number from 1.
    """
    path, wanted = Path(source), {fold(name) for name in expected}
    if sheet is not None and path.suffix.lower() not in _WORKBOOKS | _OTHER_WORKBOOKS:
        raise DataError(f"--sheet is for .xlsx workbooks, and {source} is not one. Drop it.")
    if is_bundled(source):
        return _read_bundled(source)
    if not path.exists():
        raise DataError(
            f"There is no file {source!r}. Give a CSV, TSV, Excel or Parquet file, "
            f"or a bundled data set: {', '.join(BUNDLED)}."
        )
    if path.suffix.lower() in _OTHER_WORKBOOKS:
        raise DataError(f"{source} is a workbook of another kind. Save it as .xlsx or CSV UTF-8.")
    if path.suffix.lower() in _WORKBOOKS:
        table = _read_workbook(path, wanted, sheet)
    elif path.suffix.lower() in {".parquet", ".pq"}:
        table = _read_parquet(path)
    else:
        table = _read_text(path, wanted, encoding)
    if table.cells.empty:
        raise DataError(f"{source} has a header but no rows of data.")
    return table


def is_bundled(source: str) -> bool:
    return source in BUNDLED and not Path(source).is_file()


def _read_bundled(name: str) -> Table:
    from sklearn import datasets

    options = {"scaled": False} if name == "diabetes" else {}
    bunch = getattr(datasets, f"load_{name}")(as_frame=True, **options)
    target = bunch.target
    if "target_names" in bunch:
        target = pd.Series(bunch.target_names[target], dtype=str)
    return _from_frame(name, bunch.data.assign(**{BUNDLED[name]: target}))


def _read_parquet(path: Path) -> Table:
    import pyarrow

    try:
        frame = pd.read_parquet(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as Parquet: {error}") from error
    return _from_frame(str(path), frame.reset_index() if any(frame.index.names) else frame)


def _from_frame(source: str, frame: pd.DataFrame) -> Table:
    """Keep numbers; everything else goes the way of a text file's cells."""
    frame = frame.set_axis(range(1, len(frame) + 1))
    names = _tidy_names(source, [str(name) for name in frame])
    cells = {
        name: column if column.dtype.kind in "iuf" else as_text(column)
        for name, (_, column) in zip(names, frame.items(), strict=True)
    }
    return Table(source, pd.DataFrame(cells))


def _read_workbook(path: Path, expected: set[str], sheet: str | None) -> Table:
    sheets, visible = read_sheets(path)
    visible = visible or list(sheets)
    rows = {name: _sheet_rows(sheets[name]) for name in visible}
    if sheet is None:

        def fitness(name: str) -> tuple[int, ...]:
            if not (top := rows[name][:_ROWS_TO_INSPECT]):
                return ()
            # A sheet that describes the columns has their names too, but below its own header.
            start = _find_header(top, expected)
            return _matches(top[start][1], expected), start == _find_header(top, set())

        name = max(rows, key=fitness)
    else:
        numbered = {str(number): name for number, name in enumerate(visible, 1)}
        name = (numbered | {fold(name): name for name in sheets}).get(fold(sheet), "")
        if not name:
            raise DataError(f"{path} has no sheet {sheet!r}; its sheets are {listing(sheets)}.")
    shown = as_shown(path, name, sheets[name])
    table = _from_rows(f"{path}, sheet {name!r}", _sheet_rows(shown), expected, None)
    if sheet is None and sum(map(bool, rows.values())) > 1:
        table.note(f"Read the sheet {name!r} of {listing(visible)}; --sheet chooses another.")
    # A cell that is stored as a number has no spelling to settle.
    for position, column in enumerate(table.cells):
        cells = shown.iloc[table.cells.index - 1, position].set_axis(table.cells.index)
        stored = pd.to_numeric(cells[cells.map(_is_number).astype(bool)].dropna())
        if len(stored) == (table.cells[column] != "").sum() > 0:
            table.cells[column] = stored
        elif len(stored):
            table.stored[column] = stored.astype(float)
    return table


def _sheet_rows(frame: pd.DataFrame) -> list[Row]:
    # pandas reads an error, such as #DIV/0!, as NaN.
    rows = (
        ["#N/A" if cell != cell else str(cell).strip() for cell in cells]
        for cells in frame.itertuples(index=False, name=None)
    )
    return [(number, cells) for number, cells in enumerate(rows, 1) if any(cells)]


def _is_number(cell: Any) -> bool:
    return isinstance(cell, int | float) and not isinstance(cell, bool)


def _read_text(path: Path, expected: set[str], encoding: str) -> Table:
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise DataError(
            f"{path} is not {encoding} text. Save it as CSV UTF-8, or name its encoding, such as "
            "--encoding cp1252 or --encoding utf-16."
        ) from error
    except LookupError as error:
        raise DataError(f"--encoding {encoding!r} is unknown; try cp1252 or utf-16.") from error

    separator = max(_SEPARATORS, key=lambda mark: _fitness(text, mark, expected))
    try:
        rows = list(_rows(text, separator))
    except csv.Error as error:
        raise DataError(f"{path}, {error}. Look there for a quotation mark left open.") from error
    return _from_rows(str(path), rows, expected, separator)


def _from_rows(source: str, rows: list[Row], expected: set[str], separator: str | None) -> Table:
    if not rows:
        raise DataError(f"{source} is empty.")
    start = _find_header(rows[:_ROWS_TO_INSPECT], expected)
    header_line, header = rows[start]
    width = max(position for position, name in enumerate(header, 1) if name)
    end = _find_footer(rows, start, width)
    body = rows[start + 1 : end]
    if not body:
        raise DataError(f"{source} has a header but no rows of data.")
    for line, cells in body:
        if separator is None and any(cells[width:]):
            raise DataError(
                f"{source}, row {line}: {max(cells[width:], key=len)[:40]!r} stands to the right "
                f"of the header in row {header_line}. Remove it, or give its column a name."
            )
        if separator and (len(cells) < width or any(cells[width:])):
            raise DataError(
                f"{source}, line {line}: {separator.join(cells)[:40]!r} has {len(cells)} cell(s), "
                f"but the header on line {header_line} has {width}. Remove or complete that line; "
                f"a cell that holds {separator!r} needs double quotes around it."
            )
    frame = pd.DataFrame(
        [cells[:width] for _, cells in body],
        index=[line for line, _ in body],
        columns=_tidy_names(source, header[:width]),
        dtype=str,
    )
    table = Table(source, frame, separator)
    if start:
        table.note(
            f"Took {table.line(header_line)} as the header and skipped what stands above it."
        )
    if end < len(rows):
        table.note(f"Took {table.line(rows[end][0])} for the start of a footer, and skipped that.")
    return table


def _rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that hold anything, each with the line on which it starts."""
    lines = io.StringIO(text)
    ended = False

    def feed() -> Iterator[str]:
        nonlocal ended
        yield from lines
        ended = True

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            # The reader runs past the last line only from inside quotes, having swallowed rows.
            if ended:
                raise csv.Error("a quoted cell never ends")
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from error


def _fitness(text: str, separator: str, expected: set[str]) -> tuple[float, ...]:
    """How well a separator explains the top of a file: by names found, then by even rows."""
    rows: list[Row] = []
    with suppress(csv.Error):  # Judge by the rows before a fault; the full reading reports it.
        rows.extend(islice(_rows(text[:2_000_000], separator), _ROWS_TO_INSPECT))
    if not rows:
        return ()
    start = _find_header(rows, expected)
    header = rows[start][1]
    even = statistics.mean(len(cells) == len(header) for _, cells in rows[start:])
    return _matches(header, expected), len(header) > 1, even


def _matches(cells: list[str], expected: set[str]) -> int:
    return len(expected.intersection(map(fold, cells)))


def _find_header(rows: list[Row], expected: set[str]) -> int:
    """The first row with the most expected names that is not sparse, as titles are."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = statistics.median_high(filled)
    return max(
        range(len(rows)),
        key=lambda index: (_matches(rows[index][1], expected), filled[index] > usual / 2, -index),
    )


def _find_footer(rows: list[Row], header: int, width: int) -> int:
    """Where the rows end. Lone cells of text after the last empty row are notes, as on a source."""
    if width <= 2:  # In so narrow a table, a lone cell may well be a row.
        return len(rows)
    for index in range(len(rows) - 1, header + 1, -1):
        line, (first, *others) = rows[index]
        if any(others) or not any(map(str.isalpha, first)):
            break
        if line > rows[index - 1][0] + 1:
            return index
    return len(rows)


def _tidy_names(source: str, header: list[str]) -> list[str]:
    names = [" ".join(unicodedata.normalize("NFC", name).split()) for name in header]
    # pandas calls a column without a name the same, so files that it has rewritten agree.
    names = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise DataError(
            f"{source} has more than one column named {listing(repeated)}. "
            "The first row must be a header that gives each column its own name."
        )
    return names
