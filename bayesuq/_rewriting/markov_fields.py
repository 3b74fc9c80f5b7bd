"""Bases in which a Markov field's elements are independent under its prior, so each can be centred.

A map's prior, whether `CAR` or a factor on differences, has the precision `a * A + b * B`, where
other latents set `a` and `b`. One basis makes all such matrices diagonal. It is found from the
density, so the spelling does not matter; and any basis is valid, so a poor one only costs speed.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from bayesuq._analysis.starts import reference_position
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import sites_with
from bayesuq._model.source import Batch
from bayesuq._rewriting.location_scale import Basis, Field

# A gradient takes several products with the dense basis.
_FEWEST, _MOST = 10, 1200
_FAMILIES = ("CAR", "Normal", "ImproperUniform")

# A field, and the sites whose terms make up its prior.
FieldPrior = tuple[str, tuple[str, ...]]


class Bases(NamedTuple):
    sites: dict[str, Basis]


def field_priors(bound: BoundModel) -> tuple[FieldPrior, ...]:
    """The vectors among its coordinates that may be fields."""
    structure, found = bound.structure, []
    for name, block in bound.layout.items():
        facts = structure.sites[name]
        is_vector = len(block.shape) == 1 and _FEWEST <= block.shape[0] <= _MOST
        if not is_vector or facts.family not in _FAMILIES or facts.scanned:
            continue
        factors = [
            n for n, site in structure.sites.items() if site.is_factor and name in site.reads
        ]
        terms = (name, *(n for n in factors if n not in structure.row_factors))
        parents = frozenset().union(*(structure.sites[n].reads for n in terms)) - {name}
        # The prior is read before anything is placed, so its parents must not be centred in turn.
        is_plain = all(n in bound.layout and not structure.sites[n].parents for n in parents)
        is_small = all(
            bound.layout[n].stop - bound.layout[n].start < _FEWEST for n in parents if is_plain
        )
        if is_plain and is_small and (facts.family == "CAR" or len(terms) > 1):
            found.append((name, terms))
    return tuple(found)


def field_at(model: Model, prior: FieldPrior, blocks: Mapping[str, Any], data: Batch) -> Field:
    """The prior's location and scale along each vector of its basis, while tracing."""
    basis = data.state(Bases).sites[prior[0]]
    slope = jax.grad(lambda value: _log_prior(model, prior, blocks, value, data))
    at_zero = slope(jnp.zeros(len(basis.vectors)))
    precision = jnp.abs((at_zero - slope(basis.vectors.sum(axis=1))) @ basis.vectors) + basis.floor
    return Field(basis, at_zero @ basis.vectors / precision, precision**-0.5)


def find_basis(bound: BoundModel, prior: FieldPrior) -> Basis | None:
    """Of a model in its own coordinates; `None` unless the prior is Gaussian and has one."""
    start, random = reference_position(bound), np.random.default_rng(0)
    block = bound.layout[prior[0]]
    positions = (start / 2 + random.uniform(-1, 1, (3, bound.size))).astype(bound.dtype)
    moved = positions[0].copy()
    moved[block.start : block.stop] *= -2
    program = bound.compile(_precision, start, bound.data, prior=prior, quick=True)
    first, second, third, again = (
        program.numpy(position, bound.data).astype(float) for position in (*positions, moved)
    )
    unit, identity = np.trace(first) / len(first), np.eye(len(first))
    is_finite = np.isfinite([first, second, third]).all() and unit > 0
    if not is_finite or not np.allclose(first, again, atol=1e-6 * unit):
        return None
    if np.allclose(first, identity * first, atol=1e-9 * unit):
        return None
    # The ridge breaks ties towards orthogonal vectors, which keeps the data's part near diagonal.
    typical = np.median(np.linalg.eigvalsh(first))
    try:
        vectors = linalg.eigh(
            first + 1e-4 * typical * identity, second + 1e-7 * typical * identity
        )[1]
    except linalg.LinAlgError:
        return None
    vectors /= np.linalg.norm(vectors, axis=0)
    rotated = vectors.T @ third @ vectors
    # An intrinsic prior says nothing of the field's level.
    floor = np.abs(np.diag(vectors.T @ first @ vectors)) < 1e-6 * typical
    sizes = np.sqrt(np.abs(np.diag(rotated)) + floor)
    if np.abs((rotated - identity * rotated) / np.outer(sizes, sizes)).max() > 0.1:
        return None
    parts = vectors, np.linalg.inv(vectors), floor, np.linalg.slogdet(vectors)[1]
    return Basis(*(np.asarray(part, bound.dtype) for part in parts))


def _log_prior(
    model: Model, prior: FieldPrior, blocks: Mapping[str, Any], value: Any, data: Batch
) -> jax.Array:
    sites = sites_with(model, {**blocks, prior[0]: value}, data.arguments)
    return sum((sites[name].log_prob.sum() for name in prior[1]), jnp.zeros(()))


def _precision(bound: BoundModel, position: Any, data: Batch, *, prior: FieldPrior) -> jax.Array:
    blocks = {name: block.read(position) for name, block in bound.layout.items()}

    def log_prior(value: Any) -> jax.Array:
        return _log_prior(bound.source.function, prior, blocks, value, data)

    return -jax.jacrev(jax.grad(log_prior))(blocks[prior[0]])
