"""The report's figures: `bq.plots` on small panels that a page can reflow."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bayesuq import plots
from bayesuq._report.formatting import filled, number
from bayesuq._report.results import CURVE_LEVELS, Element, Results
from bayesuq.plots._style import Style, styles

_MAX_MARGINALS = 6
_MAX_LINES = 5
_MAX_TESTS = 4
_CAPTIONS = {"mean_error": "Means and sds"}
_STAMPS = {
    "svg": ("Date", "Creator", "Format", "Type"),
    "pdf": ("CreationDate", "Creator", "Producer"),
}


@dataclass(frozen=True)
class Panel:
    source: str
    caption: str


@dataclass(frozen=True)
class Gallery:
    """Panels that share one legend. A style of `None` is the reference's grey area."""

    panels: list[Panel]
    legend: Mapping[str, Style | None]
    heading: str = ""


def embedded(figure: Figure, kind: str) -> str:
    """A figure as a data URI."""
    media = "svg+xml" if kind == "svg" else kind
    return f"data:image/{media};base64,{base64.b64encode(saved(figure, kind)).decode()}"


def saved(figure: Figure, kind: str) -> bytes:
    """A figure as a file's content. Without dates, the same results give the same bytes."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=130, metadata=dict.fromkeys(_STAMPS.get(kind, ())))
    return buffer.getvalue()


def shown_elements(results: Results, draws: Mapping[str, np.ndarray]) -> list[Element]:
    """The parameters to draw: those that some method gets most wrong, then each site's first."""
    worst = [item for fit in results.fits.values() for item in (fit.worst_mean, fit.worst_sd)]
    firsts = [
        Element(site, position)
        for position in range(_MAX_MARGINALS)
        for site, shape in results.shapes.items()
        if position < np.prod(shape)
        and (len(draws[site]) == 1 or np.ptp(column(draws, Element(site, position))) > 0)
    ]
    chosen = list(dict.fromkeys(item for item in worst + firsts if item))[:_MAX_MARGINALS]
    sites = list(results.shapes)
    return sorted(chosen, key=lambda item: (sites.index(item.site), item.position))


def column(draws: Mapping[str, np.ndarray], element: Element) -> np.ndarray:
    values = draws[element.site]
    return values.reshape(len(values), -1)[:, element.position]


def cost_galleries(results: Results) -> list[Gallery]:
    table = results.on(results.tests[0])
    names = filled(table, ("mean_error", "predictive_w1", "total_variation", "nll"))
    panels = []
    for name in names:
        # The reference is at distance 0 from itself, which its floor would only obscure.
        rows = table.copy()
        if name != "nll":
            rows.loc[results.reference, f"{name}_floor"] = np.nan
        if np.isfinite(rows[name]).any():
            # By its means alone, a fit that is far too narrow would look best.
            shown = "parameter_error" if name == "mean_error" else name
            plot = partial(plots.error_against_cost, rows, shown)
            panels.append(_panel(plot, f"{_CAPTIONS.get(name, name)} against seconds"))
    labels = table.index[table[names].notna().any(axis=1)]
    return [Gallery(panels, styles(labels))] if panels else []


def marginal_galleries(
    results: Results, draws: Mapping[str, Mapping[str, np.ndarray]]
) -> list[Gallery]:
    if results.is_network or not draws:
        return []
    base = results.reference if results.reference in draws else None
    elements = shown_elements(results, draws[base or next(iter(draws))])
    galleries = []
    for group in _groups([label for label in draws if label != base]):
        labels = [base, *group] if base else group
        panels = []
        for element in elements:
            name = results.name(element)
            columns = {label: column(draws[label], element).astype(float) for label in labels}
            # A bad fit's draws may overflow; the table says so, and the rest can still be drawn.
            finite = {label: item[np.abs(item) < 1e100] for label, item in columns.items()}
            values = {label: {name: item} for label, item in finite.items() if len(item)}
            if not values:
                continue
            over = base if base in values else None
            plot = partial(plots.marginals, values, reference=over, parameters=[name])
            panels.append(_panel(plot, f"Posterior of {name}", height=2.1))
        galleries.append(Gallery(panels, {**styles(labels), **({base: None} if base else {})}))
    return galleries


def calibration_galleries(results: Results) -> list[Gallery]:
    galleries = []
    for test, rows in _scored(results):
        if "probs" in next(iter(rows.values())):
            table, panels = results.on(test), []
            for label, values in rows.items():
                probs = values["probs"].reshape(-1, values["probs"].shape[-1])
                # Bins of one or two rows would show only noise.
                bins = int(np.clip(len(probs) // 10, 5, 10))
                labels = values["labels"].ravel()
                plot = partial(plots.reliability, {label: probs}, labels, bins=bins)
                error, floor = table.loc[label, ["ece", "ece_floor"]]
                title = f"{label}: ECE {number(error, 2)}, floor {number(floor, 2)}"
                panels.append(_panel(plot, title))
            galleries.append(Gallery(panels, {}, test))
            continue
        for group in _groups(list(rows)):
            entries = rows[group[0]]["pit"].shape[1]
            panels = [
                _panel(
                    partial(plots.pit, {label: rows[label]["pit"][:, entry] for label in group}),
                    f"PIT of the target's entry {entry}" if entries > 1 else "PIT",
                )
                for entry in range(min(entries, 3))
            ]
            galleries.append(Gallery(panels, styles(group), test))
    return _with_coverage(results, galleries)


def _with_coverage(results: Results, galleries: list[Gallery]) -> list[Gallery]:
    """Put the coverage panels beside the calibration panels that have the same legend."""
    for test, rows in _scored(results):
        for group in _groups(list(rows)):
            panels = []
            for key, title in (
                ("curve", "Credible regions"),
                ("conformal_curve", "After conformal"),
            ):
                covered = {label: rows[label][key].T for label in group if key in rows[label]}
                if covered:
                    panels.append(_panel(partial(_coverage, covered), title))
            beside = [
                place
                for place, item in enumerate(galleries)
                if item.heading == test and list(item.legend) == group
            ]
            if beside:
                first = galleries[beside[0]]
                galleries[beside[0]] = replace(first, panels=first.panels + panels)
            else:
                galleries.append(Gallery(panels, styles(group), test))
    return sorted(galleries, key=lambda item: results.tests.index(item.heading))


def _coverage(covered: dict[str, np.ndarray], *, ax: Any) -> None:
    plots.coverage(CURVE_LEVELS, covered, ax=ax).set(xlim=(0, 1), ylim=(0, 1.02))


def _scored(results: Results) -> Iterator[tuple[str, dict[str, dict[str, np.ndarray]]]]:
    for test in results.tests[:_MAX_TESTS]:
        rows = {label: values for (label, name), values in results.rows.items() if name == test}
        if rows:
            yield test, rows


def _groups(labels: list[str]) -> list[list[str]]:
    """Equal groups, each few enough to tell apart in one panel."""
    count = max(1, -(-len(labels) // _MAX_LINES))
    return [
        labels[len(labels) * part // count : len(labels) * (part + 1) // count]
        for part in range(count)
    ]


def _panel(plot: Callable[..., Any], caption: str, height: float = 2.9) -> Panel:
    figure = Figure(figsize=(3.6, height), layout="constrained")
    ax = figure.add_subplot()
    plot(ax=ax)
    # The page shows one legend for the whole gallery, where it covers no data.
    if (box := ax.get_legend()) is not None:
        box.remove()
    return Panel(embedded(figure, "svg"), caption)
