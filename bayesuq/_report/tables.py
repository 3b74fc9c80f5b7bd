"""The tables of the report and of a comparison's HTML repr."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bayesuq._report.formatting import cell, filled
from bayesuq._report.judging import TOLERANCES
from bayesuq._report.results import Results

if TYPE_CHECKING:
    import pandas as pd

_OVERVIEW = {
    "verdict": "Own checks",
    "matches_reference": "Matches",
    "seconds": "Seconds",
    "mean_error": "Mean error",
    "sd_ratio": "Sd ratio",
    "predictive_w1": "Predictive W1",
    "relative_w1": "W1 in sds",
    "agreement": "Agreement",
    "total_variation": "Total variation",
}
_SCORES = {
    "nll": "NLL",
    "nll_diff": "NLL difference",
    "rmse": "RMSE",
    "crps": "CRPS",
    "accuracy": "Accuracy",
    "brier": "Brier",
    "ece": "ECE",
    "calibration_p": "Calibration p",
}
_SHIFT = {
    **{
        name: _OVERVIEW[name]
        for name in ("matches_reference", "relative_w1", "agreement", "total_variation")
    },
    "ood_auroc": "OOD AUROC",
}
_REGIONS = {
    "coverage": "Credible coverage",
    "region_size": "Credible size",
    "conformal_coverage": "Conformal coverage",
    "conformal_region_size": "Conformal size",
    "conformal_empty_rate": "Empty conformal sets",
}
_MEANINGS = {
    "mean_error": "Mean error is the largest gap between two posterior means, in the reference's "
    f"sds (tolerance {TOLERANCES['mean_error']}).",
    "sd_ratio": "Sd ratio is the ratio of posterior sds that is furthest from 1 (tolerance: a "
    f"factor of {TOLERANCES['sd_ratio']}).",
    "relative_w1": "W1 is the mean Wasserstein distance between the predictions for a test row, in "
    "the target's units and in the reference's predictive sds "
    f"(tolerance {TOLERANCES['relative_w1']}).",
    "total_variation": "Agreement is the share of test rows with the same top class; total "
    f"variation is between class probabilities (tolerance {TOLERANCES['total_variation']}).",
    "matches_reference": "A floor is what an exact method with as many draws would show. A method "
    "matches if every distance and its floor are within tolerance, and does not if one is past it "
    "by more than two floors.",
}


@dataclass(frozen=True)
class Table:
    """Text to be set as a table. Each cell is its text and its floor's."""

    header: list[str]
    rows: list[tuple[str, list[tuple[str, str]]]]
    heading: str = ""
    caption: str = ""


def result_tables(results: Results) -> list[Table]:
    first = results.on(results.tests[0])
    caption = " ".join(_MEANINGS[name] for name in filled(first, list(_MEANINGS)))
    heading = f"Against the reference, {results.reference}" if results.reference else "Fits"
    if results.reference and results.tests[0]:
        heading += f", on “{results.tests[0]}”"
    tables = [_table(first, _OVERVIEW, heading, caption)]
    if not results.rows:
        return tables
    everything = results.in_units(results.table)
    if len(results.tests) == 1:
        everything = everything.droplevel("test")
    target = results.presentation.target_name
    caption = (
        "± is one standard error over test rows. NLL is in nats per row; lower is better. Its "
        f"difference is from {baseline(results)}, paired by row. A small p is evidence against "
        "calibration."
    )
    if "ece" in everything:
        caption += " ECE's floor is that of a perfectly calibrated forecaster on as many rows."
    tables.append(
        _table(everything, _SCORES, "Predictions" + f" of {target}" * bool(target), caption)
    )
    sizes = "the number of labels in a set" if "ece" in everything else "an interval's width"
    heading = f"Regions at {100 * results.level:g}%"
    tables.append(_table(everything, _REGIONS, heading, f"Size is {sizes}."))
    if len(results.tests) > 1:
        caption = (
            "OOD AUROC is how well epistemic uncertainty tells a set's rows from those of "
            f"“{results.tests[0]}”; 0.5 is chance."
        )
        tables.append(_table(everything, _SHIFT, "Across test sets", caption))
    return tables


def baseline(results: Results) -> str | None:
    """Whom differences are taken from: the reference if it was scored, else the first that was."""
    return next((label for label, _ in results.rows), None)


def plain(header: Sequence[str], rows: Sequence[Sequence[str]], caption: str = "") -> Table:
    cells = [(row[0], [(text, "") for text in row[1:]]) for row in rows]
    return Table(list(header), cells, caption=caption)


def _table(table: pd.DataFrame, columns: dict[str, str], heading: str, caption: str) -> Table:
    names = filled(table, list(columns))
    several = table.index.nlevels > 1
    rows = []
    for key, row in table.to_dict("index").items():
        cells = [cell(row, name) for name in names]
        rows.append((key[0], [(key[1], ""), *cells]) if several else (key, cells))
    header = ["Method", *["Test set"] * several, *(columns[name] for name in names)]
    return Table(header, rows, heading, caption)
