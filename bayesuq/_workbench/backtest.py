"""`backtest`: forecasts from many origins, scored by horizon."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._errors import BayesuqError, DataError, InferenceWarning
from bayesuq._families.censoring import is_missing
from bayesuq._methods.base import Method
from bayesuq._methods.problem import bind_checked
from bayesuq._methods.registry import resolve_method
from bayesuq._model.arguments import Model
from bayesuq._model.source import read_source
from bayesuq._predictive.regions import check_level
from bayesuq._progress import bar, showing
from bayesuq._queries.matching import target_rows
from bayesuq._queries.outcomes import observed
from bayesuq._report.results import influence
from bayesuq._seeds import derive_key
from bayesuq._workbench.executors import as_finished, check_executor
from bayesuq._workbench.folds import verdict_notes
from bayesuq._workbench.lagged_inputs import refuse_leaks
from bayesuq._workbench.origins import Forecaster
from bayesuq._workbench.scores import pooled, score, scored_rows
from bayesuq.plots._forecast import fan_chart

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_COLUMNS = ("nll", "rmse", "crps", "accuracy", "brier", "coverage", "region_size", "interval_score")
_ORIGINS_PER_TASK = 10
_ENTRIES = "entries"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Backtest:
    """How well a model forecast its own series. Made by `backtest`.

    Attributes:
        table: A pandas DataFrame with a row per horizon, from 1: the number of `origins` scored,
            and means over them as in `compare`, such as `nll`, `crps`, `coverage` and
            `region_size`. Each `*_se` allows for the dependence between origins.
        forecasts: The same scores for each (origin, horizon), with the fit's `verdict`. An origin
            is the number of rows that were known.
        notes: Sentences on fits that were not `"ok"`, and on scores that are left out.

    Examples:
        >>> result = bq.backtest(model, train, "map", start=150, horizon=2, every=10)
        >>> result.table["origins"].tolist()
        [5, 5]
    """

    table: pd.DataFrame
    forecasts: pd.DataFrame
    notes: tuple[str, ...]
    _draw: Any = field(compare=False)

    def plot(self, *, entry: int = 0, ax: Axes | None = None) -> Axes:
        """A fan chart: the series, with forecasts that do not overlap. `entry` is for a panel."""
        return self._draw(entry=entry, ax=ax)

    def __repr__(self) -> str:
        return "\n".join([self.table.round(3).to_string(), *(f"- {note}" for note in self.notes)])


def backtest(
    model: Model,
    series: Any,
    method: str | Method = "nuts",
    *,
    start: int,
    horizon: int = 1,
    every: int = 1,
    level: float = 0.9,
    window: int | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    target: str | None = None,
    rows: str | Sequence[str] | None = None,
    dtype: Any = None,
    network: bool | None = None,
    progress: bool | None = None,
) -> Backtest:
    """Fit the rows before each origin, forecast those after it, and score by horizon.

    Origins share their compiled code, unless the model has a latent for each step or computes a
    statistic of the rows. A `window` keeps the clock: `arange(len(y))` counts from the first row.

    Args:
        model: A NumPyro model that `Posterior.forecast` can continue.
        series: Its arguments by name, or a DataFrame, with the rows in order of time. Arguments
            other than the target are taken as known in advance.
        method: A method's name, or its settings.
        start: How many rows the first fit sees. The last origin leaves `horizon` rows to score.
        horizon: How many rows to forecast from each origin.
        every: The number of rows from one origin to the next.
        level: Of the credible regions.
        window: Fit only so many rows before each origin; by default, all.
        seed: The same seed gives the same result, whatever the executor.
        executor: Runs the fits: any `concurrent.futures` executor, or a Dask client's.
        target: As in `fit`.
        rows: As in `fit`.
        dtype: As in `fit`.
        network: As in `fit`.
        progress: As in `fit`.

    Warns:
        InferenceWarning: Some fit's verdict is `"bad"`.

    Examples:
        >>> def walk(y):
        ...     drift = numpyro.sample("drift", dist.Normal(0, 10))
        ...     numpyro.sample("obs", dist.Normal(y[:-1] + drift, 1), obs=y[1:])
        >>> result = bq.backtest(walk, {"y": np.arange(12.0)}, "map", start=8, horizon=2)
        >>> result.table["region_size"].round().tolist()
        [3.0, 5.0]
    """
    method = resolve_method(method)
    check_level(level)
    derive_key(seed)
    check_executor(executor)
    counts = {"start": start, "horizon": horizon, "every": every}
    for name, value in (counts | ({} if window is None else {"window": window})).items():
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
            raise DataError(f"{name} must be a whole number of rows, at least 1; got {value!r}.")
    source = read_source(model, series, target=target, rows=rows, dtype=dtype, network=network)
    whole = bind_checked(source)
    size, y = target_rows(whole).size, observed(whole, None)
    least = max(size - len(y) + 1, window or 0)
    if not least <= start <= size - horizon:
        raise DataError(
            f"start must leave {least} row(s) to fit and {horizon} to forecast, in a series of "
            f"{size}; got {start}."
        )
    refuse_leaks(whole, y, horizon)
    forecaster = Forecaster(source, whole, y, method, start, horizon, window, seed)
    origins = range(start, size - horizon + 1, every)
    # The fan shows no forecasts that overlap, and its quantiles cost as much as a small fit.
    drawn = origins[:: -(-horizon // every)]
    step = 1 if executor is None else _ORIGINS_PER_TASK
    tasks = (origins[at : at + step] for at in range(0, len(origins), step))
    found: dict[int, _Forecast] = {}
    with showing(progress, method.name), bar("origins", len(origins)) as advance:
        jobs = ((task, partial(_score_origins, forecaster, task, level, drawn)) for task in tasks)
        for task, result in as_finished(jobs, executor):
            found.update(zip(task, result(), strict=True))
            advance(len(task))
    found = dict(sorted(found.items()))
    notes = verdict_notes([each.diagnostics for each in found.values()], "fits")
    if any(each.diagnostics.verdict == "bad" for each in found.values()):
        warnings.warn(f"Do not trust this backtest. {notes[0]}", InferenceWarning, stacklevel=2)
    forecasts, is_censored = _forecasts(found, horizon)
    notes += ["Some outcomes are censored, so RMSE, CRPS and coverage are left out."] * is_censored
    bands = {origin: each.bands for origin, each in found.items() if each.bands is not None}
    table = _by_horizon(forecasts, every)
    if "rmse" in forecasts:
        forecasts["rmse"] **= 0.5
    return Backtest(
        table=table,
        forecasts=forecasts.drop(columns=_ENTRIES),
        notes=tuple(notes),
        _draw=partial(fan_chart, y, size - len(y), bands, level),
    )


class _Forecast(NamedTuple):
    """`scores` are (horizon,), NaN where the outcome is missing; `bands` are for the fan."""

    scores: dict[str, np.ndarray]
    bands: np.ndarray | None
    diagnostics: Diagnostics


def _score_origins(
    forecaster: Forecaster, origins: range, level: float, drawn: range
) -> list[_Forecast]:
    found = []
    for origin in origins:
        y, columns = forecaster.outcomes(origin), {}
        try:
            predictive, diagnostics = forecaster.forecast(origin)
            shares = 0.5 + np.array([-1, -0.5, 0, 0.5, 1]) * level / 2
            bands = predictive.quantile(shares) if origin in drawn else None
            if scored_rows(y).any():
                scores = score(predictive, y, level, int(derive_key(forecaster.seed, origin)[0]))
                for name in (name for name in _COLUMNS if name in scores.rows):
                    columns[name] = np.full(len(y), np.nan)
                    columns[name][scores.keep] = scores.rows[name]
                columns[_ENTRIES] = (~is_missing(y)).reshape(len(y), -1).sum(axis=1)
        except BayesuqError as error:
            raise type(error)(f"With the first {origin} rows known: {error}") from error
        found.append(_Forecast(columns, bands, diagnostics))
    return found


def _forecasts(found: dict[int, _Forecast], horizon: int) -> tuple[pd.DataFrame, bool]:
    """A row per forecast, and whether columns that only some origins have were dropped."""
    import pandas as pd

    frames = {
        origin: pd.DataFrame(
            {"verdict": each.diagnostics.verdict, **each.scores}, range(1, horizon + 1)
        )
        for origin, each in found.items()
    }
    forecasts = pd.concat(frames, names=["origin", "horizon"])
    if "nll" not in forecasts:
        raise DataError("Every outcome after start is missing, so there is nothing to score.")
    scored = [each.scores for each in found.values() if each.scores]
    partial_columns = [n for n in forecasts.columns[1:] if not all(n in each for each in scored)]
    forecasts = forecasts.drop(columns=partial_columns)
    return forecasts, "coverage" not in forecasts


def _by_horizon(forecasts: pd.DataFrame, every: int) -> pd.DataFrame:
    import pandas as pd

    table: dict[int, dict[str, float]] = {}
    for horizon, own in forecasts.drop(columns="verdict").groupby("horizon"):
        own = own[own["nll"].notna()]
        row: dict[str, float] = {"origins": len(own)}
        table[horizon] = row
        for name in own.columns.drop(_ENTRIES) if len(own) else ():
            values = influence(name, pooled(name, own[name].to_numpy(), own[_ENTRIES].to_numpy()))
            row |= {name: values.mean(), f"{name}_se": serial_error(values, (horizon - 1) // every)}
    return pd.DataFrame.from_dict(table, "index").rename_axis("horizon")


def serial_error(values: np.ndarray, overlap: int) -> float:
    """The standard error of a mean of (origins,) values in order (Newey and West 1987).

    Each forecast shares its shocks with the `overlap` before it, and may depend on more.
    """
    count = len(values)
    lags = max(int(count ** (1 / 3)), 3 * overlap)
    if count < 2 or not np.isfinite(values).all():
        return np.nan
    if lags > count / 2:
        # Too few to measure the dependence, so forecasts that overlap count as one.
        return float(values.std(ddof=1) * np.sqrt(min(1, (overlap + 1) / count)))
    sums = np.convolve(values - values.mean(), np.ones(lags + 1))
    # Taking out the mean takes out a share of the variance that grows with the lags.
    share = (lags + 1) / count
    return float(np.sqrt(sums @ sums / (lags + 1) / (1 - share + share**2 / 3)) / count)
