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
from bayesuq._conditioning.full_conditionals import FieldPrior
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import sites_with
from bayesuq._model.source import Batch
from bayesuq._rewriting.location_scale import Basis, Field
from bayesuq._rewriting.neighbours import Maps, with_neighbours
from bayesuq._runtime.programs import stack

# A gradient takes two products with the dense basis, so a larger map keeps its areas as they are.
_FEWEST, _MOST = 10, 1200
# The settings of the other latents at which the prior is read, and the random signs for a diagonal.
_SETTINGS, _SIGNS = 8, 64
_FAMILIES = ("CAR", "Normal", "ImproperUniform")


class LowRank(NamedTuple):
    """A matrix, as the product of a tall one and a wide one."""

    tall: Any
    wide: Any

    def __call__(self, vector: Any) -> Any:
        return vector @ self.tall @ self.wide


class Spectrum(NamedTuple):
    """How to read a field's prior along its basis, at any setting of the other latents.

    Attributes:
        floor: 1 where the prior is flat.
        precision: From the precision times `probe`, to its diagonal in the basis.
        shift: From the prior's gradient at zero, to the same in the basis.
    """

    basis: Basis
    probe: Any
    floor: Any
    precision: LowRank
    shift: LowRank


class Spectra(NamedTuple):
    sites: dict[str, Spectrum]


def field_priors(bound: BoundModel) -> tuple[FieldPrior, ...]:
    """The vectors among its coordinates that may be fields."""
    structure, found = bound.structure, []
    for name, block in bound.layout.items():
        facts = structure.sites[name]
        is_vector = len(block.shape) == 1 and block.shape[0] >= _FEWEST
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
    found = data.state(Spectra).sites[prior[0]]
    at_zero, bend = _slopes(model, prior, blocks, data, found.probe[None])
    precision = jnp.abs(found.precision(bend[0])) + found.floor
    return Field(found.basis, found.shift(at_zero) / precision, precision**-0.5)


def find_spectrum(original: BoundModel, bound: BoundModel, prior: FieldPrior) -> Spectrum | None:
    """`None` unless the prior is Gaussian, and the same basis suits it everywhere.

    `bound` may score the model more cheaply than the `original`, with its `Maps`.
    """
    maps = bound.data.state(Maps)
    bound = original.with_state(maps) if maps else original
    start, random = reference_position(original), np.random.default_rng(0)
    size = bound.layout[prior[0]].shape[0]
    positions = (start / 2 + random.uniform(-1, 1, (_SETTINGS, bound.size))).astype(bound.dtype)
    # Products with random signs estimate a diagonal, where the whole matrix is too large.
    is_large = size > _MOST
    probes = random.choice([-1, 1], (_SIGNS, size)) if is_large else np.eye(size)
    probes = probes.astype(bound.dtype)
    program = bound.compile(_slopes_at, start, probes, bound.data, prior=prior, quick=True)
    at_zero, bends = stack([program.numpy(each, probes, bound.data) for each in positions])
    first, unit = bends[0], np.mean(np.sum(bends[0] * probes, axis=0))
    again = program.numpy(positions[0], -2 * probes, bound.data)[1]
    if not (
        np.isfinite(bends).all() and unit > 0 and np.allclose(-2 * first, again, atol=1e-6 * unit)
    ):
        return None
    if np.allclose(first, probes * (first * probes).sum(0) / (probes**2).sum(0), atol=1e-9 * unit):
        return None
    if is_large:
        basis, floor, diagonals = Basis(), np.zeros(size), np.mean(bends * probes, axis=1)
        probe, bent, shifts = probes[0], bends[:, 0], at_zero
    elif found := _common_basis(*bends[:3].astype(float)):
        basis, floor = found
        probe = basis.vectors.sum(axis=1)
        bent, shifts = bends @ probe, at_zero @ basis.vectors
        diagonals = bent @ basis.vectors
    else:
        return None
    spectrum = Spectrum(basis, probe, floor, _fitted(bent, diagonals), _fitted(at_zero, shifts))
    return jax.tree.map(lambda part: np.asarray(part, bound.dtype), spectrum)


def _common_basis(
    first: np.ndarray, second: np.ndarray, third: np.ndarray
) -> tuple[Basis, np.ndarray] | None:
    """The basis in which these precision matrices are all diagonal, and where they are flat."""
    # The ridge breaks ties towards orthogonal vectors, which keeps the data's part near diagonal.
    typical, identity = np.median(np.linalg.eigvalsh(first)), np.eye(len(first))
    try:
        vectors = linalg.eigh(
            first + 1e-4 * typical * identity, second + 1e-7 * typical * identity
        )[1]
    except linalg.LinAlgError:
        return None
    vectors /= np.linalg.norm(vectors, axis=0)
    rotated = vectors.T @ third @ vectors
    # An intrinsic prior says nothing of the field's level.
    floor = np.abs(np.sum(vectors * (first @ vectors), axis=0)) < 1e-6 * typical
    sizes = np.sqrt(np.abs(np.diag(rotated)) + floor)
    if np.abs((rotated - identity * rotated) / np.outer(sizes, sizes)).max() > 0.1:
        return None
    return Basis(vectors, np.linalg.inv(vectors), np.linalg.slogdet(vectors)[1]), floor


def _fitted(inputs: np.ndarray, outputs: np.ndarray) -> LowRank:
    """The linear map that takes each row of `inputs` to that of `outputs`."""
    return LowRank(np.linalg.pinv(inputs, np.finfo(inputs.dtype).eps ** 0.5), outputs)


def _slopes(
    model: Model, prior: FieldPrior, blocks: Mapping[str, Any], data: Batch, probes: Any
) -> tuple[jax.Array, jax.Array]:
    """The prior's gradient at zero, and its precision times each row of `probes`."""

    def log_prior(value: Any) -> jax.Array:
        sites = sites_with(model, {**blocks, prior[0]: value}, data.arguments)
        sites = with_neighbours(sites, data)
        return sum((sites[name].log_prob.sum() for name in prior[1]), jnp.zeros(()))

    slopes = jax.vmap(jax.grad(log_prior))(jnp.concatenate([0 * probes[:1], probes]))
    return slopes[0], slopes[0] - slopes[1:]


def _slopes_at(
    bound: BoundModel, position: Any, probes: Any, data: Batch, *, prior: FieldPrior
) -> tuple[jax.Array, jax.Array]:
    blocks = {name: block.read(position) for name, block in bound.layout.items()}
    return _slopes(bound.source.function, prior, blocks, data, probes)
