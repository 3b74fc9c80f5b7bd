"""A study's figures, as SVG and PDF."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from bayesuq._report.columns import COLUMNS, COSTS, DISTANCES, OF_THE_FIT
from bayesuq._report.figures import saved
from bayesuq._studies.summary import Entry, Summary
from bayesuq.plots._cost import PARAMETER_ERROR, parameter_error
from bayesuq.plots._style import BAND, GUIDE, document_style, name_axes, panels, styles

_MOST_COLUMNS = 6

Panel = Callable[[Axes], None]


@dataclass(frozen=True)
class Drawing:
    """A figure's file name without a suffix, and its content by suffix."""

    name: str
    caption: str
    files: dict[str, bytes]


def draw_figures(summary: Summary) -> list[Drawing]:
    labels = dict.fromkeys(summary.label(entry) for entry in summary.table.index)
    with document_style(labels):
        return [
            Drawing(name, caption, {kind: saved(figure, kind) for kind in ("svg", "pdf")})
            for name, caption, figure in _figures(summary, list(labels))
        ]


def _figures(summary: Summary, labels: list[str]) -> Iterator[tuple[str, str, Figure]]:
    scores = {dataset: summary.scores(dataset)[:_MOST_COLUMNS] for dataset in summary.plan.datasets}
    scores = {dataset: names for dataset, names in scores.items() if names}
    if not scores:
        return
    key = "Bars are one standard error, grey ticks are floors, and hollow marks have a bad verdict."
    height = 1.0 + 0.2 * max(len(summary.first_block(dataset)) for dataset in scores)
    sheets: dict[str, list[Panel]] = {}
    for dataset, names in scores.items():
        for name in names:
            if any(row[f"{name}_runs"] for row in summary.first_block(dataset).values()):
                sheet = sheets.setdefault(name if len(scores) > 1 else "scores", [])
                sheet.append(partial(_by_method, summary, dataset, name))
    for name, sheet in sheets.items():
        what = COLUMNS[name].heading if name in COLUMNS else "Scores"
        figure = _sheet(sheet, height, [])
        _align(figure.axes)
        yield name, f"{what} by method. {key}", figure

    cost = next((name for name in summary.shown if name in COSTS), "seconds")
    sheet = []
    for dataset, names in scores.items():
        ranked = [name for name in names if COLUMNS[name].sign] or names[:1]
        ranked = ranked[: 1 if len(scores) > 1 else _MOST_COLUMNS]
        sheet += [partial(_against_cost, summary, dataset, name, cost) for name in ranked]
    yield "cost", f"Scores against the cost of a fit. {key}", _sheet(sheet, 2.8, labels)

    sheet = [
        partial(_across_tests, summary, dataset, name)
        for dataset, names in scores.items()
        for name in names
        if len(summary.tests(dataset)) > 1 and name not in OF_THE_FIT
    ]
    if sheet:
        caption = "Scores across the test sets. Bars are one standard error."
        yield "test_sets", caption, _sheet(sheet, 3.0, labels)


def _sheet(sheet: Sequence[Panel], height: float, labels: list[str]) -> Figure:
    columns = 2 if len(sheet) == 4 else min(len(sheet), 3)
    rows, width = -(-len(sheet) // columns), max(3.6 * columns, 5.5)
    across = max(1, int(width / (0.7 + 0.07 * max(map(len, map(_short, labels)), default=0))))
    size = width, height * rows + 0.22 * -(-len(labels) // across)
    figure = Figure(figsize=size, layout="constrained")
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(len(sheet))]
    for panel, ax in zip(sheet, panels(axes, len(axes)), strict=True):
        panel(ax)
    if labels:
        marks = [Line2D([], [], marker=s.marker, **s.line()) for s in styles(labels).values()]
        # Matplotlib drops labels that start with an underscore, so the text goes in afterwards.
        box = figure.legend(
            marks, ["-"] * len(marks), loc="outside lower center", ncols=across, fontsize=8
        )
        box.set_frame_on(False)
        for text, label in zip(box.get_texts(), labels, strict=True):
            text.set_text(_short(label))
    return figure


def _align(axes: list[Axes]) -> None:
    """Name the methods once in each row of panels, and give a data set's regions one scale."""
    names = [[text.get_text() for text in ax.get_yticklabels()] for ax in axes]
    for number, ax in enumerate(axes):
        is_first = ax.get_subplotspec().is_first_col()  # type: ignore[union-attr]
        ax.tick_params(labelleft=is_first or names[number] != names[number - 1])
    for ending in (" coverage", " size"):
        alike = [ax for ax in axes if ax.get_xlabel().endswith(ending) and not ax.get_title()]
        ends = [end for ax in alike for end in ax.get_xlim()]
        for ax in alike if all(ax.get_xscale() == "linear" for ax in alike) else ():
            ax.set_xlim(min(ends), max(ends))


def _by_method(summary: Summary, dataset: str, name: str, ax: Axes) -> None:
    block = summary.first_block(dataset)
    for place, (entry, row) in enumerate(block.items()):
        ax.errorbar(row[name], place, xerr=row[f"{name}_se"], **_mark(summary, entry))
        ax.plot(row.get(f"{name}_floor", np.nan), place, "|", color=GUIDE, ms=9)
    ax.set_yticks(range(len(block)), [_short(summary.label(entry)) for entry in block], fontsize=8)
    ax.set_ylim(len(block) - 0.4, -0.6)
    ax.grid(axis="y", color=BAND, linewidth=0.6)
    if name.endswith("coverage") or name == "sd_ratio":
        aim = 1 if name == "sd_ratio" else summary.plan.file.level
        ax.axvline(aim, color=GUIDE, linewidth=0.8, linestyle=":")
    _scale(ax, "x", [row[name] for row in block.values()], name)
    _name(ax, summary, dataset, COLUMNS[name].heading, "")


def _against_cost(summary: Summary, dataset: str, name: str, cost: str, ax: Axes) -> None:
    block, heading = summary.first_block(dataset), COLUMNS[name].heading
    if name in ("mean_error", "sd_ratio"):  # Either alone can flatter a fit that is far off.
        name, heading = "mean_error", PARAMETER_ERROR
        block = {
            entry: row
            | {name + part: parameter_error(row, part) for part in ("", "_floor")}
            | {f"{name}_se": np.nan}
            for entry, row in block.items()
        }
    for entry, row in block.items():
        ax.errorbar(row[cost], row[name], row[f"{name}_se"], **_mark(summary, entry))
        ax.plot(row[cost], row.get(f"{name}_floor", np.nan), "_", color=GUIDE, ms=9)
    _scale(ax, "x", [row[cost] for row in block.values()], cost)
    _scale(ax, "y", [row[name] for row in block.values()], name)
    _name(ax, summary, dataset, COLUMNS[cost].heading, heading)


def _across_tests(summary: Summary, dataset: str, name: str, ax: Axes) -> None:
    tests, everything = summary.tests(dataset), []
    for entry in summary.first_block(dataset):
        rows = [
            summary.blocks[dataset, test].get((dataset, test, *entry[2:]), {}) for test in tests
        ]
        values, errors, floors = (
            [row.get(name + suffix, np.nan) for row in rows] for suffix in ("", "_se", "_floor")
        )
        if name in DISTANCES and entry[3] == summary.plan.reference_on(entry[0]):
            ax.plot(floors, color=GUIDE, linewidth=5, alpha=0.4, label="the reference's floor")
            ax.legend(fontsize=8, frameon=False)
            continue
        (style,) = styles([summary.label(entry)]).values()
        ax.errorbar(
            range(len(tests)),
            values,
            errors,
            marker=style.marker,
            ms=4,
            elinewidth=0.6,
            **style.line(),
        )
        everything += values
    ax.set_xticks(range(len(tests)), map(_short, tests), rotation=30, ha="right", fontsize=8)
    _scale(ax, "y", everything, name)
    _name(ax, summary, dataset, "", COLUMNS[name].heading)


def _mark(summary: Summary, entry: Entry) -> dict[str, Any]:
    (style,) = styles([summary.label(entry)]).values()
    face = "white" if summary.blocks[entry[:2]][entry]["bad"] else style.color
    return {"marker": style.marker, "color": style.color, "mfc": face, "lw": 1, "zorder": 3}


def _scale(ax: Axes, which: str, values: Sequence[float], name: str) -> None:
    """Logarithmic where one method would squeeze the others into a corner."""
    finite = np.array([value for value in values if np.isfinite(value)])
    positive, axis = finite[finite > 0], getattr(ax, f"{which}axis")
    spread = positive.max() / positive.min() if len(positive) else 1
    if (
        spread < (5 if name in COSTS else 50)
        or finite.min() < 0
        or name in ("nll", "log_likelihood")
    ):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        return
    if len(positive) < len(finite):
        # Linear next to zero, so that a point estimate's sd ratio still shows.
        getattr(ax, f"set_{which}scale")(
            "symlog", linthresh=10 ** np.floor(np.log10(positive.min()))
        )
        axis.get_major_locator().set_params(numticks=6)
    else:
        getattr(ax, f"set_{which}scale")("log")
        axis.set_major_locator(LogLocator(subs=(1, 3) if spread < 100 else (1,), numticks=6))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _name(ax: Axes, summary: Summary, dataset: str, x: str, y: str) -> None:
    name_axes(ax, x, y)
    if len(summary.plan.datasets) > 1:
        ax.set_title(_short(dataset), fontsize=10)


def _short(label: str) -> str:
    """A label on one line that leaves room for the plot. XML allows no control characters."""
    line = " ".join("".join(c if c.isprintable() else " " for c in label).split())
    return line if len(line) <= 32 else f"{line[:19]}…{line[-12:]}"
