"""Plots of calibration and coverage, each with the band that chance alone would fill."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bayesuq import metrics
from bayesuq._errors import DataError
from bayesuq.metrics import _inputs
from bayesuq.metrics._calibration import Binning
from bayesuq.metrics._significance import pit_values
from bayesuq.plots._style import BAND, GUIDE, legend, name_axes, panels, series, styles

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHANCE = "95% band if calibrated"


def reliability(
    probs: Any,
    labels: ArrayLike,
    *,
    bins: int = 10,
    binning: Binning = "equal_width",
    ax: Axes | None = None,
) -> Axes:
    """A top-label reliability diagram with its consistency band. Marker area follows bin counts.

    Args:
        probs: (rows, classes) probabilities or a categorical `Predictive`, or `{label: either}`.
        labels: (rows,) from 0.
        bins: As in `metrics.ece`.
        binning: As in `metrics.ece`.
        ax: Where to draw.

    Examples:
        >>> ax = bq.plots.reliability(classifier.predict(test), test["label"])
    """
    curves = {
        label: metrics.reliability_curve(
            getattr(item, "probs", item), labels, bins=bins, binning=binning
        )
        for label, item in series("probs", probs).items()
    }
    (ax,) = panels(ax, 1)
    ax.axline((0, 0), slope=1, color=GUIDE, linewidth=0.8, linestyle="--")
    entries: list[tuple[Any, str]] = []
    for label, style in styles(curves).items():
        curve = curves[label]
        # Grey bands would merge into one, which would excuse a curve outside its own.
        shade: dict[str, Any] = {"color": BAND, "linewidth": 2}
        if len(curves) > 1:
            shade = {"facecolor": (style.color, 0.08), "edgecolor": style.color, "linestyle": ":"}
        band = ax.fill_between(curve.confidence, curve.lower, curve.upper, zorder=0, **shade)
        (line,) = ax.plot(curve.confidence, curve.accuracy, **style.line())
        area = 12 + 70 * curve.count / curve.count.max()
        points = ax.scatter(
            curve.confidence, curve.accuracy, area, style.color, marker=style.marker, zorder=3
        )
        entries.append(((line, points), label))
    lowest = min(curve.confidence.min() for curve in curves.values())
    ax.set(xlim=(min(lowest, 0.5) - 0.03, 1.03), ylim=(-0.04, 1.04))
    name_axes(ax, "Confidence", "Accuracy")
    legend(ax, [*entries, (band, _CHANCE)])
    return ax


def pit(values: Any, y: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """The ECDF of PIT values minus the uniform's, with a simultaneous 95% band.

    Above zero on the left and below it on the right means too narrow; the reverse, too wide; all
    on one side, a bias.

    Args:
        values: (rows,) PIT values, or a `Predictive` if `y` is given; or `{label: either}`.
        y: (rows,) outcomes. Counts and censored rows get the randomised PIT.
        ax: Where to draw.

    Examples:
        >>> ax = bq.plots.pit(posterior.predict(test), test["y"])
    """
    from scipy.stats import kstwo

    ordered = {
        label: np.sort(pit_values(item if y is None else _transform(item, y)))
        for label, item in series("values", values).items()
    }
    _inputs.require_same_shape(**{label: item.shape for label, item in ordered.items()})
    rows = len(next(iter(ordered.values())))
    (ax,) = panels(ax, 1)
    grid = np.linspace(0, 1, 401)
    reach = kstwo.ppf(0.95, rows)
    band = ax.fill_between(
        grid, np.maximum(-reach, -grid), np.minimum(reach, 1 - grid), color=BAND, linewidth=0
    )
    ax.axhline(0, color=GUIDE, linewidth=0.8, linestyle="--")
    entries: list[tuple[Any, str]] = []
    for label, style in styles(ordered).items():
        gap = np.searchsorted(ordered[label], grid, side="right") / rows - grid
        entries.append((ax.plot(grid, gap, **style.line())[0], label))
        reach = max(reach, np.abs(gap).max())
    ax.set(xlim=(0, 1), ylim=(-1.3 * reach, 1.3 * reach))
    name_axes(ax, "Predicted CDF at the outcome (PIT)", "ECDF minus uniform")
    legend(ax, [*entries, (band, _CHANCE)])
    return ax


def coverage(levels: ArrayLike, covered: Any, *, ax: Axes | None = None) -> Axes:
    """Coverage against the level claimed, with the binomial band of a valid region.

    Args:
        levels: (levels,) between 0 and 1.
        covered: (levels, rows) booleans, such as
            `[predictive.region(level=level).contains(y) for level in levels]`; or `{label: those}`.
        ax: Where to draw.

    Examples:
        >>> levels, predictive = [0.5, 0.8, 0.95], posterior.predict(test)
        >>> covered = [predictive.region(level=level).contains(test["y"]) for level in levels]
        >>> ax = bq.plots.coverage(levels, covered)
    """
    from scipy.stats import binom

    levels = _inputs.within_unit("levels", levels)
    results = {
        label: [metrics.coverage(flags) for flags in item]
        for label, item in series("covered", covered).items()
    }
    for result in results.values():
        _inputs.require_same_shape(levels=levels.shape, covered=(len(result),))
    (ax,) = panels(ax, 1)
    order = np.argsort(levels)
    rows = min(result[0].count for result in results.values())
    grid = np.linspace(levels.min(), levels.max(), 12)
    lower, upper = binom.ppf([[0.025], [0.975]], rows, grid) / rows
    band = ax.fill_between(grid, lower, upper, color=BAND, linewidth=0)
    ax.plot(grid, grid, color=GUIDE, linewidth=0.8, linestyle="--")
    entries: list[tuple[Any, str]] = []
    for label, style in styles(results).items():
        rates = np.array([item.rate for item in results[label]])
        lines = ax.plot(levels[order], rates[order], marker=style.marker, ms=4, **style.line())
        entries.append((lines[0], label))
    name_axes(ax, "Level claimed", "Coverage")
    legend(ax, [*entries, (band, "95% band if valid")])
    return ax


def set_sizes(sizes: Any, *, ax: Axes | None = None) -> Axes:
    """The distribution of region sizes: bars for small whole numbers, otherwise an ECDF.

    Args:
        sizes: (rows,) sizes or a region, or `{label: either}`. An ECDF that ends below 1 has
            infinite regions.
        ax: Where to draw.

    Examples:
        >>> ax = bq.plots.set_sizes(classifier.predict(test).region(level=0.9))
    """
    arrays = {
        label: _inputs.aligned(sizes=getattr(item, "sizes", item), infinite=("sizes",))[0]
        for label, item in series("sizes", sizes).items()
    }
    (ax,) = panels(ax, 1)
    whole = all(np.isin(array, np.arange(21)).all() for array in arrays.values())
    entries: list[tuple[Any, str]] = []
    for number, (label, style) in enumerate(styles(arrays).items()):
        array = arrays[label]
        if whole:
            shares = np.bincount(array.astype(int)) / len(array)
            width = 0.8 / len(arrays)
            places = np.arange(len(shares)) - 0.4 + (number + 0.5) * width
            entries.append((ax.bar(places, shares, width, color=style.color), label))
        else:
            shares = np.linspace(0, 1, 201)
            steps = np.quantile(array, shares, method="inverted_cdf")
            entries.append((ax.step(steps, shares, where="pre", **style.line())[0], label))
    if whole:
        ax.set_xticks(range(int(max(array.max() for array in arrays.values())) + 1))
        name_axes(ax, "Set size", "Share of rows")
    else:
        ax.set_ylim(0, 1.03)
        name_axes(ax, "Region size", "Share of rows up to this size")
    legend(ax, entries)
    return ax


def _transform(predictive: Any, y: ArrayLike) -> np.ndarray:
    from bayesuq._families.censoring import bounds_of, is_missing

    kind = getattr(predictive, "kind", None)
    if kind not in ("continuous", "count") or np.ndim(y) != 1:
        raise DataError(
            "With y, pit needs a Predictive of one continuous or count target. For classes use "
            "plots.reliability; for a vector target pass one column of predictive.cdf(y)."
        )
    # A count's CDF jumps at its outcome, and a censored outcome lies somewhere between bounds.
    lower, upper = bounds_of(y)
    ends = (predictive.cdf(end) for end in (lower - (kind == "count") * (lower == upper), upper))
    return metrics.randomized_pit(*(np.ma.array(end, mask=is_missing(y)) for end in ends))
