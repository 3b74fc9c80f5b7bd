"""The look that all plots share. Matplotlib is imported only when something is drawn."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bayesuq._errors import DataError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GUIDE = "#777777"
BAND = "#E3E3E3"
# Users' text is never read as mathematics or as TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


class Style(NamedTuple):
    color: str
    marker: str
    linestyle: str

    def line(self) -> dict[str, Any]:
        return {"color": self.color, "linestyle": self.linestyle, "linewidth": 1.5}


# Okabe and Ito's and Paul Tol's colours. So many cannot all be told apart, with any eyes, so
# markers and dashes differ too.
_METHODS = {
    "laplace": Style("#0072B2", "s", "-"),
    "mean_field": Style("#D55E00", "^", "-"),
    "sample_then_optimize": Style("#009E73", "D", "-"),
    "mclmc": Style("#CC79A7", "v", "-"),
    "full_rank": Style("#E69F00", "P", "-"),
    "deep_ensemble": Style("#56B4E9", "X", "-"),
    "pathfinder": Style("#882255", "<", "--"),
    "laplace_mixture": Style("#332288", ">", "--"),
    "bootstrap": Style("#999933", "p", "--"),
    "svi": Style("#EE6677", "h", "--"),
    "sgld": Style("#117733", "*", "-."),
    "sghmc": Style("#AA4499", "d", "-."),
    "cyclical_sghmc": Style("#44AA99", "H", "-."),
    "map": Style("#664400", "o", ":"),
    "mle": Style("#6699CC", "o", ":"),
    "smc": Style("#661100", "8", "-."),
    "hmc": Style("#666666", "o", "--"),
    "nuts": Style("#000000", "o", "-"),
}
# Like Matplotlib's own settings, it reaches the public plots without an argument of theirs.
_document_styles: ContextVar[Mapping[str, Style]] = ContextVar("plot_styles", default=_METHODS)


def styles(labels: Iterable[str]) -> dict[str, Style]:
    """A style per label: its own for a method's name, otherwise the first that is free."""
    labels, known = list(labels), _document_styles.get()
    taken = [known[label] for label in labels if label in known]
    free = [style for style in _METHODS.values() if style not in taken] or list(_METHODS.values())
    others = [label for label in labels if label not in known]
    chosen = {label: free[number % len(free)] for number, label in enumerate(others)}
    return {label: known.get(label) or chosen[label] for label in labels}


@contextmanager
def document_style(labels: Iterable[str]) -> Iterator[None]:
    """One look for a document's figures, whatever the user's settings, and a style per label."""
    import matplotlib.style

    # The viewer sets the text, so it has glyphs that Matplotlib's font lacks.
    text = {"svg.fonttype": "none", "pdf.fonttype": 42, "text.parse_math": False}
    token = _document_styles.set(styles(labels))
    try:
        with (
            matplotlib.style.context(["default", text | {"svg.hashsalt": "bayesuq"}]),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph .* missing")
            yield
    finally:
        _document_styles.reset(token)


def series(name: str, given: Any) -> dict[str, Any]:
    """`{label: item}`; a lone item gets the empty label, which no legend shows."""
    if not isinstance(given, Mapping):
        return {"": given}
    if not given:
        raise DataError(f"{name} is empty, so there is nothing to plot.")
    return {str(label): item for label, item in given.items()}


def panels(ax: Any, count: int) -> list[Axes]:
    """`count` styled axes: those given, or a new grid."""
    if ax is None:
        import matplotlib.pyplot as plt

        columns = min(count, 3)
        rows = -(-count // columns)
        size = (4.8, 3.6) if count == 1 else (3.2 * columns, 2.6 * rows)
        figure = plt.figure(figsize=size, layout="constrained")
        ax = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    axes = list(np.ravel(ax))
    if len(axes) < count:
        raise DataError(f"This plot needs {count} axes, but ax holds {len(axes)}.")
    for item in axes[:count]:
        item.spines[["top", "right"]].set_visible(False)
        item.spines[["left", "bottom"]].set_color(GUIDE)
        item.tick_params(which="both", color=GUIDE, labelsize=9)
    return axes[:count]


def name_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, fontsize=10, **PLAIN)
    ax.set_ylabel(y, fontsize=10, **PLAIN)


def legend(ax: Axes, entries: Sequence[tuple[Any, str]], *, beside: bool = False) -> None:
    """A legend of (artist, label) pairs, without those whose label is empty."""
    shown = [entry for entry in entries if entry[1]]
    if not shown:
        return
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if beside else {}
    # Matplotlib drops labels that start with an underscore, so the text goes in afterwards.
    box = ax.legend(
        [artist for artist, _ in shown],
        ["label"] * len(shown),
        fontsize=8,
        fancybox=False,
        edgecolor=BAND,
        ncols=1 + (len(shown) > 7 and not beside),
        **place,
    )
    for text, (_, label) in zip(box.get_texts(), shown, strict=True):
        text.set(text=label, **PLAIN)
