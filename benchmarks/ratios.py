"""How many times the best peer's effective draws per CPU second bayesuq gives."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

MAX_MEAN_ERROR, MAX_SD_FACTOR = 0.25, 1.25
_COLUMNS = ["model", "contestant", "settings", "call", "status", "ess", "cpu_seconds"]
_ERRORS = ["mean_error", "sd_factor"]


def against_best_peer(runs: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """A table for each kind of `call`, and then the runs that were wrong or did not finish.

    A peer counts with whichever of its `settings` did best on each model, among its right runs.
    If bayesuq has no right run on some model, there is no mean to state.
    """
    runs = runs.reindex(columns=[*_COLUMNS, *_ERRORS]).fillna({"settings": ""})
    right = (runs["mean_error"] <= MAX_MEAN_ERROR) & (runs["sd_factor"] <= MAX_SD_FACTOR)
    runs["rate"] = (runs["ess"] / runs["cpu_seconds"]).where(right, 0.0)
    for call, rows in runs.groupby("call", sort=False):
        # A wrong seed gave no effective draws.
        means = rows.groupby(["model", "contestant", "settings"])["rate"].mean()
        rates = means.groupby(["model", "contestant"]).max().unstack().replace(0, np.nan)
        rates = rates.reindex(index=runs["model"].unique(), columns=runs["contestant"].unique())
        peers = rates.drop(columns="bayesuq").dropna(how="all")
        ratios = rates["bayesuq"][peers.index] / peers.max(axis=1)
        shown = rates.dropna(axis=1, how="all").assign(best=peers.idxmax(axis=1), ratio=ratios)
        shown.loc["geometric mean", "ratio"] = np.exp(np.log(ratios).mean(skipna=False))
        yield shown.rename_axis(f"ESS per CPU second, {call}")
    if not right.all():
        yield runs[~right].set_index("model")[[*_COLUMNS[1:5], *_ERRORS]]
