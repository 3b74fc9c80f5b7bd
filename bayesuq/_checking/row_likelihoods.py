"""Each row's log likelihood at each draw, as its scheme defines it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._checking.schemes import Part, Scheme
from bayesuq._conditioning.conditional import Given
from bayesuq._conditioning.enumerated import Enumerated
from bayesuq._conditioning.gaussian import Gaussian
from bayesuq._conditioning.weighted import Weighted
from bayesuq._errors import UnsupportedModelError
from bayesuq._families.censoring import with_bounds
from bayesuq._families.joint import is_joint
from bayesuq._families.wrappers import scorable
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.sites import Site, per_row, unscaled_log_prob
from bayesuq._model.source import Batch
from bayesuq._queries.row_factors import Censoring, with_censored_rows, with_row_factors
from bayesuq._queries.selection import on_rows, row_by_row
from bayesuq._seeds import split_key

_VALUES_AT_ONCE = 25_000_000


def row_likelihoods(
    scheme: Scheme, positions: np.ndarray, key: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row by row, two arrays (draws,): its log likelihood, and its term in the fit."""
    count, total = len(positions), scheme.size
    size = min(total, max(1, _VALUES_AT_ONCE // count))
    order = np.arange(total) if scheme.order is None else scheme.order
    for start in range(0, total, size):
        rows = np.broadcast_to(np.resize(order[start : start + size], size), (count, size))
        inputs = positions, split_key(key, count), rows
        plain, counted = at_positions(scheme.bound, _some_rows, inputs, parts=scheme.parts)
        for row in range(min(size, total - start)):
            yield plain[:, row].astype(float), counted[:, row].astype(float)


def _some_rows(
    bound: BoundModel, inputs: Any, data: Batch, *, parts: tuple[Part, ...]
) -> list[Any]:
    position, key, rows = inputs
    given = Given.at(bound, position, data)
    sites = given.sites({})
    found = [_of_part(bound, given, sites, key, part) for part in parts]
    return [jnp.concatenate(terms)[rows] for terms in zip(*found, strict=True)]


def _of_part(bound: BoundModel, given: Given, sites: dict[str, Site], key: Any, part: Part) -> Any:
    solver, target = part.solver, part.sites[0]

    def terms(sites: dict[str, Site], names: tuple[str, ...] = part.sites + part.factors) -> Any:
        sites = with_censored_rows(bound, sites, given.data)
        return sum((_terms(sites[name], part.size) for name in names), jnp.zeros((2, part.size)))

    if isinstance(solver, Gaussian) or (
        isinstance(solver, Enumerated) and solver.plan.is_chain and part.is_ahead
    ):
        return terms(sites, part.factors) + per_row(solver.one_step_ahead(given, target), part.size)
    if isinstance(solver, Enumerated):
        summed = tuple(name for name in part.sites + part.factors if name in solver.plan.units)
        plain, term = solver.without_each_row(given, summed)
        weights = 1.0 if given.data.weights is None else given.data.weights
        rest = tuple(name for name in part.sites + part.factors if name not in summed)
        return terms(sites, rest) + jnp.stack([plain, term * weights])
    if (own := given.data.state(Weighted)) is None:
        return terms(sites)
    scored = bound.structure.row_factors + part.sites
    others = tuple(name for name in bound.row_terms if name not in scored)

    def with_and_without(sites: dict[str, Site]) -> list[Any]:
        rest = terms(sites, others)[1]
        return [rest, *(rest + terms(sites))]

    without, *both = own.log_means(given, key, with_and_without)
    return jnp.stack(both) - without


def _terms(site: Site, size: int) -> Any:
    """(2, rows) without its scale, and with it."""
    if site.role == "observed" and jnp.ndim(site.value):
        if is_joint(site.distribution) and jnp.ndim(site.value) == 1 and site.known is None:
            site = replace(site, known=True)  # Each element is then given all the others.
        site = replace(row_by_row(site), scale=site.scale)
    return jnp.stack([per_row(unscaled_log_prob(site), size), per_row(site.log_prob, size)])


def scored_outcomes(scheme: Scheme, position: np.ndarray) -> tuple[np.ndarray, bool]:
    """The scored rows' outcomes, as `Posterior.observed` gives them, and whether all are discrete.

    Sites that are scored jointly stand side by side. Those scored in turn are padded to one width.
    """
    bound = scheme.bound
    inputs = position.astype(bound.dtype), bound.data
    found = bound.compile(_outcomes, *inputs, quick=True, names=scheme.sites).numpy(*inputs)
    *bounded, is_discrete = zip(*found, strict=True)
    joined = [
        _joined(scheme, each, blank)
        for each, blank in zip(bounded, (0, -np.inf, np.inf), strict=True)
    ]
    if censoring := bound.data.state(Censoring):
        lower, upper = map(np.asarray, censoring)
        ends = np.where(np.isfinite(lower), lower, np.where(np.isfinite(upper), upper, 0))
        joined = [np.where(joined[1] == joined[2], joined[0], ends), lower, upper]
    return with_bounds(*joined), bool(np.all(is_discrete))


def target_outcomes(bound: BoundModel, positions: np.ndarray) -> tuple[np.ndarray, bool]:
    """`scored_outcomes` of the target alone. `positions` are the fit's draws."""
    part = Part((bound.target,), math.prod(bound.structure.sites[bound.target].shape[:1]))
    with suppress(UnsupportedModelError):
        bound = with_row_factors(bound, positions)[0]
    return scored_outcomes(Scheme(bound, (part,), ""), positions[0])


def _joined(scheme: Scheme, arrays: Any, blank: float) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    flat = [array.reshape(len(array), -1) for array in arrays]
    if len(scheme.parts) == 1:
        return np.hstack(flat)
    width = max(each.shape[1] for each in flat)
    whole = np.vstack(
        [np.pad(a, [(0, 0), (0, width - a.shape[1])], constant_values=blank) for a in flat]
    )
    whole = whole if scheme.order is None else whole[scheme.order]
    return whole[:, 0] if width == 1 else whole


def _outcomes(
    bound: BoundModel, position: Any, data: Batch, *, names: tuple[str, ...]
) -> list[Any]:
    sites, found = bound.sites(position, data), []
    for site in map(sites.__getitem__, names):
        site = on_rows(site, jnp.arange(len(site.value))) if site.scanned else site
        (value, lower, upper), distribution = site.bounded_value, site.outcome[0]
        parts = jnp.broadcast_arrays(scorable(distribution, value), lower, upper)
        found.append((*map(jnp.atleast_1d, parts), distribution.is_discrete))
    return found
