"""From the data that a user passes to the query that answers for it, or a refusal."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding, listed
from bayesuq._analysis.minibatches import row_coupling
from bayesuq._analysis.validation import index_suspects, refuse_bad_indices, require_order
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import Arguments, select
from bayesuq._model.bound import BoundModel
from bayesuq._model.indexes import is_reordered, read_dates
from bayesuq._queries.checks import ancestors, grown_sites, require_rows_unmoved, target_parameters
from bayesuq._queries.exchangeable import exchangeable_query
from bayesuq._queries.forecast import future_query, padded_future_query
from bayesuq._queries.gaps import with_gaps_smoothed
from bayesuq._queries.joint_rows import GivenOthers, is_joint_target
from bayesuq._queries.matching import (
    Matched,
    given_as_none,
    inputs_of,
    match_fitted_rows,
    match_inputs,
    match_training,
    simulated_inputs,
    target_rows,
)
from bayesuq._queries.other_terms import refuse_row_factors
from bayesuq._queries.places import every_row
from bayesuq._queries.process import process_query
from bayesuq._queries.query import Apart, Query, whole_query
from bayesuq._queries.sampled_times import query_at_times, time_argument
from bayesuq._queries.simulated import with_simulated
from bayesuq._queries.window import Window
from bayesuq._runtime.code_hash import digest

_NUM_TRIED_DRAWS = 5


def query_of(
    bound: BoundModel, data: Any, units: str | None = None, positions: np.ndarray | None = None
) -> Query:
    """Of the rows of `data`, or of the fitted ones for `None`. `positions` are the fit's draws.

    `units` says whether rows keep the latents that were fitted to them.
    """
    if units not in (None, "same", "new"):
        raise DataError(f"units must be 'same' or 'new'; got {units!r}.")
    if data is None and units != "new":
        return with_gaps_smoothed(bound, fitted_query(bound), positions)
    rows, given = rows_of(bound), select(bound.source.function, data)[0]
    has_rows = not given.keys().isdisjoint(rows.arguments.arrays)
    if (
        rows.kind == "series"
        and not has_rows
        and (longer := _longer_series(bound, data, positions))
    ):
        return longer
    is_fixed = rows.kind in ("series", "field", "unknown")
    is_implied = units is None and given and (rows.kind == "field" or (is_fixed and not has_rows))
    if rows.sites and (is_implied or (units == "same" and (is_fixed or rows.latents))):
        return changed_query(bound, data)
    if rows.kind == "series" and (times := bound.derived(time_argument)):
        return query_at_times(match_inputs(bound, data), times)
    if target_rows(bound).kind in ("series", "field"):
        raise rows.finding.refusal("Cannot predict, since")
    matched = match_training(bound) if data is None else match_inputs(bound, data)
    if units is None and rows.kind == "independent":
        _require_units(matched)
    return process_query(matched) if matched.rows.kind == "process" else _apart(matched, data)


def _apart(matched: Matched, data: Any) -> Query:
    query, bound = exchangeable_query(matched), matched.bound
    for site in matched.simulated:
        # Drawing an input is predicting it, so the same checks hold.
        own = exchangeable_query(match_inputs(bound.aimed_at(site), data, matched.size))
        query = replace(query, has_new_members=query.has_new_members or own.has_new_members)
    return with_simulated(bound, query, matched.simulated)


def changed_query(bound: BoundModel, data: Any) -> Query:
    """Of the fitted rows, with their latents, and with the arguments in `data` replaced."""
    for name, column in select(bound.source.function, data)[0].items():
        if is_reordered(column, bound.source.index) and own_latents(bound):
            raise DataError(
                "To keep their fitted latents, the rows must be in the fit's order, and the pandas "
                f"index of {name!r} has another. Reorder it with .loc[the training data's index]; "
                "or to match by position, pass it after .to_numpy()."
            )
    absent, simulated = given_as_none(bound, data), tuple[str, ...]()
    if absent := absent - bound.structure.observed_arguments(bound.structure.targets):
        simulated, inputs = simulated_inputs(bound, absent, inputs_of(bound, [bound.target]))
        if needed := absent & inputs:
            raise DataError(
                f"Argument {min(needed)!r} is None, but no site can draw it row by row. Give it a "
                "value, or leave it out to keep the fit's."
            )
    return with_simulated(bound, fitted_query(bound, match_fitted_rows(bound, data)), simulated)


def own_latents(bound: BoundModel) -> list[str]:
    """The latents that each row has of its own, and that its target reads; not imputed values."""
    sites, gaps = bound.structure.sites, bound.arguments.static.gaps
    own = [name for name, _ in rows_of(bound).latents if name in ancestors(bound)]
    return [name for name in own if name not in gaps and not sites[name].masked]


def _require_units(matched: Matched) -> None:
    """Refuse rows that may be the fitted ones, if it would matter."""
    size, numbers = (
        matched.rows.size,
        [matched.values.get(n) for n in matched.rows.arguments.numberings],
    )
    names_fitted = any(
        each is not None and each.min() < size and not np.array_equal(each, np.arange(len(each)))
        for each in numbers
    )
    is_new = any(each is not None and each.min() >= size for each in numbers)
    if (own := own_latents(matched.bound)) and (
        names_fitted or (matched.size == size and not is_new)
    ):
        raise DataError(
            f"Each row has its own {listed(own)}, and these could be the {size:,} fitted rows or "
            "new ones. Pass units='same', with all the fitted rows in order, to keep each one's "
            "fitted values; or units='new' to draw them afresh."
        )


def _longer_series(bound: BoundModel, data: Any, positions: Any) -> Query | None:
    """A series given only a greater length: its fitted rows, and then those that follow."""
    rows, given = rows_of(bound), select(bound.source.function, data)[0]
    counts = [given[name] for name in rows.arguments.counts if name in given]
    if not (counts and isinstance(counts[0], Integral) and int(counts[0]) > rows.size):
        return None
    query = future_query(match_inputs(bound, data, int(counts[0]) - rows.size), _few(positions))
    if query.has_paths:
        raise rows.finding.refusal("Cannot predict, since")
    window = query.chunk(0, 1)
    whole = whole_query(window, query.arguments, every_row(bound, window), query.shape)
    return replace(query, windows=whole.windows, num_rows=whole.num_rows)


def fitted_query(bound: BoundModel, arguments: Arguments | None = None) -> Query:
    """Of the training rows, each with its own fitted latents; perhaps on other `arguments`."""
    rows, facts = rows_of(bound), bound.structure.sites[bound.target]
    window = Window(bound.structure.targets, arguments or bound.arguments)
    if not facts.shape:
        raise Finding(
            "predict",
            f"site {bound.target!r} observes one number, not rows",
            remedy="Give it an axis of length 1",
        ).refusal("Cannot predict, since")
    if rows.sites:
        refuse_row_factors(bound, fitted=True)
    if arguments is not None:
        window = _on_other_arguments(bound, window)
    elif rows.kind == "process" and is_joint_target(bound):
        # The process is integrated out, so its fitted values are found by conditioning.
        return process_query(match_training(bound))
    elif rows.is_proved and not rows.latents and not row_coupling(bound):
        return Query(
            Apart(window, rows.arguments), window.arguments, rows.size, facts.outcome_shape[1:]
        )
    wanted = (
        every_row(bound, replace(window, arguments=bound.arguments))
        if rows.is_rearranged
        else np.arange(facts.shape[0])
    )
    if is_joint_target(bound):
        window = replace(window, conditional=GivenOthers())
    query = whole_query(window, window.arguments, wanted, facts.outcome_shape[1:])
    return replace(query, has_paths=is_joint_target(bound))


def _require_same_field(bound: BoundModel, arguments: Arguments) -> None:
    """The fitted field would not follow a change to what its prior reads, such as the map."""
    sites, old, new = bound.structure.sites, bound.arguments.values, arguments.values
    for site in rows_of(bound).causes.keys() - set(bound.row_terms):
        for name in sorted(names(sites[site].density_from, "argument")):
            if np.ndim(old[name]) and not np.array_equal(old[name], new[name]):
                raise DataError(
                    f"Argument {name!r} differs from the fit's, and the prior {site!r} reads it. "
                    "The field was fitted for the old values: keep those, or fit again."
                )


def _on_other_arguments(bound: BoundModel, window: Window) -> Window:
    rows, arguments = rows_of(bound), window.arguments
    if grown := grown_sites(bound, window):
        raise DataError(
            f"With these arguments site {min(grown)!r} has more elements than in the fit. To keep "
            "the fitted rows' latents, keep the fit's sizes."
        )
    if index_suspects(bound, arguments):
        refuse_bad_indices(bound, arguments, target_parameters, 0, window)
    old, new = bound.arguments.values, arguments.values
    if rows.kind == "field":
        _require_same_field(bound, arguments)
    changed = {
        n: old[n] for n in rows.arguments.arrays if digest(old[n]).text != digest(new[n]).text
    }
    if changed.keys() - arguments.arrays.keys() and rows.kind != "series":
        require_rows_unmoved(bound, window, tuple(changed))
    if not changed.keys() & arguments.arrays.keys() or rows.is_proved:
        return window
    training = arguments.updated(
        {n: value for n, value in changed.items() if n in arguments.arrays}
    )
    return replace(window, statistics_from=training, same_size=rows.size)


def future_of(
    bound: BoundModel,
    data: Any = None,
    steps: Any = None,
    positions: np.ndarray | None = None,
    *,
    pad: bool = False,
) -> Query:
    """Of the rows that follow the training rows: those of `data`, or so many `steps`.

    With `pad`, its window may run on past them.
    """
    rows = target_rows(bound)
    if steps is not None and (
        isinstance(steps, bool) or not isinstance(steps, Integral) or int(steps) < 1
    ):
        raise DataError(f"steps must be a whole number of at least 1; got {steps!r}.")
    if steps is None and (data is None or isinstance(data, Integral)):
        raise DataError("Say what to forecast: the rows that follow, or their number, as steps=3.")
    given, ignored = select(bound.source.function, data)
    if ignored and not given and isinstance(data, Mapping) and not read_dates(data):
        raise DataError(
            f"The model takes none of {ignored}. Its arguments: {list(bound.source.values)}."
        )
    if rows.kind == "field":
        raise rows.finding.refusal("Cannot forecast, since")
    matched = match_inputs(bound, data, None if steps is None else int(steps))
    if steps is None and matched.values.keys().isdisjoint(matched.rows.arguments.arrays):
        raise DataError("A count does not say how many rows follow. Pass them, or use steps=.")
    if rows.kind == "series":
        require_order(bound, read_dates(data))
        return (padded_future_query if pad else future_query)(matched, _few(positions))
    if steps and rows.kind == "independent" and bound.structure.sites[rows.target].shape[1:]:
        claim = f"site {rows.target!r} is independent along its first axis, so that is not time"
        finding = Finding("forecast", claim, remedy="Give a panel the shape (steps, series)")
        raise finding.refusal("Cannot forecast:")
    if rows.kind == "process":
        return process_query(matched)
    try:
        return _apart(matched, data)
    except UnsupportedModelError:
        if "opaque" not in rows.reads or matched.simulated:
            raise
    # NumPy may read the rows in order, which no trace shows.
    require_order(bound, read_dates(data), is_series=True)
    return future_query(matched, _few(positions))


def _few(positions: np.ndarray | None) -> np.ndarray | None:
    if positions is None:
        return None
    return positions[np.linspace(0, len(positions) - 1, _NUM_TRIED_DRAWS).astype(int)]
