"""Rows to predict, checked and ready to be handed to compiled code a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np

from bayesuq._analysis.row_traces import RowArguments
from bayesuq._model.arguments import Arguments
from bayesuq._queries.window import Window
from bayesuq._runtime.blocks import padded_indices

# JAX drops a slice that takes every row, so on one row `x[0]` would not line up with the fit's.
_FEWEST_TRACED_ROWS = 8


class Windows(Protocol):
    def on(self, rows: np.ndarray) -> Window:
        """The window on these of a query's rows."""


class Whole(NamedTuple):
    """The model always runs on all of `window`. `wanted` has an entry for each row of the query."""

    window: Window
    wanted: np.ndarray

    def on(self, rows: np.ndarray) -> Window:
        return replace(self.window, wanted=self.wanted[rows])


class Apart(NamedTuple):
    """The model runs on just the rows that are asked for, out of those of `window`."""

    window: Window
    arguments: RowArguments

    def on(self, rows: np.ndarray) -> Window:
        window, taken = self.window, rows
        if (training := window.statistics_from) is not None:
            length = max(len(rows), _FEWEST_TRACED_ROWS)
            # Only where their numbers differ can two traces tell the rows from their statistics.
            length += length == len(training.values[self.arguments.arrays[0]])
            taken = np.pad(rows, (0, length - len(rows)))
        wanted = np.arange(len(rows)) if len(taken) > len(rows) else None
        return replace(
            window, arguments=self.arguments.take(window.arguments, taken), wanted=wanted
        )


@dataclass(frozen=True)
class Query:
    """A question about the target on some rows.

    Attributes:
        arguments: The model's arguments for those rows alone.
        shape: The shape of one row's target.
        dependence: `path`, if all chunks must draw from the same keys, as parts of one series;
            `blocks`, if rows depend on each other but each chunk is drawn on its own.
        has_row_latents: Whether the target depends on something that each row draws afresh.
        has_new_members: Whether it depends on a plate that grew, or on a process at new points.
        has_paths: Whether a sample is the value of the target's site, and not a draw from each
            row's distribution.
        path_steps: How many steps a path takes to draw, if each outcome is fed back.
        order: Which of the rows of `windows` these are, if not all in turn.
        edits: What is done to each window, in turn.
    """

    windows: Windows
    arguments: Arguments
    num_rows: int
    shape: tuple[int, ...]
    dependence: Literal["none", "path", "blocks"] = "none"
    has_row_latents: bool = False
    has_new_members: bool = False
    has_paths: bool = False
    path_steps: int = 0
    order: np.ndarray | None = None
    edits: tuple[Callable[[Window], Window], ...] = ()

    def chunk(self, start: int, size: int) -> Window:
        """`size` rows from `start`; past the end, the last row is repeated."""
        indices = padded_indices(start, size, self.num_rows)
        window = self.windows.on(indices if self.order is None else self.order[indices])
        for edit in self.edits:
            window = edit(window)
        return window

    def edited(self, edit: Callable[[Window], Window]) -> Self:
        return replace(self, edits=(*self.edits, edit))

    def select(self, indices: np.ndarray) -> Self:
        """These rows alone, for the same compiled code."""
        order = indices if self.order is None else self.order[indices]
        return replace(self, order=order, num_rows=len(order))


def whole_query(
    window: Window, arguments: Arguments, wanted: np.ndarray, shape: tuple[int, ...]
) -> Query:
    """Of the entries `wanted` of `window`. `shape` is a row's, unless those are places."""
    if wanted.ndim > 1:
        # Rows that belong to another site than the target are not asked about.
        wanted = wanted[(wanted >= 0).reshape(len(wanted), -1).any(axis=1)]
        shape = wanted.shape[2:]
    return Query(Whole(window, wanted), arguments, len(wanted), shape)
