"""What each method's time buys."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from bayesuq._errors import DataError
from bayesuq.plots._style import GUIDE, legend, name_axes, panels, styles

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PARAMETER_ERROR = "Worst mean or sd error (sds)"
_AXIS_NAMES = {
    "parameter_error": PARAMETER_ERROR,
    "sd_ratio": "Worst factor on an sd",
    "mean_error": "Largest mean error (sds)",
    "nll": "Test NLL (nats per row)",
    "predictive_w1": "Predictive W1",
    "total_variation": "Total variation",
}


def parameter_error(columns: Any, suffix: str = "") -> Any:
    """The larger error, of a mean or of an sd, in the reference's sds; by "_floor", its floor."""
    means, ratios = (columns.get(name + suffix, np.nan) for name in ("mean_error", "sd_ratio"))
    return np.maximum(means, abs(ratios - 1))


def error_against_cost(
    comparison: Any, error: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """One column of a comparison against seconds, with its standard error and noise floor.

    Args:
        comparison: A `Comparison`, or its table. With several test sets pick one first:
            `result.table.xs("noisy", level="test")`.
        error: The column; or `"parameter_error"`, the largest error of any posterior mean or sd,
            in the reference's sds. The default is `"nll"`, or that one without test rows.
        ax: Where to draw.

    Examples:
        >>> result = bq.compare(model, train, test, ["map"], reference=posterior)
        >>> ax = bq.plots.error_against_cost(result, "crps")
    """
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    table = comparison if hasattr(comparison, "columns") else comparison.table
    if table.index.nlevels > 1:
        raise DataError('Pick one test set first: result.table.xs(name, level="test").')
    if "sd_ratio" in table:
        # Half the sd is as wrong as twice, and must not be drawn as the lower error.
        table = table.assign(
            parameter_error=parameter_error(table),
            parameter_error_floor=parameter_error(table, "_floor"),
            sd_ratio=np.maximum(table["sd_ratio"], 1 / table["sd_ratio"]),
        )
    error = error or ("parameter_error" if "nll" not in table and "sd_ratio" in table else "nll")
    numeric = list(table.select_dtypes("number").columns)
    if error not in numeric:
        raise DataError(f"error must be one of the columns {', '.join(numeric)}; got {error!r}.")
    table = table[np.isfinite(table[error]) & np.isfinite(table["seconds"])].rename(index=str)
    (ax,) = panels(ax, 1)
    entries: list[tuple[Any, str]] = []
    for label, style in styles(table.index).items():
        row = table.loc[label]
        place = row["seconds"], row[error]
        if f"{error}_se" in row:
            ax.errorbar(*place, row[f"{error}_se"], color=style.color, linewidth=1)
        entries.append((ax.plot(*place, style.marker, color=style.color, ms=7, zorder=3)[0], label))
    if f"{error}_floor" in table:
        floors = ax.plot(table["seconds"], table[f"{error}_floor"], "_", color=GUIDE, ms=14)
        entries.append((floors[0], "noise floor"))
    ax.set_xscale("log")
    ax.margins(x=0.15, y=0.1)
    low, high = ax.get_xlim()
    # Seconds often lie within one decade, where ticks at its powers would not show.
    if high / low < 4:
        ax.set_xlim(low / 1.6, high * 1.6)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 200 else (1,)))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    name_axes(ax, "Seconds to fit", _AXIS_NAMES.get(error, error))
    legend(ax, entries)
    return ax
