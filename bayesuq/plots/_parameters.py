"""Posteriors drawn over a reference's, one parameter or two at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesuq._errors import DataError
from bayesuq.metrics import _inputs
from bayesuq.plots._style import Style, legend, name_axes, panels, series, styles

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Fewer draws than this are shown one by one: a smooth curve would invent a shape.
_FEW = 30
_MAX_PANELS = 60
_REFERENCE = "#C8C8C8"


def marginals(
    posteriors: Any,
    *,
    reference: Any = None,
    parameters: Sequence[str] | None = None,
    ax: Any = None,
) -> np.ndarray:
    """Each method's marginal densities as lines, over the reference's in grey.

    Args:
        posteriors: A `Posterior`, or `{label: Posterior}` such as `result.posteriors`. A
            `{site: draws}` may stand for a `Posterior` under a label.
        reference: One of those labels, or another `Posterior`.
        parameters: Sites (`"beta"`) or elements (`"beta[0]"`). The first nine by default.
        ax: An axes per element.

    Returns:
        (elements,) axes.

    Examples:
        >>> len(bq.plots.marginals(posterior))  # an axes for each parameter
        2
    """
    columns, base = _columns(posteriors, reference, parameters, 9)
    axes = panels(ax, len(columns))
    for panel, (name, draws) in zip(axes, columns.items(), strict=True):
        entries, peaks = [], {}
        for label, style in styles(draws).items():
            artist, peaks[label] = _density(panel, draws[label], style, filled=label == base)
            entries.append((artist, label))
        # One spike or one very wide fit must not flatten everything else.
        top = max(peaks.values()) or 1
        if base is not None and peaks[base]:
            top = min(top, 4 * peaks[base])
            low, high = _span(draws[base])
            reach = 2 * (high - low)
            medians = [np.median(values) for values in draws.values()]
            left, right = panel.get_xlim()
            panel.set_xlim(max(left, min(medians) - reach), min(right, max(medians) + reach))
        panel.set(ylim=(0, 1.08 * top), yticks=[])
        panel.spines["left"].set_visible(False)
        panel.locator_params(axis="x", nbins=5)
        name_axes(panel, name, "")
        if panel is axes[0]:
            legend(panel, entries)
    return np.array(axes, dtype=object)


def pairs(
    posteriors: Any,
    *,
    reference: Any = None,
    parameters: Sequence[str] | None = None,
    ax: Any = None,
) -> np.ndarray:
    """For each pair of parameters, each method's 90% contour over the reference's draws.

    Args:
        posteriors: As in `marginals`.
        reference: As in `marginals`.
        parameters: At least two elements, named as in `marginals`. The first three by default.
        ax: An axes per pair.

    Returns:
        (pairs,) axes.

    Examples:
        >>> fitted = bq.fit(model, train, "mean_field")
        >>> axes = bq.plots.pairs({"mean_field": fitted}, reference=posterior)
    """
    columns, base = _columns(posteriors, reference, parameters, 3)
    couples = list(combinations(columns, 2))
    if not 1 <= len(couples) <= _MAX_PANELS:
        raise DataError(f"pairs needs 2 to 11 elements in parameters; got {len(columns)}.")
    axes = panels(ax, len(couples))
    for panel, (first, second) in zip(axes, couples, strict=True):
        entries = []
        for label, style in styles(columns[first]).items():
            points = np.column_stack([columns[first][label], columns[second][label]])
            if label == base:
                shown = points[:: -(-len(points) // 800)]
                artist = panel.plot(*shown.T, ".", color=_REFERENCE, ms=3, zorder=0)[0]
            else:
                artist = _contour(panel, points, style)
            entries.append((artist, label))
        panel.locator_params(nbins=5)
        name_axes(panel, first, second)
        if panel is axes[0]:
            legend(panel, entries)
    return np.array(axes, dtype=object)


def element_name(site: str, index: tuple[int, ...]) -> str:
    """`beta[0, 1]`, or the site's name for a scalar."""
    return f"{site}[{', '.join(map(str, index))}]" if index else site


def _columns(
    posteriors: Any, reference: Any, parameters: Sequence[str] | None, default: int
) -> tuple[dict[str, dict[str, np.ndarray]], str | None]:
    """`{element: {label: (draws,)}}`, and the reference's label."""
    given = series("posteriors", posteriors)
    if isinstance(reference, str) and reference not in given:
        raise DataError(f"reference {reference!r} is none of the labels {list(given)}.")
    if reference is not None and not isinstance(reference, str):
        known = [label for label, item in given.items() if item is reference]
        given = given if known else {"reference": reference, **given}
        reference = known[0] if known else "reference"
    draws = {label: getattr(item, "draws", item) for label, item in given.items()}
    if not all(isinstance(item, Mapping) for item in draws.values()):
        raise DataError("posteriors must be a Posterior, or {label: Posterior or {site: draws}}.")
    first = next(iter(draws)) if reference is None else reference
    sites, name_of = draws[first], _naming([given[first], *given.values()])
    elements = ((site, index) for site in sites for index in np.ndindex(np.shape(sites[site])[1:]))
    if parameters is None:
        # Constant entries, such as those above a Cholesky factor's diagonal, show nothing.
        varying = (
            (site, index)
            for site, index in elements
            if len(sites[site]) == 1 or np.ptp(np.asarray(sites[site], float)[:, *index]) > 0
        )
        chosen = list(islice(varying, default))
    else:
        names = [parameters] if isinstance(parameters, str) else parameters
        chosen = _named(list(elements), names, name_of)
    if not 1 <= len(chosen) <= _MAX_PANELS:
        raise DataError(f"Name 1 to {_MAX_PANELS} elements in parameters; got {len(chosen)}.")
    columns: dict[str, dict[str, np.ndarray]] = {}
    for site, index in chosen:
        for label, item in draws.items():
            if site not in item or np.shape(item[site])[1:] != np.shape(sites[site])[1:]:
                raise DataError(f"{label!r} has no site {site!r} of the same shape as the others.")
            values = _inputs.numbers(site, np.asarray(item[site])[:, *index])
            columns.setdefault(name_of(site, index), {})[label] = values
    return columns, reference


def _naming(given: list[Any]) -> Callable[[str, tuple[int, ...]], str]:
    """How the first of these that is a fit names its elements."""
    if all(isinstance(item, Mapping) for item in given):
        return element_name
    from bayesuq._fitted.posterior import Posterior, fit_state

    fits = [item for item in given if isinstance(item, Posterior)]
    return fit_state(fits[0]).dimensions.element if fits else element_name


def _named(
    elements: list[tuple[str, tuple[int, ...]]],
    names: Sequence[str],
    name_of: Callable[[str, tuple[int, ...]], str],
) -> list[tuple[str, tuple[int, ...]]]:
    chosen = []
    for name in names:
        found = [
            (site, index)
            for site, index in elements
            if name == site or name.replace(", ", ",") == name_of(site, index).replace(", ", ",")
        ]
        if not found:
            sites = list(dict.fromkeys(site for site, _ in elements))
            alike = [name_of(*each) for each in elements if each[0] == name.partition("[")[0]]
            hint = f"That site has {', '.join(alike[:4])}{', ...' * (len(alike) > 4)}"
            hint = hint if alike else f"The sites are {sites}"
            raise DataError(f"No parameter is named {name!r}. {hint}.")
        chosen += found
    return chosen


def _span(values: np.ndarray) -> tuple[float, float]:
    """The range of the draws, without heavy tails."""
    low, high = np.quantile(values, [0.1, 0.9])
    return max(values.min(), low - 1.5 * (high - low)), min(values.max(), high + 1.5 * (high - low))


def _density(ax: Axes, values: np.ndarray, style: Style, *, filled: bool) -> tuple[Any, float]:
    """Draw one marginal; return its artist and its greatest height."""
    from scipy.ndimage import gaussian_filter1d

    low, high = _span(values)
    if np.ptp(values) <= 1e-9 * np.abs(values).max():
        return ax.axvline(values[0], **style.line()), 0
    if len(values) < _FEW or high - low <= 1e-9 * abs(high):
        heights = np.full(len(values), 0.04)
        transform = ax.get_xaxis_transform()
        return ax.plot(values, heights, style.marker, color=style.color, ms=4, transform=transform)[
            0
        ], 0
    counts, edges = np.histogram(values, 120, (low, high))
    step = edges[1] - edges[0]
    spread = min(values.std(), np.ptp(np.quantile(values, [0.25, 0.75])) / 1.349)
    width = max(1.06 * spread * len(values) ** -0.2 / step, 1)
    # Reflection at the ends keeps a density that is highest at its bound from drooping there.
    density = gaussian_filter1d(counts / (len(values) * step), width, mode="reflect")
    centres = edges[:-1] + step / 2
    if filled:
        return ax.fill_between(centres, density, color=_REFERENCE, linewidth=0), density.max()
    return ax.plot(centres, density, **style.line())[0], density.max()


def _contour(ax: Axes, points: np.ndarray, style: Style) -> Any:
    """Draw the contour that holds 90% of (draws, 2) points; return an artist for the legend."""
    from scipy.ndimage import gaussian_filter

    spans = np.array([_span(column) for column in points.T])
    inside = points[((points >= spans[:, 0]) & (points <= spans[:, 1])).all(axis=1)]
    flat = len(inside) < _FEW or np.any(np.ptp(inside, axis=0) <= 1e-9 * np.abs(spans).max(axis=1))
    if flat or abs(np.corrcoef(inside.T)[0, 1]) > 1 - 1e-12:
        return ax.plot(*points[:200].T, style.marker, color=style.color, ms=4)[0]
    # Smoothing in whitened coordinates keeps a thin ridge thin.
    centre, factor = inside.mean(axis=0), np.linalg.cholesky(np.cov(inside.T))
    white = np.linalg.solve(factor, (inside - centre).T)
    bandwidth = len(inside) ** (-1 / 6)
    # Shrinking first leaves the smoothed density with the draws' own spread.
    white /= np.sqrt(1 + bandwidth**2)
    counts, edges, _ = np.histogram2d(white[0], white[1], 80, [(-5, 5), (-5, 5)])
    density = gaussian_filter(counts, bandwidth * 8)
    ordered = np.sort(density, axis=None)
    height = ordered[np.searchsorted(ordered.cumsum(), 0.1 * ordered.sum())]
    centres = (edges[1:] + edges[:-1]) / 2
    grid = np.stack(np.meshgrid(centres, centres, indexing="ij"), axis=-1) @ factor.T + centre
    # Smoothing must not carry a contour past the draws, where a bound may lie.
    grid = np.clip(grid, points.min(axis=0), points.max(axis=0))
    limits = ax.dataLim.frozen()
    lines = ax.contour(
        grid[..., 0],
        grid[..., 1],
        density,
        [height],
        colors=style.color,
        linestyles=style.linestyle,
    )
    # The view should hold the contour, not the whole grid behind it.
    ax.dataLim.set(limits)
    ax.update_datalim(lines.get_paths()[0].vertices)
    ax.use_sticky_edges = False
    ax.autoscale_view()
    return ax.plot([], [], **style.line())[0]
