"""The model's log density at many positions, by one program that all the checks share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import JaxRuntimeError

from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import data_size
from bayesuq._runtime.blocks import map_blocks
from bayesuq._runtime.programs import Program

# A block of a cheap model must be long enough to outweigh the call, and fit the processor's cache.
_WORK_PER_BLOCK, _VALUES_PER_BLOCK, _USUAL_BLOCK = 20_000_000, 2**15, 250


class Scores(NamedTuple):
    """At each of `count` positions.

    Attributes:
        log_density: (count,).
        jacobian: (count,) its Jacobian term.
        bounded: (count, any) the values of the bounded latent sites.
    """

    log_density: np.ndarray
    jacobian: np.ndarray
    bounded: np.ndarray


def block_size(bound: BoundModel) -> int:
    """The most positions that one call scores."""
    usual = np.clip(_WORK_PER_BLOCK // data_size(bound), 1, _USUAL_BLOCK)
    cheap = min(_WORK_PER_BLOCK / (bound.structure.work + 1), _VALUES_PER_BLOCK / bound.size)
    return int(max(usual, cheap))


def scoring_program(bound: BoundModel) -> Program:
    return bound.derived(_scoring_program)


def _scoring_program(bound: BoundModel) -> Program:
    block = np.zeros((block_size(bound), bound.size), bound.dtype)
    return bound.compile(_score_first, block, np.int32(0), bound.data)


def _score_first(bound: BoundModel, block: Any, count: Any, data: Any) -> Any:
    """A row for each position. Only `count` are scored, so a short call costs little."""

    @jax.jit  # Traced once, for its shape and for the loop.
    def score(position: Any, data: Any) -> Any:
        sites = bound.sites(position, data)
        bounded = [sites[name].value.ravel() for name in bound.layout if sites[name].is_bounded]
        terms = bound.add_up(sites)
        return jnp.hstack([sum(terms), terms.jacobian, *bounded])

    def fill(index: Any, table: Any) -> Any:
        position = jax.lax.dynamic_index_in_dim(block, index, keepdims=False)
        return jax.lax.dynamic_update_index_in_dim(table, score(position, data), index, 0)

    row = score.eval_shape(block[0], data)
    table = jnp.zeros((len(block), *row.shape), row.dtype)
    return jax.lax.fori_loop(np.uint32(0), count.astype(np.uint32), fill, table)


def scores_at(bound: BoundModel, positions: np.ndarray) -> Scores:
    """`positions` is (count, size)."""
    program, size = scoring_program(bound), block_size(bound)

    def score(indices: np.ndarray) -> np.ndarray:
        own = positions[indices[0] : indices[0] + size]
        block = np.zeros((size, bound.size), bound.dtype)
        block[: len(own)] = own
        return program.numpy(block, np.int32(len(own)), bound.data)

    count = len(positions)
    table = score(np.zeros(1, int))[:count] if count <= size else map_blocks(score, count, size)
    return Scores(table[:, 0], table[:, 1], table[:, 2:])


def log_densities(bound: BoundModel, positions: np.ndarray, temperature: float = 1) -> np.ndarray:
    """At `positions` (count, size): (count,), and minus infinity where the model is undefined."""
    try:
        log_p, jacobian, _ = scores_at(bound, positions)
    except JaxRuntimeError:  # A model that solves equations may raise where they have no solution.
        return np.full(len(positions), -np.inf)
    with np.errstate(invalid="ignore"):
        tempered = (log_p.astype(float) - jacobian) / temperature + jacobian
    return np.where(np.isfinite(tempered), tempered, -np.inf)
