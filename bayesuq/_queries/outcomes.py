"""The target in some data, as its site sees it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.validation import outside_support
from bayesuq._families.censoring import with_bounds
from bayesuq._families.wrappers import scorable
from bayesuq._model.bound import BoundModel
from bayesuq._model.gaps import require_nan_as_given
from bayesuq._model.missing import without_nan
from bayesuq._queries.checks import grown_sites
from bayesuq._queries.exchangeable import chunk_size, presented
from bayesuq._queries.factor_censoring import censored_by_factors
from bayesuq._queries.forecast import continuation, following
from bayesuq._queries.matching import match_fitted_rows, match_outcomes, target_rows
from bayesuq._queries.places import every_row
from bayesuq._queries.query import Apart, Query, whole_query
from bayesuq._queries.window import Window


def observed(
    bound: BoundModel, data: Any = None, positions: np.ndarray | None = None
) -> np.ndarray:
    """(rows, ...), masked where it is NaN, censored, or masked by the model.

    `positions` are the fit's draws, if there are any yet.
    """
    query, exact = _query(bound, data), bound.astype("float64")
    size, position = chunk_size(query.num_rows), np.zeros(bound.size, exact.dtype)

    def evaluate(start: int) -> Any:
        inputs = (position, query.chunk(start, size))
        return exact.compile(_observed, *inputs, quick=True).numpy(*inputs)

    parts = map(evaluate, range(0, query.num_rows, size))
    (raw, value, lower, upper), scored, inside = jax.tree.map(
        lambda *each: np.concatenate(each)[: query.num_rows], *parts
    )
    scored = np.broadcast_to(
        scored.reshape(scored.shape + (1,) * (raw.ndim - scored.ndim)), raw.shape
    )
    own = sorted(bound.structure.observed_arguments(bound.structure.targets))
    if data is not None and not rows_of(bound).is_rearranged:
        given = {
            name: query.arguments.values[name]
            for name in own
            if np.ndim(query.arguments.values[name])
        }
        require_nan_as_given(bound.structure, given, raw, scored)
    if not inside.all():
        raise outside_support(bound.target, " and ".join(map(repr, own)), raw, inside)
    if (np.isinf(lower) & np.isinf(upper)).any():
        value, lower, upper = censored_by_factors(bound, query, (value, lower, upper), positions)
    return with_bounds(value, lower, upper)


def _query(bound: BoundModel, data: Any) -> Query:
    """One on the rows of `data` with the outcomes that they were given, to be read."""
    rows, facts = rows_of(bound), bound.structure.sites[bound.target]
    if data is None or (rows.kind in ("field", "unknown") and rows.sites):
        arguments = (
            bound.arguments if data is None else match_fitted_rows(bound, data, outcomes=True)
        )
        window = Window(bound.structure.targets, arguments)
        if rows.is_proved and not rows.latents:
            return Query(
                Apart(window, rows.arguments), arguments, rows.size, facts.outcome_shape[1:]
            )
        wanted = every_row(bound, window) if rows.is_rearranged else np.arange(facts.shape[0])
        return whole_query(window, arguments, wanted, facts.outcome_shape[1:])
    matched = match_outcomes(bound, data)
    if target_rows(bound).kind == "independent":
        return presented(matched)[0]
    window = continuation(matched, matched.arguments)
    grown_sites(matched.bound, window)
    return following(matched, window)


def _observed(bound: BoundModel, position: Any, window: Window) -> tuple[Any, ...]:
    written = window.site(bound, position)
    site = without_nan(written)
    distribution, scored = site.outcome
    value, *bounds = site.bounded_value
    # Only labels and counts have a support that no parameter can move.
    inside = distribution.support(value) if distribution.is_discrete else jnp.ones_like(scored)
    return (value, scorable(distribution, value), *bounds), written.outcome[1], inside | ~scored
