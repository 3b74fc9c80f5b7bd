"""Censoring that a model writes as a mask on its target and another term for the masked rows.

If that term is the log probability of an interval under the target's own distribution, at every
position tried, then the row's outcome is known to lie in that interval.
"""

from itertools import permutations
from typing import Any

import jax
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.minibatches import factors_of_rows
from bayesuq._analysis.rough_prior import rough_prior_positions
from bayesuq._analysis.trials import trial, trial_positions
from bayesuq._analysis.untraced import scalar_constants
from bayesuq._families.tails import log_mass
from bayesuq._model.arguments import is_frame, is_numbers
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import unscaled_log_prob
from bayesuq._queries.query import Query
from bayesuq._queries.window import Window

Bounded = tuple[np.ndarray, np.ndarray, np.ndarray]
_NUM_POSITIONS = 8
_MAX_COLUMNS = 5
# Further out, a term such as log(1 - cdf + 1e-10) no longer tells its tail.
_FAR = -12.0
# Nearer to zero, any term looks like any other.
_TELLING = 1e-4


def terms_for_masked_rows(bound: BoundModel) -> tuple[str, ...]:
    """The other sites that may score the rows which the target's mask leaves out."""
    structure, target = bound.structure, bound.structure.target
    if target is None or not rows_of(bound).sites or not structure.sites[target].masked:
        return ()
    flags = [
        name
        for name in structure.row_sites
        if name != target and structure.sites[name].family.startswith("Bernoulli")
        if structure.sites[name].masked and structure.ancestors(name) == structure.ancestors(target)
    ]
    return (*factors_of_rows(bound), *flags)


def censored_by_factors(bound: BoundModel, query: Query, outcomes: Bounded, draws: Any) -> Bounded:
    """The query's values and bounds, with those of the masked rows that other terms score."""
    if not (names := terms_for_masked_rows(bound)):
        return outcomes
    window = query.chunk(0, query.num_rows)
    found = _intervals(bound, window, names, draws) if outcomes[0].ndim == 1 else None
    if found is None:
        if not any(bound.structure.sites[name].is_factor for name in names):
            return outcomes
        raise Finding(
            "scores",
            f"the factor {names[0]!r} scores rows that the mask of {bound.target!r} leaves out, "
            "and is not the log probability of a tail or an interval of its distribution",
            "tested",
            "Write it with dist.RightCensoredDistribution, or its left or interval form",
        ).refusal("Cannot score every row, since")
    lower, upper = found if window.wanted is None else found[:, window.wanted]
    is_censored = (
        np.isinf(outcomes[1]) & np.isinf(outcomes[2]) & (np.isfinite(lower) | np.isfinite(upper))
    )
    value = np.where(np.isfinite(lower), lower, upper)
    return tuple(  # type: ignore[return-value]
        np.where(is_censored, new, old).astype(old.dtype)
        for new, old in zip((value, lower, upper), outcomes, strict=True)
    )


def _intervals(
    bound: BoundModel, window: Window, names: tuple[str, ...], draws: Any
) -> np.ndarray | None:
    """(2, rows) for every row of the window; `None` if the terms are those of no interval."""
    positions = _positions(bound, draws)
    value, is_scored, terms = trial(bound, _terms, window, positions=positions, names=names)
    value, is_masked = value[:, 0].astype(float), ~is_scored[:, 0] | np.isnan(value[:, 0])
    candidates = _candidates(bound, window, value, is_masked)
    try:
        masses = trial(bound, _log_masses, window, candidates, positions=positions)
    except NotImplementedError:
        return None
    masses = np.where(is_masked[:, None], masses, 0)
    actual: Any
    if all(term.shape[:-1] == value.shape for term in terms):
        actual = sum(terms)
    else:  # Their sum is all that is known, so every row must be censored in the same way.
        actual = sum(term.reshape(-1, len(positions)).sum(axis=0, keepdims=True) for term in terms)
        masses = masses.sum(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        is_close = np.isclose(masses, actual, 1e-4, 1e-7)
        is_moot = np.isnan(actual) | ((masses < _FAR) & (actual < _FAR))
    fits = (is_close | is_moot).all(axis=-1)
    support = (is_close & np.isfinite(actual) & (np.abs(actual) > _TELLING)).sum(axis=-1) * fits
    is_told = (support.max(axis=0) > 1) | ~(np.abs(actual) > _TELLING).any(axis=-1)
    if not (fits.any(axis=0) & is_told).all():
        return None
    # A row that cannot tell two intervals apart takes the one that more rows have.
    merit = np.where(fits, support + support.sum(axis=1, keepdims=True) / (support.sum() + 1), -1)
    chosen = np.where(actual.any(axis=-1), merit.argmax(axis=0), 0)
    return candidates[np.broadcast_to(chosen, value.shape), :, np.arange(len(value))].T


def _positions(bound: BoundModel, draws: np.ndarray | None) -> np.ndarray:
    noise = np.random.default_rng(0).normal(size=(_NUM_POSITIONS, bound.size))
    if draws is not None:
        return draws[np.linspace(0, len(draws) - 1, _NUM_POSITIONS).astype(int)] * (
            1 + 0.01 * noise
        )
    return np.vstack(
        [*trial_positions(bound.astype("float64")), rough_prior_positions(bound, noise / 2)]
    )


def _candidates(
    bound: BoundModel, window: Window, value: np.ndarray, is_masked: np.ndarray
) -> np.ndarray:
    """(candidates, 2, rows) intervals whose ends the model could have used. The first is all."""
    columns = [value, *[value - 1] * rows_of(bound).sites[window.target].is_discrete]
    for given in window.arguments.values.values():
        for column in [given[n].to_numpy() for n in given] if is_frame(given) else [given]:
            if is_numbers(column) and column.shape == value.shape and column.dtype != bool:
                columns += (
                    []
                    if any(np.array_equal(column, c, equal_nan=True) for c in columns)
                    else [column]
                )
    ends, endless = [*columns, *scalar_constants(bound)], np.inf
    is_top = value == np.max(value, where=is_masked & ~np.isnan(value), initial=-np.inf)
    intervals = [
        (-endless, endless),
        *((end, endless) for end in ends),
        *((-endless, end) for end in ends),
    ]
    intervals += [(np.where(is_top, value, -endless), np.where(is_top, endless, value))]
    intervals += permutations(columns[:_MAX_COLUMNS], 2)
    return np.array([np.broadcast_arrays(*interval, value)[:2] for interval in intervals], float)


def _terms(bound: BoundModel, position: Any, window: Window, *, names: tuple[str, ...]) -> Any:
    sites = window.sites(bound, position)
    target = window.pick(sites, np.arange(len(sites[window.target].value)))
    return target.value, target.outcome[1], [unscaled_log_prob(sites[name]) for name in names]


def _log_masses(bound: BoundModel, position: Any, window: Window, candidates: Any) -> Any:
    sites = window.sites(bound, position)
    family = window.pick(sites, np.arange(candidates.shape[-1])).outcome[0]
    return jax.vmap(lambda ends: log_mass(family, *ends))(candidates)
