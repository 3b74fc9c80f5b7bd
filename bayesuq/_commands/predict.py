"""`bayesuq predict`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesuq._commands.inputs import check_output, open_table, show_notes
from bayesuq._commands.saved_fit import load_fit
from bayesuq._commands.settings import Reading
from bayesuq._commands.target import Target
from bayesuq._commands.terminal import say, warn
from bayesuq._conformal.split import conformalize
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._posterior.netcdf import writing
from bayesuq._predictive.predictive import Predictive
from bayesuq._predictive.regions import Intervals, Region
from bayesuq._tabular.columns import parse
from bayesuq._tabular.selection import complete_rows
from bayesuq._tabular.spreadsheets import for_spreadsheets
from bayesuq._tabular.table import Table, listing


def run(path: Path, reading: Reading, *, out: Path, level: float, model: str | None) -> None:
    check_output(out, (".csv", ".tsv", ".parquet"), reading.data, path)
    saved = load_fit(path, model)
    posterior, encoder = saved.posterior, saved.encoder
    if saved.target.refusal:
        raise UnsupportedModelError(saved.target.refusal)
    table = open_table(reading, [feature.name for feature in encoder.features])
    columns, missing = encoder.read(table), reading.missing or saved.missing
    rows = complete_rows(
        table,
        [columns[feature.name] for feature in encoder.inputs],
        [columns[feature.name] for feature in encoder.named.values()],
        missing,
    )
    rows = encoder.known_rows(table, columns, rows, missing)
    data = encoder.encode(table, columns, rows)
    show_notes(table)

    predictive = posterior.predict(data, units="new")
    size = len(saved.calibration.get(encoder.target_argument, ()))
    is_calibrated = size >= round(level / (1 - level), 9)
    if size and not is_calibrated:
        warn(
            f"The fit's {size} calibration rows are too few for conformal regions at --level "
            f"{level:g}, so these are credible regions, which hold only if the model is right."
        )
    if size and is_calibrated:
        # An empty cell would read as a failure to predict.
        never_empty = predictive.kind == "categorical"
        conformal = conformalize(posterior, saved.calibration, never_empty=never_empty)
        region = conformal.region(data, level)
        how = f"conformal regions, calibrated on {size:,} held-out rows"
    else:
        region, how = predictive.region(level), "credible regions"
    added = pd.DataFrame(_predictions(predictive, region, saved.target), index=rows)
    if clashes := [name for name in added if name in table.cells]:
        raise DataError(
            f"{table.source} already has {listing(clashes, 2)}, which the predictions would "
            "replace. Rename or remove such columns."
        )
    _write(_with_decimal_points(table).join(added), out)
    if posterior.diagnostics.verdict == "bad":
        reasons = " ".join(posterior.diagnostics.reasons)
        warn(f"The verdict on this fit is bad. {reasons}")
    say(f"Wrote {out}: predictions for {len(rows):,} row(s), with {100 * level:g}% {how}.")


def _predictions(predictive: Predictive, region: Region, target: Target) -> dict[str, Any]:
    if _row_shape(region):
        raise UnsupportedModelError(
            "The model observes several values in each row. Predict those from Python."
        )
    if isinstance(region, Intervals):
        columns = {
            "mean": predictive.mean,
            "sd": predictive.std,
            "lower": region.lower,
            "upper": region.upper,
        }
    else:
        probs = predictive.probs
        # A user's model may have more classes than the training rows had labels.
        codes = range(len(target.class_names), probs.shape[1])
        labels = np.array([*target.class_names, *map(str, codes)])
        ranks = np.argsort(-probs, axis=1, kind="stable")
        columns = {
            "predicted": labels[ranks[:, 0]],
            "set": np.array(
                [
                    " | ".join(labels[order[inside[order]]])
                    for order, inside in zip(ranks, region.mask, strict=True)
                ]
            ),
            **{f"probability_{label}": probs[:, code] for code, label in enumerate(labels)},
        }
    return {f"{target.name}_{name}": values for name, values in columns.items()}


def _with_decimal_points(table: Table) -> pd.DataFrame:
    """The cells to copy. Beside the predictions, a point must not mean thousands."""
    cells = table.cells.copy()
    if (table.usual | table.seen | table.given).get("decimal") in ("comma", ""):
        for name in cells:
            if cells[name].astype(str).str.contains("[0-9][.,][0-9]").any():
                with suppress(DataError):
                    column = parse(table, name, "number")
                    if not column.unit:
                        cells[name] = column.values
    return cells


def _row_shape(region: Region) -> tuple[int, ...]:
    return region.lower.shape[1:] if isinstance(region, Intervals) else region.mask.shape[1:-1]


def _write(frame: pd.DataFrame, out: Path) -> None:
    suffix = out.suffix.lower()
    with writing(out) as temporary:
        if suffix == ".parquet":
            frame.to_parquet(temporary, index=False)
        else:
            separator = "\t" if suffix == ".tsv" else ","
            for_spreadsheets(frame).to_csv(temporary, sep=separator, index=False)
