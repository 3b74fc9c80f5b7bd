"""Rows that only sample a curve at rising times, as an ODE solver's do.

The solver steps from row to row, which traces cannot tell from a series. But its rows stay the same
when other times are put between them, and that can be tried.
"""

from dataclasses import replace

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.rows import reads_past
from bayesuq._analysis.trials import of_rows, unchanged
from bayesuq._errors import DataError
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._queries.checks import ancestors, cannot_predict, grown_sites, scores
from bayesuq._queries.matching import Matched, target_arguments, target_inputs
from bayesuq._queries.other_terms import refuse_row_factors, refuse_terms_on
from bayesuq._queries.query import Query, whole_query
from bayesuq._queries.window import Window

# An adaptive solver may take other steps between other times.
_TOLERANCE = 1e-4


def time_argument(bound: BoundModel) -> str | None:
    """The argument that holds those times, if the model's rows are of this kind."""
    rows, arrays = rows_of(bound), bound.arguments.arrays
    if rows.kind != "series" or rows.latents or reads_past(rows) or rows.size < 4:
        return None
    if not set(rows.arguments.arrays) <= set(arrays) or rows.reads & {
        "layout",
        "position",
        "process",
    }:
        return None
    inputs = sorted(target_inputs(bound) - target_arguments(bound))
    rising = [n for n in inputs if arrays[n].ndim == 1 and (np.diff(arrays[n]) > 0).all()]
    kept = np.flatnonzero(np.arange(rows.size) % 3 != 1)
    return rising[0] if rising and _keeps(bound, kept) else None


def _keeps(bound: BoundModel, kept: np.ndarray) -> bool:
    """Whether these training rows score as they do among all."""
    rows = rows_of(bound)
    whole = Window(rows.targets, bound.arguments)
    part = _window(bound, rows.arguments.take(bound.arguments, kept), bound.arguments)
    before, after = scores(bound, whole, part)
    return unchanged(bound, of_rows(before, kept), after, tolerance=_TOLERANCE)


def _window(bound: BoundModel, arguments: Arguments, training: Arguments) -> Window:
    rows = rows_of(bound)
    return Window(rows.targets, arguments, None, training if "statistic" in rows.reads else None)


def query_at_times(matched: Matched, name: str) -> Query:
    """The new rows, put in their places among the training rows."""
    bound, rows, training = matched.bound, matched.rows, matched.for_statistics
    refuse_row_factors(bound)
    old, new = training.values[name], matched.arguments.values[name]
    if new.min() < old[0] and not _keeps(bound, np.arange(1, rows.size)):
        raise DataError(
            f"Argument {name!r} reaches {new.min():g}, and the model starts from the fit's first "
            f"time, {old[0]:g}. Pass no earlier one."
        )
    # Equal rows share an entry, since a solver may fail on a step of no length.
    inputs = [
        matched.arguments.values[n].reshape(len(new), -1) for n in sorted(target_inputs(bound))
    ]
    _, distinct, entry = np.unique(np.hstack(inputs), True, True, axis=0)
    kept = np.flatnonzero(~np.isin(old, new))
    # Only where their numbers differ can two traces tell the rows from their statistics.
    taken = np.concatenate(
        [kept, rows.size + distinct, [0] * (len(kept) + len(distinct) == rows.size)]
    ).astype(int)
    times = np.concatenate([old[kept], new[distinct], [2 * max(old[-1], new.max()) - old[0]]])[
        : len(taken)
    ]
    order = np.argsort(times, kind="stable")
    merged = rows.arguments.take(rows.arguments.joined(training, matched.arguments), taken[order])
    window, places = (
        _window(bound, merged.updated({name: times[order]}), training),
        np.argsort(order),
    )
    grown = grown_sites(bound, window)
    refuse_terms_on(bound, window, grown, matched.values)
    after, before = scores(bound, window)[0], scores(bound, Window(rows.targets, training))[0]
    if not unchanged(
        bound, of_rows(before, kept), of_rows(after, places[: len(kept)]), tolerance=_TOLERANCE
    ):
        raise cannot_predict(
            "the training rows change when these rows are put among them",
            "For the rows that follow the training rows, use forecast",
        )
    shape = bound.structure.sites[rows.target].outcome_shape[1:]
    query = whole_query(window, matched.arguments, places[len(kept) + entry.ravel()], shape)
    return replace(query, has_new_members=bool(grown & ancestors(bound)))
