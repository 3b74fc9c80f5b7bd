"""New rows that each read only their own entries, and so may come in any order and company."""

from dataclasses import replace

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.minibatches import independent_rows
from bayesuq._analysis.validation import index_suspects, refuse_bad_indices
from bayesuq._conditioning.forward import Forward, RowClass
from bayesuq._errors import DataError
from bayesuq._model.bound import BoundModel
from bayesuq._queries.checks import (
    ancestors,
    grown_sites,
    require_groups_apart,
    require_rows_apart,
    require_settings_to_keep_rows,
    require_statistics_held,
    target_parameters,
)
from bayesuq._queries.matching import Matched, target_inputs
from bayesuq._queries.other_terms import refuse_row_factors, refuse_terms_on
from bayesuq._queries.places import every_row
from bayesuq._queries.query import Apart, Query, whole_query
from bayesuq._queries.row_classes import require_possible_class, row_class
from bayesuq._queries.window import Window


def exchangeable_query(matched: Matched) -> Query:
    bound = matched.bound
    found = _row_class(matched)
    refuse_row_factors(bound, heeded=found.terms if found else ())
    query, whole, grown = presented(matched)
    if grown and not _needs_training_rows(bound):
        require_settings_to_keep_rows(matched, grown)
    if matched.appended:
        require_groups_apart(matched, grown)
    refuse_terms_on(bound, whole, {*grown, *whole.latents.afresh}, matched.values)
    _refuse_bad_indices(matched, query, whole)
    require_possible_class(bound, whole)
    if not grown:
        _refuse_empty_one_hots(matched)
    return replace(
        query,
        has_row_latents=bool(ancestors(bound).intersection(whole.latents.afresh)),
        has_new_members=bool(grown & ancestors(bound)),
    )


def _row_class(matched: Matched) -> RowClass | None:
    """A simulated input is a stand-in until it is drawn, and so is no evidence."""
    return None if matched.simulated else matched.bound.derived(row_class)


def _needs_training_rows(bound: BoundModel) -> bool:
    """Whether the traces leave something open, which only the fit's own rows can settle."""
    return not rows_of(bound).reads <= {"statistic"}


def presented(matched: Matched) -> tuple[Query, Window, frozenset[str]]:
    """The query, a window on all its rows, and the latents that grew with the settings."""
    bound, rows, size = matched.bound, matched.rows, matched.size
    shape, own = bound.structure.sites[rows.target].outcome_shape[1:], tuple(dict(rows.latents))
    statistics = matched.for_statistics if "statistic" in rows.reads else None
    latents = Forward(own, row_class=_row_class(matched))
    window = Window(rows.targets, matched.arguments, None, statistics, latents)
    if _needs_training_rows(bound):
        whole = replace(window, arguments=rows.arguments.joined(bound.arguments, matched.arguments))
        grown = grown_sites(bound, whole) - {*own}
        require_rows_apart(matched, bound.arguments if grown else matched.training, whole)
        return (
            whole_query(whole, matched.arguments, every_row(bound, whole)[-size:], shape),
            whole,
            grown,
        )
    if statistics is None:
        independent_rows(bound, "Cannot predict, since")
    else:
        bound.derived(require_statistics_held)
    windows = Apart(window, rows.arguments)
    whole = windows.on(np.arange(size))
    return Query(windows, matched.arguments, size, shape), whole, grown_sites(bound, whole) - {*own}


def chunk_size(num_rows: int) -> int:
    """One of few sizes for checks, so that other numbers of rows need no compilation."""
    return 256 if num_rows <= 1024 else 4096


def _refuse_bad_indices(matched: Matched, query: Query, whole: Window) -> None:
    bound, size = matched.bound, chunk_size(matched.size)
    if not index_suspects(bound, matched.arguments):
        return
    if _needs_training_rows(bound):
        windows = {-matched.rows.size: whole}
    else:
        windows = {start: query.chunk(start, size) for start in range(0, matched.size, size)}
    for first_row, window in windows.items():
        refuse_bad_indices(bound, window.arguments, target_parameters, first_row, window)


def _refuse_empty_one_hots(matched: Matched) -> None:
    """A group past the end gets no effect at all, which is meant only if the fit had it too."""
    training, widths = matched.bound.arguments.arrays, matched.bound.structure.dataflow.one_hots
    for name in sorted(widths.keys() & matched.values.keys() - matched.hidden):
        old, new = training[name], matched.values[name]
        is_outside = (new < min(old.min(), 0)) | (new > max(old.max(), widths[name] - 1))
        if old.dtype.kind == "i" and name in target_inputs(matched.bound) and is_outside.any():
            first = tuple(np.argwhere(is_outside)[0])
            raise DataError(
                f"Argument {name!r} is {new[first]} in row {first[0]} (counting from 0), which a "
                f"one-hot of {widths[name]} turns into zeros. For a new group, also pass the "
                "larger number of groups."
            )
