"""Plots for an applied paper: intervals, curves with bands, survival and binary calibration."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bayesuq._errors import DataError
from bayesuq.plots._style import BAND, GUIDE, PLAIN, legend, name_axes, panels, series, styles

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_INTERVALS = 100
_NUM_TIMES = 60
# A longer legend would hide some of the curves.
_MAX_INSIDE = 3


def _text(label: Any) -> str:
    parts = label if isinstance(label, tuple) else (label,)
    return ", ".join(f"{part:.4g}" if isinstance(part, float) else str(part) for part in parts)


def _tables(given: Any) -> dict[str, Any]:
    tables = {k: getattr(item, "table", item) for k, item in series("tables", given).items()}
    for table in tables.values():
        if not {"mean", "lower", "upper"} <= set(getattr(table, "columns", ())):
            raise DataError("Pass posterior.summary() or an Estimate, or {label: either}.")
    return tables


def forest(tables: Any, *, ax: Axes | None = None) -> Axes:
    """Each row's mean and interval, from the top down.

    Args:
        tables: From `Posterior.summary`, an `Estimate`, or `{label: either}`.
        ax: Where to draw.

    Examples:
        >>> ax = bq.plots.forest(posterior.summary())
    """
    found = _tables(tables)
    rows = list(dict.fromkeys(row for table in found.values() for row in table.index))
    if any(table.index.has_duplicates for table in found.values()):
        raise DataError("Some rows share a label. Pass their tables apart, as {label: table}.")
    if len(rows) > _MAX_INTERVALS:
        raise DataError(
            f"{len(rows):,} rows are too many to read. Choose some with sites= or .loc."
        )
    is_new, (ax,) = ax is None, panels(ax, 1)
    if is_new:
        figure: Any = ax.figure
        figure.set_size_inches(5.6, 1.1 + len(rows) * (0.16 + 0.1 * len(found)))
    entries = []
    for number, (label, style) in enumerate(styles(found).items()):
        table, offset = found[label], 0.7 * ((number + 0.5) / len(found) - 0.5)
        places = np.array([rows.index(row) for row in table.index]) + offset
        ax.hlines(places, table["lower"], table["upper"], style.color, linewidth=1.5)
        (dots,) = ax.plot(table["mean"], places, style.marker, color=style.color, markersize=4)
        entries.append((dots, label))
    name = getattr(next(iter(series("tables", tables).values())), "name", None)
    name = name if isinstance(name, str) else "Mean and interval"
    null = float(name.startswith(("Ratio", "Odds ratio")))
    if ax.get_xlim()[0] < null < ax.get_xlim()[1]:
        ax.axvline(null, color=GUIDE, linewidth=0.8, linestyle="--", zorder=0)
    ax.set_yticks(range(len(rows)), ["" if row == name else _text(row) for row in rows], **PLAIN)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    levels = next(iter(found.values())).index.names
    name_axes(ax, name, ", ".join(str(each) for each in levels if each not in (None, "parameter")))
    legend(ax, entries, beside=True)
    return ax


def estimate(estimates: Any, *, ax: Axes | None = None) -> Axes:
    """An estimate against its first input with three numbers or more, with a band; else `forest`.

    Args:
        estimates: An `Estimate`, or `{label: Estimate}`. Other index levels get a curve each.
        ax: Where to draw.

    Examples:
        >>> ax = bq.plots.estimate(classifier.slope("x", at={"x": np.linspace(-2, 2, 9)}))
    """
    tables = _tables(estimates)
    index = next(iter(tables.values())).index
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    numeric = [
        place
        for place, level in enumerate(levels)
        if level.dtype.kind in "iuf" and level.nunique() > 2 and level.name != "class"
    ]
    if not numeric:
        return forest(estimates, ax=ax)
    along, curves = numeric[0], dict[str, Any]()
    others = [place for place in range(index.nlevels) if place != along]
    for label, table in tables.items():
        keys = [table.index.get_level_values(place) for place in others]
        for key, part in table.groupby(keys, sort=False, observed=True) if keys else [((), table)]:
            words = [f"{index.names[p]} = {_text(v)}" for p, v in zip(others, key, strict=True)]
            curves[", ".join(filter(None, [label, *words]))] = part.sort_index(level=along)
    (ax,) = panels(ax, 1)
    entries = []
    for label, style in styles(curves).items():
        part = curves[label]
        x = part.index.get_level_values(along)
        ax.fill_between(x, part["lower"], part["upper"], color=style.color, alpha=0.2, linewidth=0)
        entries.append((ax.plot(x, part["mean"], **style.line())[0], label))
    name = getattr(next(iter(series("estimates", estimates).values())), "name", "")
    name_axes(ax, str(index.names[along]), name.replace(", ", ",\n", 1))
    legend(ax, entries, beside=len(entries) > _MAX_INSIDE)
    return ax


def survival(
    predictive: Any, y: Any = None, *, by: Any = None, times: Any = None, ax: Axes | None = None
) -> Axes:
    """The rows' mean survival curve; beside it, the data's Kaplan-Meier curve and its 95% band.

    Args:
        predictive: Of the time to an event, (rows,).
        y: From `posterior.observed`, which knows the censored rows.
        by: (rows,) labels, for a pair of curves in each group.
        times: Where to evaluate the curves. By default from 0 to the last time in `y`.
        ax: Where to draw.

    Examples:
        >>> ax = bq.plots.survival(posterior.predict(test), posterior.observed(test))
    """
    from matplotlib.lines import Line2D
    from scipy import stats

    from bayesuq._families.censoring import bounds_of, is_missing

    low, high = predictive.quantile([0.01, 0.95]) if y is None else bounds_of(y)
    labels = np.full(low.shape, "") if by is None else np.asarray(by)
    known = np.ones(low.shape, bool) if y is None else ~is_missing(y)
    if y is not None and (known & (low < high) & np.isfinite(high)).any():
        raise DataError("Kaplan-Meier curves take exact and right-censored times. Leave y out.")
    if times is None:
        end = np.median(high) if y is None else low[known].max()
        times = np.linspace(min(0, low[known].min()), end, _NUM_TIMES)
    times = np.asarray(times, float)
    size = len(predictive.cdf(0.0))
    if not low.shape == labels.shape == (size,) or times.ndim != 1:
        raise DataError(f"y and by must hold one value for each of {size} rows, and times a list.")
    alive = 1 - predictive.cdf(np.broadcast_to(times[:, None], (len(times), size)))
    (ax,) = panels(ax, 1)
    groups = {_text(label): known & (labels == label) for label in np.unique(labels[known])}
    entries = []
    for label, style in styles(groups).items():
        rows = groups[label]
        (line,) = ax.plot(times, alive.reshape(-1, size)[:, rows].mean(axis=1), **style.line())
        entries.append((line, label or "model"))
        if y is not None:
            sample = stats.CensoredData.right_censored(low[rows], np.isinf(high[rows]))
            curve = stats.ecdf(sample).sf
            x = np.append(min(times.min(), curve.quantiles[0]), curve.quantiles)
            shares = np.append(1, curve.probabilities)
            with warnings.catch_warnings(action="ignore"):  # The band has no width at 0 and 1.
                least, most = (np.append(1, end.probabilities) for end in _ends(curve))
            ax.fill_between(x, least, most, step="post", color=style.color, alpha=0.15, linewidth=0)
            ax.step(x, shares, where="post", color=style.color, linewidth=0.7)
    ax.set(xlim=(times.min(), times.max()), ylim=(0, 1.03))
    name_axes(ax, "Time", "Share surviving")
    if y is not None:
        entries.append((Line2D([], [], color=GUIDE, linewidth=0.7), "Kaplan-Meier, 95% band"))
    legend(ax, entries)
    return ax


def _ends(curve: Any) -> tuple[Any, Any]:
    interval = curve.confidence_interval(0.95)
    return interval.low, interval.high


def calibration(probs: Any, y: ArrayLike, *, bins: int = 10, ax: Axes | None = None) -> Axes:
    """The share of ones against their predicted probability, in bins of equally many rows.

    Grey bars show where a calibrated model's share falls about 95% of the time.

    Args:
        probs: A binary `Predictive`, or (rows,) probabilities of a one.
        y: (rows,) zeros and ones. Masked rows are left out.
        bins: How many, at most. Equal probabilities share a bin.
        ax: Where to draw.

    Examples:
        >>> ax = bq.plots.calibration(classifier.predict(test), test["label"])
    """
    from scipy import stats

    given, known = np.asarray(getattr(probs, "probs", probs), float), ~np.ma.getmaskarray(y)
    given = given[:, 1] if given.shape[1:] == (2,) else given
    if given.shape != known.shape or not ((given >= 0) & (given <= 1)).all():
        raise DataError("probs must hold a probability for each y. For classes, use reliability.")
    given, outcomes = given[known], np.ma.getdata(y)[known]
    if not np.isin(outcomes, (0, 1)).all() or not isinstance(bins, int) or bins < 1:
        raise DataError("y must hold zeros and ones, from posterior.observed, and bins a count.")
    edges = np.quantile(given, np.arange(1, bins) / bins)
    codes = np.unique(np.searchsorted(edges, given), return_inverse=True)[1]
    counts = np.bincount(codes)
    expected, found = (np.bincount(codes, each) / counts for each in (given, outcomes * 1.0))
    low, high = (end / counts for end in stats.binom.interval(0.95, counts, expected))
    (ax,) = panels(ax, 1)
    ax.axline((0, 0), slope=1, color=GUIDE, linewidth=0.8, linestyle="--")
    bars = ax.vlines(expected, low, high, BAND, linewidth=6, zorder=0)
    (dots,) = ax.plot(expected, found, "o", color=styles([""])[""].color, markersize=4)
    name_axes(ax, "Predicted probability", "Observed share")
    legend(ax, [(dots, "data"), (bars, "95% if calibrated")])
    return ax
