"""A comparison's estimands in sentences, tables and figures."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from bayesuq._errors import DataError
from bayesuq._report.formatting import cell, number
from bayesuq._report.results import Results
from bayesuq._report.tables import Text, TextTable
from bayesuq.plots import forest

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

MEASURES = ("matches", "mean_error", "mean_error_floor", "sd_ratio", "sd_ratio_floor")
_MAX_ROWS = 20
_STANDINGS = {
    "yes": "matches",
    "no": "does not match",
    "undecided": "can be said neither to match nor to miss",
}


def column_of(estimand: str, measure: str) -> str:
    return f"{estimand}_{measure}"


def estimand_names(results: Results) -> list[str]:
    return list(dict.fromkeys(record["estimand"] for record in results.estimates))


def estimates_table(results: Results) -> pd.DataFrame:
    import pandas as pd

    keys = ["estimand", "method", "row"]
    columns = [*keys, "mean", "sd", "lower", "upper", "p_positive"]
    return pd.DataFrame(list(results.estimates), columns=columns).set_index(keys)


def _by_method(results: Results, name: str) -> dict[str, pd.DataFrame]:
    table = estimates_table(results).xs(name)
    return {label: table.xs(label) for label in table.index.unique("method")}


def _measures(results: Results, name: str, label: str) -> dict[str, Any]:
    row = results.on(results.tests[0]).loc[label]
    return {each: row[column_of(name, each)] for each in MEASURES if results.reference}


def _interval(table: pd.DataFrame) -> str:
    if len(table) > 1:
        return f"{len(table)} values"
    mean, lower, upper = (number(table[end].iloc[0]) for end in ("mean", "lower", "upper"))
    return f"{mean} ({lower} to {upper})"


def estimand_findings(results: Results) -> list[str]:
    """A passage for each estimand."""
    passages = []
    for name in estimand_names(results):
        sentences = []
        for label, table in _by_method(results, name).items():
            text, row = f"{label} gives {_interval(table)}", _measures(results, name, label)
            if word := row.get("matches"):
                text += f", which {_STANDINGS[word]} the reference"
                (error, noise), (ratio, spread) = cell(row, "mean_error"), cell(row, "sd_ratio")
                text += bool(noise) * (
                    f": {'at worst ' * (len(table) > 1)}its mean is off by {error} sd (floor "
                    f"{noise}), and its sd is {ratio} times as large (floor {spread})"
                )
            sentences.append(f"{text}.")
        passages.append(f"For {name}, {' '.join(sentences)}")
    return passages


def estimand_table(results: Results, name: str) -> TextTable:
    header, rows = ["Method", f"Mean ({100 * results.level:g}% interval)"], []
    header += ["Matches", "Mean error", "Sd ratio"] * bool(results.reference)
    for label, table in _by_method(results, name).items():
        row = _measures(results, name, label)
        found = [cell(row, each) for each in ("matches", "mean_error", "sd_ratio") if row]
        rows.append([Text(label), Text(_interval(table))])
        rows[-1] += [Text(text, floor and f"floor {floor}") for text, floor in found]
    return TextTable(name, "", header, rows)


def plot_estimand(results: Results, name: str | None, ax: Axes | None) -> Axes:
    names = estimand_names(results)
    if name not in names and (name is not None or not names):
        raise DataError(f"Name one of the estimands that compare was given, {names}; got {name!r}.")
    tables = _by_method(results, name := name or names[0])
    step = -(-max(map(len, tables.values())) // _MAX_ROWS)
    ax = forest({label: table.iloc[::step] for label, table in tables.items()}, ax=ax)
    ax.set_xlabel(name, parse_math=False)
    ax.set_ylabel("")
    return ax
