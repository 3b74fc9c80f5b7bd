"""Forecasts against what followed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesuq._errors import DataError
from bayesuq.plots._style import legend, name_axes, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FAN = "#0072B2"


def fan_chart(
    y: np.ndarray,
    first_row: int,
    bands: Mapping[int, np.ndarray],
    level: float,
    *,
    entry: int,
    ax: Axes | None,
) -> Axes:
    """The series from `first_row` on, and (5, horizon, ...) quantiles by origin."""
    series = np.ma.filled(y.astype(float), np.nan).reshape(len(y), -1)
    if entry not in range(series.shape[1]):
        raise DataError(f"entry must be from 0 to {series.shape[1] - 1}; got {entry!r}.")
    (ax,) = panels(ax, 1)
    shade: dict[str, Any] = {"color": _FAN, "linewidth": 0}
    for origin, quantiles in bands.items():
        end = origin + quantiles.shape[1]
        # Each step fills its own row's width, so that a horizon of one shows too.
        steps = np.repeat(np.arange(origin, end), 2) + np.tile([-0.5, 0.5], end - origin)
        low, lower, median, upper, high = np.repeat(
            quantiles.reshape(5, end - origin, -1)[..., entry], 2, axis=1
        )
        outer = ax.fill_between(steps, low, high, alpha=0.2, **shade)
        inner = ax.fill_between(steps, lower, upper, alpha=0.35, **shade)
        (middle,) = ax.plot(steps, median, color=_FAN, linewidth=1)
    rows = first_row + np.arange(len(y))
    (line,) = ax.plot(rows, series[:, entry], ".-", color="black", linewidth=0.7, markersize=2)
    name_axes(ax, "Row", "Target")
    shares = (f"{100 * share:g}%" for share in (level / 2, level))
    legend(ax, [(line, "observed"), (middle, "median"), *zip((inner, outer), shares, strict=True)])
    return ax
