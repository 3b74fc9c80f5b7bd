"""A large `CAR` prior, scored from lists of neighbours and eigenvalues that are found once.

NumPyro's own density multiplies by the whole adjacency matrix, and decomposes it at every call.
"""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesuq._analysis.findings import Finding, listed
from bayesuq._analysis.starts import reference_position
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import Wrapping
from bayesuq._model.sites import Site
from bayesuq._model.source import Batch
from bayesuq._rewriting.rewrite import Rewrite, Rewritten

_NAME = "list neighbours"
# A smaller matrix costs less than one more program does.
_FEWEST_AREAS = 50


class Neighbours(NamedTuple):
    """An adjacency matrix: its entries that are not zero, its row sums and its scaled spectrum.

    `columns` and `weights` are (most neighbours, areas), padded with weights of zero.
    """

    columns: Any
    weights: Any
    degrees: Any
    eigenvalues: Any


class Maps(NamedTuple):
    sites: dict[str, Neighbours]


@dataclass(frozen=True)
class WithNeighbours(Wrapping):
    """The coordinates of `inner`, in which the sites of the `Maps` state are scored from it."""

    def sites(self, model: Model, position: Any, data: Batch) -> dict[str, Site]:
        return with_neighbours(self.inner.sites(model, position, data), data)


def with_neighbours(sites: dict[str, Site], data: Batch) -> dict[str, Site]:
    maps = data.state(Maps)
    for name, neighbours in maps.sites.items() if maps else ():
        prior = copy.copy(sites[name].distribution)
        prior.log_prob = partial(_log_prob, sites[name].distribution, neighbours)
        sites = sites | {name: replace(sites[name], distribution=prior)}
    return sites


def _log_prob(prior: Any, near: Neighbours, value: Any) -> jax.Array:
    gaps, rho, precision = value - prior.loc, prior.correlation, prior.conditional_precision
    squares = jnp.sum(near.degrees * gaps**2) - rho * _products(gaps, near)
    log_determinant = jnp.sum(jnp.log1p(-rho * near.eigenvalues) + jnp.log(near.degrees))
    return (
        len(gaps) * jnp.log(precision / (2 * np.pi)) + log_determinant - precision * squares
    ) / 2


def _around(values: Any, near: Neighbours) -> jax.Array:
    return jnp.sum(near.weights * jnp.asarray(values)[near.columns], axis=0)


@jax.custom_jvp
def _products(values: Any, near: Neighbours) -> jax.Array:
    """The adjacency's quadratic form. By symmetry its gradient needs no scatter, which is slow."""
    return jnp.sum(values * _around(values, near))


@_products.defjvp
def _products_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    around = _around(*primals)
    return jnp.sum(primals[0] * around), 2 * jnp.sum(tangents[0] * around)


def _large_maps(bound: BoundModel) -> tuple[str, ...]:
    sites = bound.structure.sites
    return tuple(
        name
        for name, site in sites.items()
        if site.family == "CAR" and len(site.shape) == 1 and site.shape[0] >= _FEWEST_AREAS
    )


def _adjacencies(
    bound: BoundModel, position: Any, data: Batch, *, names: tuple[str, ...]
) -> dict[str, Any]:
    priors = {name: site.distribution for name, site in bound.sites(position, data).items()}
    return {
        name: jnp.asarray(priors[name].adj_matrix, float)
        for name in names
        if type(priors[name]) is dist.CAR and not priors[name].is_sparse
    }


def _neighbours(adjacency: np.ndarray) -> Neighbours:
    degrees, both_ways = adjacency.sum(axis=1), (adjacency + adjacency.T) / 2
    columns = np.argsort(both_ways == 0, axis=0)[: np.count_nonzero(both_ways, axis=0).max()]
    eigenvalues = np.linalg.eigvalsh(both_ways / np.sqrt(np.outer(degrees, degrees)))
    weights = np.take_along_axis(both_ways, columns, axis=0)
    return Neighbours(columns.astype(np.int32), weights, degrees, eigenvalues)


def find_maps(bound: BoundModel) -> dict[str, Neighbours]:
    """Of a model in its own coordinates: the large maps whose adjacency no latent moves."""
    if not (names := _large_maps(bound)):
        return {}
    start = reference_position(bound)
    moved = start + np.random.default_rng(0).uniform(-1, 1, bound.size).astype(bound.dtype)
    program = bound.compile(_adjacencies, start, bound.data, names=names, quick=True)
    first, second = (program.numpy(position, bound.data) for position in (start, moved))
    return {
        name: _neighbours(matrix)
        for name, matrix in first.items()
        if np.array_equal(matrix, second[name])
    }


def _list(original: BoundModel, bound: BoundModel, attempt: int) -> Rewritten | Finding:
    if attempt or not (maps := original.derived(find_maps)):
        return Finding(
            _NAME, f"no CAR has a fixed, dense adjacency of {_FEWEST_AREAS} areas or more"
        )
    wrapped = replace(bound, coordinates=WithNeighbours(bound.layout, bound.coordinates))
    claim = f"the prior of {listed(tuple(maps))} was scored from lists of neighbours"
    return Rewritten(wrapped.with_state(Maps(maps)), Finding(_NAME, claim))


def with_lists(bound: BoundModel) -> BoundModel:
    """The same model in the same coordinates, with its large maps scored from lists."""
    found = _list(bound, bound, 0)
    return bound if isinstance(found, Finding) else found.bound


LIST_NEIGHBOURS = Rewrite(_NAME, frozenset({"rows"}), _list, lambda bound: bool(_large_maps(bound)))
