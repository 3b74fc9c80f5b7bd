"""Where a model is unsure, and whether more data would help."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from bayesuq import metrics
from bayesuq._errors import DataError
from bayesuq.metrics import _inputs
from bayesuq.metrics._calibration import top_label
from bayesuq.plots._style import legend, name_axes, panels, series, styles

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from bayesuq._predictive.predictive import Predictive


def predictive_band(
    x: ArrayLike, predictive: Any, *, level: float = 0.9, ax: Axes | None = None
) -> Axes:
    """The mean along one input, inside its epistemic band, inside the band of the outcome.

    The inner band is the credible interval of the mean. What the outer one adds is aleatoric.

    Args:
        x: (rows,) or (rows, 1) the input at which the predictions were made, in any order.
        predictive: A `Predictive` of one continuous or count target, or `{label: one}`.
        level: Of both bands.
        ax: Where to draw.

    Examples:
        >>> ax = bq.plots.predictive_band(test["x"], posterior.predict(test), level=0.9)
    """
    tail = (1 - _inputs.fraction("level", level)) / 2
    x = _inputs.numbers("x", x)
    x = x[:, 0] if x.shape[1:] == (1,) else x
    given = series("predictive", predictive)
    for item in given.values():
        if item.kind == "categorical" or item.mean.ndim != 1:
            raise DataError("predictive_band needs one continuous or count target per row.")
        _inputs.require_same_shape(x=x.shape, predictive=item.mean.shape)
    (ax,) = panels(ax, 1)
    order = np.argsort(x)
    entries: list[tuple[Any, str]] = []
    for label, style in styles(given).items():
        item = given[label]
        region = item.region(level=level)
        low, high = np.quantile(item.means, [tail, 1 - tail], axis=0)
        shade: dict[str, Any] = {"color": style.color, "linewidth": 0}
        outer = ax.fill_between(
            x[order], region.lower[order], region.upper[order], alpha=0.15, **shade
        )
        inner = ax.fill_between(x[order], low[order], high[order], alpha=0.4, **shade)
        entries.append((ax.plot(x[order], item.mean[order], **style.line())[0], label or "mean"))
    name_axes(ax, "Input", "Target")
    share = f"{100 * level:g}%"
    legend(ax, [*entries, (inner, f"epistemic, {share}"), (outer, f"with aleatoric, {share}")])
    return ax


def uncertainty_map(
    points: ArrayLike,
    predictive: Predictive,
    *,
    kind: Literal["epistemic", "aleatoric", "total"] = "epistemic",
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Uncertainty over two inputs: entropy for classes, otherwise a standard deviation.

    Args:
        points: (rows, 2) the inputs at which the predictions were made; a grid or scattered.
        predictive: The predictions there.
        kind: Which part of the uncertainty to show.
        limits: The colour bar's two ends. Give several maps the same, to compare them.
        ax: Where to draw.

    Examples:
        >>> points = np.random.default_rng(0).uniform(-3, 3, (200, 2))
        >>> predictive = classifier.predict({"x": points.sum(axis=1)})
        >>> ax = bq.plots.uncertainty_map(points, predictive, kind="total")
    """
    _inputs.choice("kind", kind, ("epistemic", "aleatoric", "total"))
    points = _inputs.numbers("points", points)
    if points.shape[1:] != (2,) or np.linalg.matrix_rank(points - points[0]) < 2:
        raise DataError(f"points must be (rows, 2), and not on one line; got {points.shape}.")
    measure = "entropy" if predictive.kind == "categorical" else "variance"
    parts = ("epistemic", "aleatoric") if kind == "total" else (kind,)
    values = _inputs.numbers(
        f"the {measure}", sum(getattr(predictive, f"{part}_{measure}") for part in parts)
    )
    _inputs.require_same_shape(points=points.shape[:1], predictive=values.shape)
    if measure == "variance":
        values = np.sqrt(values)
    scale: dict[str, Any] = {"levels": 16}
    if limits is not None:
        ends = _inputs.numbers("limits", limits)
        if ends.shape != (2,) or ends[0] >= ends[1]:
            raise DataError(f"limits must be (low, high), with low under high; got {limits!r}.")
        # Without the extension, values past the limits would be left white.
        scale = {"levels": np.linspace(ends[0], ends[1], 21), "extend": "both"}
    (ax,) = panels(ax, 1)
    filled = ax.tricontourf(points[:, 0], points[:, 1], values, cmap="cividis", **scale)
    bar = ax.figure.colorbar(filled, ax=ax)
    unit = "entropy (nats)" if measure == "entropy" else "standard deviation"
    bar.set_label(f"{kind.capitalize()} {unit}", fontsize=10)
    bar.ax.tick_params(labelsize=9)
    name_axes(ax, "First input", "Second input")
    return ax


def risk_coverage(predictive: Any, y: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """The error on the most certain rows, against the share of rows that is kept.

    Classes are ranked by their top probability, and numbers by their sd. The mean height of a
    curve is `compare`'s `aurc`.

    Args:
        predictive: A `Predictive`, (rows, classes) probabilities or a `metrics.RiskCoverage`; or
            `{label: any of those}`.
        y: (rows,) the outcomes, which a ready curve does not need.
        ax: Where to draw.

    Examples:
        >>> ax = bq.plots.risk_coverage(classifier.predict(test), test["label"])
    """
    curves = {label: _risks(item, y) for label, item in series("predictive", predictive).items()}
    (ax,) = panels(ax, 1)
    entries = []
    for label, style in styles(curves).items():
        curve, loss = curves[label]
        entries.append((ax.plot(curve.coverage, curve.risk, **style.line())[0], label))
    ax.set_xlim(0, 1)
    name_axes(ax, "Share of rows kept, the most certain first", loss)
    legend(ax, entries)
    return ax


def _risks(item: Any, y: Any) -> tuple[metrics.RiskCoverage, str]:
    """A curve, and the name of its loss."""
    if isinstance(item, metrics.RiskCoverage):
        return item, "Mean loss"
    if y is None:
        raise DataError("risk_coverage needs the outcomes. Pass y.")
    if getattr(item, "kind", "categorical") == "categorical":
        probs, labels = _inputs.classified(getattr(item, "probs", item), y)
        confidence, hits = top_label(probs, labels)
        return metrics.risk_coverage(-confidence, 1.0 - hits), "Error rate"
    sds, means, y = _inputs.aligned(std=item.std, mean=item.mean, y=y, infinite=("std",))
    return metrics.risk_coverage(sds, abs(means - y)), "Mean absolute error"
