"""Any site of the model on any rows, draw by draw."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.validation import refuse_bad_indices
from bayesuq._errors import DataError, InferenceError, UnsupportedModelError
from bayesuq._estimates.decided import row_places, undecided, values_at
from bayesuq._estimates.effects import require_same_units_to_respond
from bayesuq._estimates.expectation import draw_inputs
from bayesuq._estimates.groups import grouped_query, require_no_conditioning
from bayesuq._estimates.summary import chosen_sites
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import as_numbers, is_numbers, nest, select
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import data_size
from bayesuq._posterior.record import FitState
from bayesuq._queries.checks import target_parameters
from bayesuq._queries.matching import simulated_inputs, target_inputs
from bayesuq._queries.new_data import changed_query, future_of, query_of
from bayesuq._queries.query import Apart, Query, whole_query
from bayesuq._queries.sampled_times import time_argument
from bayesuq._queries.simulated import SimulatedInputs, with_simulated
from bayesuq._queries.window import Window
from bayesuq._runtime.blocks import map_blocks
from bayesuq._seeds import derive_key, split_key

_WORK_PER_BLOCK = 20_000_000
_FEWEST_TRACED_ROWS = 8


def simulate(
    state: FitState, data: Any, sites: Any, do: Any, seed: int, steps: Any, units: Any, groups: Any
) -> dict[str, np.ndarray]:
    bound, key = state.require_model(), derive_key(seed, "simulate")
    facts = bound.structure.sites
    wanted = chosen_sites(sites, [name for name, site in facts.items() if not site.is_factor])
    fixed = _read_do(bound, do)
    if units not in (None, "same", "new"):
        raise DataError(f"units must be 'same' or 'new'; got {units!r}.")
    bound = _aimed(bound, wanted)
    outcomes = {name: value for name, value in fixed.items() if name not in bound.layout}
    if data is not None and outcomes:
        unset = dict.fromkeys(bound.structure.observed_arguments(outcomes))
        data = nest(unset | select(bound.source.function, data)[0])
    query_on = partial(_query, bound, steps, units, state.draws.positions)
    query = with_simulated(bound, grouped_query(bound, data, groups, query_on), (), outcomes)
    is_fitted = query.arguments is bound.arguments or _keeps_rows(bound, query)
    if data is not None and not is_fitted:
        query = _with_absent_inputs(bound, data, query, wanted)
    window = _window(bound, query, wanted, is_fitted)
    if fixed:
        require_no_conditioning(bound, window, "do")
        latents = {name: value for name, value in fixed.items() if name in bound.layout}
        window = replace(window, latents=replace(window.latents, fixed=latents))
    if units == "same" and data is not None and is_fitted:
        require_same_units_to_respond(bound, window)
    try:
        places = {} if is_fitted else row_places(bound, window)
        reasons = undecided(state, bound, window, data, wanted, places, is_fitted)
        if sites is not None and reasons:
            raise DataError(
                f"Cannot simulate site {min(reasons)!r}, since {reasons[min(reasons)]}."
            )
        asked = tuple(name for name in wanted if name not in reasons)
        if data is not None:
            every = replace(window, targets=asked)
            refuse_bad_indices(bound, window.arguments, target_parameters, 0, every)
        found = _run(state, bound, window, {name: places.get(name, {}) for name in asked}, key)
    except ValueError as error:
        if isinstance(error, DataError) or not fixed:
            raise
        shapes = {name: facts[name].shape for name in fixed}
        raise DataError(
            f"The values in do= do not fit their sites on these rows ({error}). Give one number, "
            f"or an array of the site's shape; in the fit, {shapes}."
        ) from error
    for name in asked:
        if facts[name].role == "observed" and np.isnan(found[name]).any():
            raise InferenceError(
                f"Site {name!r} is NaN in some draws, since a parameter is out of range. Check "
                "these rows' inputs, and the values in do=."
            )
    return {name: found[name] for name in asked}


def _read_do(bound: BoundModel, do: Any) -> dict[str, np.ndarray]:
    if not isinstance(do, Mapping | None):
        raise DataError(f"do must map sites to values, as in {{'slope': 0}}; got {do!r}.")
    sites, fixed = bound.structure.sites, {}
    known = [name for name, site in sites.items() if name in bound.layout or site.holds_data]
    for name, value in (do or {}).items():
        if name not in known:
            hint = " To set an argument, pass it in data." * (name in bound.arguments.values)
            raise DataError(f"do= names {name!r}, which is none of the sample sites {known}.{hint}")
        own = bound.structure.observed_arguments([name])
        labels = next((v for n, v in bound.source.categories.items() if n in own), [])
        value = labels.index(value) if isinstance(value, str) and value in labels else value
        fixed[name] = np.asarray(as_numbers(value))
        if not is_numbers(fixed[name]) or not np.isfinite(fixed[name]).all():
            raise DataError(f"do= must give {name!r} {labels or 'finite numbers'}; got {value!r}.")
        span = sites[name].values
        if span and not np.isin(fixed[name], levels := range(span[0], sum(span))).all():
            raise DataError(f"do= must give {name!r} whole numbers in {levels}; got {value!r}.")
    return fixed


def _aimed(bound: BoundModel, wanted: list[str]) -> BoundModel:
    """At the last outcome that is wanted, which none of the others reads."""
    outcomes = [name for name, site in bound.structure.sites.items() if site.holds_data]
    chosen = [name for name in outcomes if name in wanted]
    if not outcomes or (bound.structure.targets and set(chosen) <= set(bound.structure.targets)):
        return bound
    return bound.aimed_at((chosen or outcomes)[-1])


def _query(bound: BoundModel, steps: Any, units: Any, positions: np.ndarray, data: Any) -> Query:
    if data is None and steps is None and units != "new":
        window = Window(bound.structure.targets, bound.arguments)
        return whole_query(window, bound.arguments, np.arange(1), ())
    rows, given = rows_of(bound), select(bound.source.function, data)[0]
    columns = {n: given[n] for n in rows.arguments.arrays if given.get(n) is not None}
    is_series = rows.kind == "series" and not bound.derived(time_argument)
    if steps is not None or (is_series and columns and units != "same"):
        if units is None and steps is None:
            _require_future(bound, columns)
        return future_of(bound, data, steps, positions)
    if columns or units == "new" or given.keys() & rows.arguments.counts or not rows.sites:
        return query_of(bound, data, units)
    if ignored := select(bound.source.function, data)[1]:
        raise DataError(f"The model takes none of {ignored}, but {list(bound.arguments.values)}.")
    return changed_query(bound, data)


def _require_future(bound: BoundModel, columns: Mapping[str, Any]) -> None:
    size, training = rows_of(bound).size, bound.arguments.values
    lengths = {len(column) for column in columns.values() if np.ndim(column)}
    inputs = [name for name in columns if name in target_inputs(bound) and np.ndim(columns[name])]
    repeats = [np.array_equal(np.asarray(columns[n])[:size], training[n]) for n in inputs]
    if size in lengths or (repeats and all(repeats)):
        raise DataError(
            f"These could be the series' {size:,} fitted rows, or rows that follow them. Pass "
            "units='same' with just the fitted rows, or units='new' with just those that follow."
        )


def _keeps_rows(bound: BoundModel, query: Query) -> bool:
    """Whether the query is of the fitted rows, with other values of some arguments."""
    window, rows = query.chunk(0, 1), rows_of(bound)
    if isinstance(query.windows, Apart) or window.arguments is not query.arguments:
        return False
    return len(window.arguments.values[rows.arguments.arrays[0]]) == rows.size


def _with_absent_inputs(bound: BoundModel, data: Any, query: Query, wanted: list[str]) -> Query:
    """The query simulates what its target reads. Other sites may read further outcomes."""
    given, facts = select(bound.source.function, data)[0], bound.structure.sites
    absent = [name for name in rows_of(bound).arguments.arrays if given.get(name) is None]
    parts = [
        f.value_from if f.role == "deterministic" else f.distribution_from
        for f in map(facts.__getitem__, wanted)
    ]
    read = names(frozenset().union(*parts), "argument")
    with suppress(UnsupportedModelError):
        return with_simulated(bound, query, simulated_inputs(bound, absent, read)[0])
    return query


def _window(bound: BoundModel, query: Query, wanted: list[str], is_fitted: bool) -> Window:
    """On all rows at once. Statistics are held even if only a deterministic site reads them."""
    size = query.num_rows
    if query.arguments is bound.arguments:
        return replace(query.chunk(0, 1), wanted=None)
    rows, window = rows_of(bound), query.chunk(0, size)
    if is_fitted:
        inputs = window.conditional if isinstance(window.conditional, SimulatedInputs) else None
        window = replace(window, wanted=None, conditional=inputs)
    elif isinstance(query.windows, Apart):
        padded = max(size, _FEWEST_TRACED_ROWS)
        window = replace(query.chunk(0, padded + (padded == rows.size)), wanted=np.arange(size))
    is_traced = set(rows.arguments.arrays) <= bound.arguments.arrays.keys()
    computes = any(bound.structure.sites[name].role == "deterministic" for name in wanted)
    if window.statistics_from or not (computes and is_traced and rows.kind == "independent"):
        return window
    per_row = (*rows.arguments.arrays, *rows.arguments.counts)
    settings = {n: v for n, v in window.arguments.values.items() if n not in per_row}
    training = bound.arguments.updated(settings)
    return replace(window, statistics_from=training, same_size=rows.size * is_fitted)


def _run(
    state: FitState, bound: BoundModel, window: Window, places: Mapping[str, Any], key: np.ndarray
) -> dict[str, np.ndarray]:
    positions = np.asarray(state.draws.positions, bound.dtype)
    count = len(positions)
    take = partial(draw_inputs, state, positions, [split_key(k, count) for k in split_key(key, 2)])
    work = data_size(bound) + sum(np.size(each) for each in window.arguments.arrays.values())
    block = max(1, min(_WORK_PER_BLOCK // work, 250, count))
    program = bound.compile(_draws, take(np.zeros(block, int)), window, places)
    return map_blocks(lambda indices: program.numpy(take(indices), window, places), count, block)


def _draws(bound: BoundModel, inputs: Any, window: Window, places: Mapping[str, Any]) -> Any:
    def draw(each: Any) -> dict[str, Any]:
        return values_at(bound, window, places, *each)

    return jax.lax.map(draw, inputs)
