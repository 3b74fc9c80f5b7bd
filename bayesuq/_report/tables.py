"""Tables as text, before they are set in HTML, Markdown or LaTeX; and those of a comparison."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from bayesuq._report.columns import COLUMNS, DISTANCES, OF_THE_FIT, explain, of_kind
from bayesuq._report.formatting import cell, filled
from bayesuq._report.results import Results

if TYPE_CHECKING:
    import pandas as pd

_LEFT_OUT = ("overconfidence", "ood_auroc", "ood_auroc_total", "interval_score", "empty_rate")
_POOLED = [
    "aurc",
    "joint_nll",
    *(name for name in COLUMNS if name.endswith("worst_group_coverage")),
]


class Text(NamedTuple):
    """A table's cell. `aside` is set smaller: a floor, or how many runs have the value."""

    text: str
    aside: str = ""
    bold: bool = False


@dataclass(frozen=True)
class TextTable:
    """The first `fixed` columns are words, and the others numbers."""

    heading: str
    caption: str
    header: list[str]
    rows: list[list[Text]]
    fixed: int = 1


def plain(header: Sequence[str], rows: Sequence[Sequence[str]], caption: str = "") -> TextTable:
    return TextTable("", caption, list(header), [[*map(Text, row)] for row in rows])


def result_tables(results: Results) -> list[TextTable]:
    heading = f"Against the reference, {results.reference}" if results.reference else "Fits"
    if results.reference and results.tests[0]:
        heading += f", on “{results.tests[0]}”"
    names = ["verdict", *of_kind("verdict", "cost", "distance")]
    tables = [_table(results.on(results.tests[0]), names, heading)]
    if "nll" not in results.table:
        return tables
    everything = results.in_units(results.table)
    if len(results.tests) == 1:
        everything = everything.droplevel("test")
    elsewhere = {*_LEFT_OUT, *_POOLED}
    scores, regions = ([n for n in of_kind(k) if n not in elsewhere] for k in ("score", "region"))
    target = results.presentation.target_name
    caption = (
        "± is one standard error over test rows. Differences are from "
        f"{results.baseline}, paired by row. "
    )
    tables += [
        _table(
            everything,
            scores,
            "Predictions" + f" of {target}" * bool(target),
            caption * bool(results.rows),
        ),
        _table(everything, regions, f"Regions at {100 * results.level:g}%"),
    ]
    if filled(everything, _POOLED):
        tables.append(_table(everything, _POOLED, "Rankings, batches and groups of rows"))
    if len(results.tests) > 1:
        names = [
            "matches_reference",
            "matches_predictions",
            *(n for n in DISTANCES if n not in OF_THE_FIT),
            "ood_auroc",
            "ood_auroc_total",
        ]
        tables.append(_table(everything, names, "Across test sets"))
    return tables


def _table(table: pd.DataFrame, names: list[str], heading: str, caption: str = "") -> TextTable:
    names, several = filled(table, names), table.index.nlevels > 1
    rows = []
    for key, row in table.to_dict("index").items():
        cells = (cell(row, name) for name in names)
        rows.append([*map(Text, key if several else [key])])
        rows[-1] += [Text(text, floor and f"floor {floor}") for text, floor in cells]
    headings = ("Own checks" if name == "verdict" else COLUMNS[name].heading for name in names)
    header = ["Method", *["Test set"] * several, *headings]
    return TextTable(heading, caption + explain(names), header, rows)
