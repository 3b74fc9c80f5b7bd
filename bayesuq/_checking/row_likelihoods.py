"""Each row's log likelihood at each draw, with the row's own latents integrated out.

A latent that belongs to one row moves far when that row is left out, which importance weights
cannot follow. So each draw's value is joined by fresh ones, and the row's likelihood is averaged
over them all. Since the draw's own value is among them, one over that average is an exact weight
for leaving the row out, however few they are; too few only show as a high Pareto k.
"""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import biject_to

from bayesuq._analysis.rows import IndependentRows, row_structure
from bayesuq._checking.shared_discrete import summed_terms
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import flatten, this_step
from bayesuq._model.evaluation import at_positions
from bayesuq._model.sites import Message, Site, bijection_of, run_model
from bayesuq._model.source import Batch
from bayesuq._posterior.observations import unscaled_log_prob
from bayesuq._rewriting.discrete import continuous_part, summed_out
from bayesuq._seeds import split_key

RowLatents = tuple[tuple[str, int], ...]

_NUM_FRESH = 32
_VALUES_AT_ONCE = 25_000_000


def row_latents(bound: BoundModel) -> RowLatents:
    """The latents that have an entry per row, with that axis, if they can be integrated out."""
    rows, sites = row_structure(bound), bound.structure.sites
    latents = dict(rows.latents) if isinstance(rows, IndependentRows) else {}
    for name, site in sites.items():
        if name in latents and (site.masked or not site.can_sample):
            return ()
        if site.parents & latents.keys() and name not in (*latents, *bound.structure.row_sites):
            return ()
    return () if _reads_discrete(bound, latents) else tuple(latents.items())


def _reads_discrete(bound: BoundModel, apart_from: Collection[str] = ()) -> bool:
    discrete = set(bound.structure.discrete).difference(apart_from)
    return bool(discrete) and not discrete.isdisjoint(bound.structure.sites[bound.target].reads)


def _are_classes(bound: BoundModel, latents: RowLatents) -> bool:
    """Whether each row has one value of each, which can be summed over exactly."""
    sites = bound.structure.sites
    return all(sites[name].values and len(sites[name].shape) == 1 for name, _ in latents)


def row_likelihoods(
    bound: BoundModel, positions: np.ndarray, latents: RowLatents, key: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row by row, two arrays (draws,): the target's log likelihood, and its term in the fit."""
    count, num_rows = len(positions), bound.num_rows or 0
    size = min(num_rows, max(1, _VALUES_AT_ONCE // count))
    summed_target = None
    if _reads_discrete(bound) and (not latents or _are_classes(bound, latents)):
        summed_target, positions = bound.target, continuous_part(bound, positions)
        bound, latents = summed_out(bound.astype("float64")), ()
    settings = {"latents": latents, "size": size, "summed_target": summed_target}
    moments = np.stack([positions.mean(axis=0), positions.std(axis=0)])
    shared = np.broadcast_to(moments, (count, *moments.shape)) if latents else None
    for start in range(0, num_rows, size):
        inputs = (positions, split_key(key, count), np.full(count, start), shared)
        plain, counted = at_positions(bound, _some_rows, inputs, **settings)
        for row in range(min(size, num_rows - start)):
            yield plain[:, row].astype(float), counted[:, row].astype(float)


def _some_rows(
    bound: BoundModel,
    inputs: Any,
    data: Batch,
    *,
    latents: RowLatents,
    size: int,
    summed_target: str | None,
) -> list[Any]:
    position, key, start, moments = inputs
    if summed_target:
        both = summed_terms(bound, position, data, summed_target)
    elif latents:
        both = _integrated(bound, position, key, moments, data, dict(latents))
    else:
        both = _target_terms(bound.sites(position, data)[bound.target])
    return [term.take(start + jnp.arange(size), mode="clip") for term in both]


def _by_row(terms: Any, axis: int = 0) -> Any:
    return jnp.moveaxis(terms, axis, 0).reshape(terms.shape[axis], -1).sum(axis=1)


def _target_terms(site: Site) -> list[Any]:
    return [_by_row(unscaled_log_prob(site)), _by_row(site.log_prob)]


def _integrated(
    bound: BoundModel, position: Any, key: Any, moments: Any, data: Batch, axes: dict[str, int]
) -> list[Any]:
    """Half of the fresh values come from the prior, and half from around the row's posterior."""
    owner = np.full(bound.size, -1)
    for name, axis in axes.items():
        block = bound.layout[name]
        owner[block.start : block.stop] = np.indices(block.shape)[axis].ravel()
    own, (centre, width) = owner >= 0, moments
    others = [name for name in bound.structure.row_sites if name != bound.target]

    def weighed(point: Any) -> list[Any]:
        sites = bound.sites(point, data)
        log_weight = sum(_by_row(sites[name].log_prob) for name in others)
        log_weight += sum(_by_row(sites[name].log_prob, axis) for name, axis in axes.items())
        proposal = sum(_by_row(unscaled_log_prob(sites[n]), axis) for n, axis in axes.items())
        if not any(sites[name].distribution.is_discrete for name in axes):
            near = jax.scipy.stats.logistic.logpdf(point, centre, width)
            near = jnp.zeros_like(proposal).at[owner[own]].add(near[own])
            near -= sum(_by_row(_log_jacobian(sites[name]), axis) for name, axis in axes.items())
            proposal = jnp.logaddexp(proposal, near)
        terms = _target_terms(sites[bound.target])
        logs = [log_weight - proposal + term for term in (0.0, *terms)]
        return [jnp.where(jnp.isnan(log), -jnp.inf, log) for log in logs]

    def add_fresh(totals: list[Any], key: Any) -> tuple[list[Any], None]:
        prior_key, near_key, coin_key = jax.random.split(key, 3)
        fresh, is_discrete = _redrawn(bound, position, prior_key, data, axes)
        if not is_discrete:
            near = centre + width * jax.random.logistic(near_key, position.shape)
            coins = jax.random.bernoulli(coin_key, shape=totals[0].shape)
            fresh = jnp.where(coins[owner], near, fresh)
        return jax.tree.map(jnp.logaddexp, totals, weighed(jnp.where(own, fresh, position))), None

    keys = jax.random.split(key, _NUM_FRESH)
    (total, *terms), _ = jax.lax.scan(add_fresh, weighed(position), keys)
    return [term - total for term in terms]


def _log_jacobian(site: Site) -> Any:
    bijection = biject_to(site.distribution.support)
    return bijection.log_abs_det_jacobian(site.unconstrained, site.value)


def _redrawn(
    bound: BoundModel, position: Any, key: Any, data: Batch, axes: dict[str, int]
) -> tuple[Any, bool]:
    """The position with these latents drawn from their prior, and whether any is discrete."""

    def latent(message: Message) -> Any:
        name, settings = message["name"], message["kwargs"]
        if name in axes:
            return message["fn"].sample(settings["rng_key"], settings["sample_shape"])
        return bijection_of(message)[0](this_step(bound.layout[name].read(position), message))

    sites = run_model(bound.source.function, data.arguments, latent, key=key)
    return flatten(bound.layout, sites), any(sites[n].distribution.is_discrete for n in axes)
