"""A table as it stands in its file: named columns of cells, each row knowing its line."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

import pandas as pd

from bayesuq._errors import DataError


def fold(name: str) -> str:
    """A column's name without what people vary: letter case, and spaces for underscores."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names in quotes, for a message of one line."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def as_text(column: pd.Series) -> pd.Series:
    """Cells of any type as text, empty where they are missing."""
    return column.astype(str).mask(column.isna(), "").str.strip()


@dataclass
class Table:
    """Cells that have not been interpreted yet.

    Attributes:
        source: The file's name, for messages.
        cells: Text, or numbers where the format has types. The index numbers lines from 1.
        separator: What separates cells; None where rows are not lines of text.
        stored: By column, the cells that a workbook stores as numbers, among others that are text.
        given: The user's word on the spellings "decimal" and "date_order".
        usual: The spellings of the training file, for a file too short to show its own.
        shown: The spellings that some column of this file can only be read in.
        seen: The spellings that reading this file has settled; empty where columns differ.
        notes: Sentences on everything that was skipped, merged or assumed.
    """

    source: str
    cells: pd.DataFrame
    separator: str | None = None
    stored: dict[str, pd.Series] = field(default_factory=dict)
    given: dict[str, str] = field(default_factory=dict)
    usual: dict[str, str] = field(default_factory=dict)
    shown: dict[str, set[str]] = field(default_factory=dict)
    seen: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def find(self, name: str) -> str | None:
        """The column that `name` means, if there is one."""
        if name in self.cells:
            return name
        matches = [column for column in self.cells if fold(column) == fold(name)]
        if len(matches) > 1:
            raise DataError(
                f"{name!r} could mean {listing(matches)} in {self.source}; spell it exactly."
            )
        return matches[0] if matches else None

    def require(self, name: str, purpose: str) -> str:
        """The column that `name` means, or an error that says what it was needed for."""
        found = self.find(name)
        if found is not None:
            return found
        names = {fold(column): column for column in self.cells}
        close = difflib.get_close_matches(fold(name), names, 1, 0.75)
        guess = f" Did you mean {names[close[0]]!r}?" if close else ""
        raise DataError(
            f"{self.source} has no column {name!r} ({purpose}); "
            f"its columns are {listing(self.cells)}.{guess}"
        )

    def line(self, index: int) -> str:
        return f"{'line' if self.separator else 'row'} {index}"

    def fault(self, name: str, marked: pd.Series, complaint: str) -> DataError:
        """An error about the first of the `marked` cells in a column."""
        index = marked.idxmax()
        cell = self.cells.at[index, name]
        text = "" if pd.isna(cell) else str(cell)
        shown = repr(text if len(text) <= 40 else text[:40] + "...") if text else "an empty cell"
        count = int(marked.sum())
        more = f" (the first of {count})" if count > 1 else ""
        return DataError(
            f"{self.source}, {self.line(index)}, column {name!r}: {shown}{more} {complaint}"
        )

    def saw(self, spelling: str, choice: str) -> None:
        self.seen[spelling] = choice if self.seen.get(spelling, choice) == choice else ""

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)
