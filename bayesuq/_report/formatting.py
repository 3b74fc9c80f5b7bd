"""Numbers and tables as text, with no more digits than their errors support."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bayesuq._report.columns import COLUMNS, COMPARISON_ORDER, COSTS

if TYPE_CHECKING:
    import pandas as pd

MISSING = "\N{EN DASH}"


def number(value: float, digits: int = 3) -> str:
    """`digits` significant digits, without an exponent at everyday sizes."""
    if math.isnan(value):
        return MISSING
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def with_error(value: float, error: float) -> str:
    """`0.912 ± 0.021`: the error to two digits, and the value to the same place."""
    # An error this small is rounding, as where every interval has the same width.
    if not 1e-6 * abs(value) < error < math.inf:
        return number(value)
    if not 1e-5 <= error < 1e9:
        return f"{number(value)} ± {number(error, 1)}"
    places = max(0, 1 - math.floor(math.log10(error)))
    return f"{value:z,.{places}f} ± {error:,.{places}f}"


def seconds(value: float) -> str:
    return f"{number(value, 2)} s"


def cell(row: Mapping[str, Any], name: str) -> tuple[str, str]:
    """A column's text in one row, and its noise floor's if it has one."""
    value = row[name]
    if isinstance(value, str):
        return value, ""
    if name in COSTS:
        return number(value, 2), ""
    if name == "calibration_p":
        return "< 0.001" if value < 0.001 else number(value, 2), ""
    digits = 2 if name in ("mean_error", "relative_w1") else 3
    floor = row.get(f"{name}_floor", math.nan)
    text = with_error(value, row[f"{name}_se"]) if f"{name}_se" in row else number(value, digits)
    if math.isnan(floor) or math.isnan(value):
        return text, ""
    return text, number(floor, 3 if name.endswith(("sd_ratio", "agreement", "coverage")) else 2)


def filled(table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    """Those of `names` that have a value in some row."""
    return [name for name in names if name in table and table[name].notna().any()]


def display_table(table: pd.DataFrame) -> pd.DataFrame:
    """The main columns as text, each with its standard error and floor."""
    names = ["verdict", *(name for name in COMPARISON_ORDER if COLUMNS[name].is_main)]
    if "reference_verdict" in table and (table["reference_verdict"] != "ok").any():
        names.insert(2, "matches_predictions")
    shown = table[filled(table, names)].astype(object)
    for name in shown.columns:
        cells = [cell(row, name) for row in table.to_dict("records")]
        shown[name] = [f"{text} (floor {floor})" if floor else text for text, floor in cells]
    return shown
