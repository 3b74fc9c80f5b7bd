"""A column as numbers, dates or labels, however they are spelt, or else a message."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from bayesuq._tabular.labels import MISSING, read_labels
from bayesuq._tabular.table import Table, as_text

Kind = Literal["number", "date", "text"]

# Among labels these are answers in their own right.
_MISSING_NUMBER = MISSING | {"none", "missing", ".", "-", "--", "\u2013", "\u2014"}

_EXPONENT = r"(?:[eE][+-]?[0-9]+)?"
_APOSTROPHE = "\u2019"  # Swiss files put it between thousands.
_NUMBER = {
    style: rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '{_APOSTROPHE}][0-9]{{3}})+)"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"
    for style, mark, group in [("point", ".", ","), ("comma", ",", ".")]
}
_CURRENCY = "[$\u20ac\u00a3\u00a5\u20b9]"
_MEASURE = (
    rf"{_CURRENCY}|\u00b0[CF]?|[km]?g|[kcm]m|c?m[23]|lbs?|ft|mph|km/h|years?|days?|EUR|USD|CHF"
)
_WITH_UNIT = (
    rf"^(?P<sign>[+-]?)(?P<before>{_CURRENCY}?) ?(?P<digits>[+-]?[0-9.,' \u2019]*[0-9]{_EXPONENT})"
    rf"(?P<after> ?(?:%|{_CURRENCY}|\u00b0[CF]?)| [^\W\d][\w/]{{0,5}}|[kcm]?[gm]|)$"
)

_TIME = r"(?:,?[ T][0-9]{1,2}:[0-9]{2}.*)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}\.?"
_DAY = r"[0-9]{1,2}(?:st|nd|rd|th|\.)?"
_YEAR = r"(?:[0-9]{4}|[0-9]{2})"
_YEAR_LAST = rf"([0-9]{{1,2}})[-/.] ?([0-9]{{1,2}})[-/.] ?({_YEAR})({_TIME})"
_DATE = (
    rf"(?:{_YEAR_LAST}|(?:[0-9]{{4}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}|[0-9]{{4}}-[01][0-9]"
    rf"|{_DAY}[ -]{_MONTH},?[ -]{_YEAR}|{_MONTH}[ -](?:{_DAY},? )?[0-9]{{4}}){_TIME})"
)

_REMEDY = "Correct it, or pass --categorical or --ignore with the column's name."


@dataclass(frozen=True, eq=False)
class Column:
    """A column's meaning.

    Attributes:
        values: Floats (dates as days since 1970) or labels, NaN where missing, indexed by line.
        unit: What stood beside every number, such as "$" or "kg".
    """

    name: str
    kind: Kind
    values: pd.Series
    unit: str = ""

    @property
    def is_whole(self) -> bool:
        return self.kind == "number" and bool((self.values.dropna() % 1 == 0).all())


def parse(table: Table, name: str, kind: Kind | None = None) -> Column:
    """Read a column as `kind`, or as whatever most of its cells are."""
    cells = table.cells[name]
    if cells.dtype.kind in "iuf":
        if kind == "date":
            raise table.fault(name, cells.notna(), "is not a date. Write it like 2024-01-31.")
        if kind == "text":
            return Column(name, "text", read_labels(table, name, as_text(cells)))
        return _finite(table, Column(name, "number", cells.astype(float)))
    if kind == "text":
        return Column(name, "text", read_labels(table, name, cells))

    text = _tidy(cells)
    remedy = _REMEDY if kind is None else f"Correct it: the fit took this column as {kind}s."
    if kind != "date":
        digits, units = _split_units(text)
        fits = {style: digits.str.fullmatch(pattern) for style, pattern in _NUMBER.items()}
        numeric = fits["point"] | fits["comma"]
        # Under several units these are labels, such as "1 year" and "6 months".
        labelled = units[numeric].nunique() > 1 and 2 * text.nunique() <= len(text)
        labelled = labelled and (units[numeric] != "").mean() > 0.5
        if kind == "number" or (numeric.mean() > 0.5 and not labelled):
            if not numeric.all():
                raise table.fault(name, ~numeric, f"is not a number. {remedy}")
            values = _numbers(table, name, digits, fits).reindex(cells.index)
            return _finite(table, Column(name, "number", values, _unit(table, name, units)))
    dated = text.str.fullmatch(_DATE)
    if kind == "date" or dated.mean() > 0.5:
        days = _days(table, name, text[dated]).reindex(text.index)
        if days.isna().any():
            raise table.fault(name, days.isna(), f"is not a date such as 2024-01-31. {remedy}")
        return Column(name, "date", days.reindex(cells.index))
    return Column(name, "text", read_labels(table, name, cells))


def _tidy(cells: pd.Series) -> pd.Series:
    """The cells that are not missing, with full-width digits and odd spaces made plain."""
    text = cells[~cells.str.lower().isin(_MISSING_NUMBER)]
    if not text.str.contains(r"[^\x00-\x7f]").any():
        return text
    # Normalising would turn ten squared into 102.
    text = text.str.replace("([0-9])([\u00b2\u00b3\u00b9\u2070-\u2079])", r"\1^\2", regex=True)
    return text.str.normalize("NFKC").str.replace("\u2212", "-")


def _finite(table: Table, column: Column) -> Column:
    # Squares of anything larger overflow.
    infinite = column.values.abs() > 1e150
    if infinite.any():
        raise table.fault(column.name, infinite, "is infinite or too large. Correct or empty it.")
    return column


def _split_units(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    digits, units = text.copy(), pd.Series("", index=text.index)
    odd = text[~text.str.fullmatch(r"[-+0-9.,eE]*") & text.str.contains("[0-9]")]
    parts = odd.astype(object).str.extract(_WITH_UNIT).dropna()
    if len(parts):
        digits[parts.index] = parts["sign"] + parts["digits"]
        units[parts.index] = (parts["before"] + parts["after"]).str.strip()
    return digits, units


def _unit(table: Table, name: str, units: pd.Series) -> str:
    if units.empty:
        return ""
    usual = units[units != ""].mode().get(0, "")
    # A bare number among amounts of money is money; beside "5%" or "5 k" it could be anything.
    bare_is_same = units[units != ""].str.fullmatch(_CURRENCY).all()
    odd = units != units.mode()[0]
    if odd.any() and not (bare_is_same and units[units != ""].nunique() == 1):
        raise table.fault(name, odd, f"is not in the unit of the other cells. {_REMEDY}")
    return usual


def require_unit(table: Table, column: Column, fitted: str) -> None:
    """Refuse a new file's column that is not shown to be in the unit of the training file's."""
    if column.unit == fitted or column.values.isna().all():
        return
    # A bare number may stand for 70 kg, but 0.25 could be 25% or 0.25%, and 5 k is 5 or 5000.
    if not (column.unit and fitted) and re.fullmatch(_MEASURE, column.unit or fitted):
        only = "the training file" if fitted else table.source
        table.note(
            f"Only {only} gives {column.name!r} in {column.unit or fitted}; took both to be so."
        )
        return
    wanted = f"in {fitted}" if fitted else "a bare number"
    raise table.fault(
        column.name,
        column.values.notna(),
        f"is not {wanted}, as the fit is. Write the column as the training file does.",
    )


def _numbers(table: Table, name: str, digits: pd.Series, fits: dict[str, pd.Series]) -> pd.Series:
    stored = table.stored.get(name, pd.Series(dtype=float))
    digits = digits.drop(stored.index)
    fits = {style: fit[digits.index] for style, fit in fits.items()}
    shown = [style for style, other in _pairs(fits) if (fits[style] & ~fits[other]).any()]
    marked = digits.str.contains("[.,]").astype(bool)
    if not marked.any():
        style = "point"
    elif "decimal" in table.given or shown:
        style = table.given.get("decimal") or max(shown, key=lambda style: fits[style].sum())
        if not fits[style].all():
            raise table.fault(
                name,
                ~fits[style],
                f"is not a number with a decimal {style}. Write the whole column one way, and "
                "check --decimal if you gave it.",
            )
    else:
        is_plain = table.separator in (",", None) and _is_plain(digits, stored)
        style = _settle(table, "decimal", "point" if is_plain else None) or ""
        if not style:
            raise table.fault(
                name,
                marked,
                "could have a decimal mark or a thousands separator. "
                "Say which mark is the decimal one with --decimal point or --decimal comma.",
            )
    if marked.any():
        table.saw("decimal", style)
    grouping = "[, '\u2019]" if style == "point" else "[. '\u2019]"
    values = digits.str.replace(grouping, "", regex=True).str.replace(",", ".").astype(float)
    return pd.concat([values, stored]) if len(stored) else values


def _is_plain(digits: pd.Series, stored: pd.Series) -> bool:
    """Whether cells such as 1.088 look as a program writes decimals, and not as thousands do."""
    if digits.str.contains(",").any():
        return False
    values = pd.to_numeric(digits, errors="coerce").abs()
    marked = digits.str.contains(".", regex=False)
    whole = np.array([*values[~marked], *stored[stored % 1 == 0].abs()])
    whole = whole[whole > 0]
    # Whatever writes 933 without decimals does not write 12.500 with them.
    is_padded = digits[marked].str.endswith("0").any()
    return not len(whole) or not (is_padded or np.median(whole) > 5 * values[marked].median())


def _pairs(fits: dict[str, pd.Series]) -> list[tuple[str, str]]:
    first, second = fits
    return [(first, second), (second, first)]


def _decimal_marks(text: pd.Series) -> set[str]:
    digits, _ = _split_units(text)
    fits = {style: digits.str.fullmatch(pattern) for style, pattern in _NUMBER.items()}
    return {style for style, other in _pairs(fits) if fits[style].all() and not fits[other].all()}


def _date_orders(text: pd.Series) -> set[str]:
    parts = text[text.str.fullmatch(_YEAR_LAST)].str.extract(_YEAR_LAST)
    orders = ["day-first", "month-first"]
    return {order for part, order in enumerate(orders) if (parts[part].astype(int) > 12).any()}


def _settle(table: Table, spelling: str, default: str | None = None) -> str | None:
    """The spelling that the file's columns agree on; else the training file's, or `default`."""
    if spelling not in table.shown:
        evidence = _decimal_marks if spelling == "decimal" else _date_orders
        texts = (
            _tidy(cells.drop(table.stored.get(name, cells[:0]).index))
            for name, cells in table.cells.items()
            if cells.dtype.kind not in "iuf"
        )
        table.shown[spelling] = set().union(*map(evidence, texts))
    shown, usual = table.shown[spelling], table.usual.get(spelling)
    option = f"--{spelling.replace('_', '-')}"
    if len(shown) == 1:
        (found,) = shown
        if found == "comma":
            table.note(f"Took {option} {found} for all of {table.source}, as some columns show.")
        return found
    if shown or usual in (None, default):
        return None if shown else default
    # A file that is written another way says nothing of this one.
    if not usual or (default and table.usual.get("separator") != str(table.separator)):
        return None
    table.note(
        f"{table.source} can be read two ways; took {option} {usual}, as in the training file."
    )
    return usual


def _days(table: Table, name: str, text: pd.Series) -> pd.Series:
    """Days since 1970, NaN for a date that does not exist. Times with no zone count as UTC."""
    parts = text[text.str.fullmatch(_YEAR_LAST)].str.extract(_YEAR_LAST).fillna("")
    if len(parts):
        first, second, year, time = (parts[position] for position in range(4))
        shown = _date_orders(text)
        order = table.given.get("date_order") or (min(shown) if shown else None)
        order = order or _settle(table, "date_order")
        differ = first.astype(int) != second.astype(int)
        if order is None and differ.any():
            raise table.fault(
                name,
                differ,
                "could have the day or the month first. "
                "Say which with --date-order day-first or --date-order month-first.",
            )
        if order:
            table.saw("date_order", order)
        short = year.str.len() == 2
        if short.any():
            year = year.mask(short, np.where(year >= "69", "19", "20") + year)
            years = np.unique(year.astype(int))
            # Births from 45 to 99 would be torn into 1969 to 1999 and 2045 to 2068.
            if np.diff(years).max(initial=0) > 100 - np.ptp(years):
                complaint = "could lie in either century. Write the years with four digits."
                raise table.fault(name, short & (year == year[short].max()), complaint)
            table.note(f"Read the two-digit years of {name!r} as 1969 to 2068.")
        day, month = (first, second) if order == "day-first" else (second, first)
        text = text.copy()
        text[parts.index] = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + time
    # The lenient parser would swap an impossible month with the day.
    text = text.mask(text.str.match(r"[0-9]{4}[-/.](?:1[3-9]|[2-9][0-9])"))
    moments = pd.to_datetime(text, format="mixed", utc=True, errors="coerce")
    return (moments - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1)
