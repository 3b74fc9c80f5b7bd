"""A sparse Hessian from a few second derivatives of each term.

As the other sites move, a term's own small Hessian mostly just scales, or stays in the span of a
few matrices. Its curvature along as many random directions then gives all its entries.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesuq._conditioning.sparse import Pattern, along_both

# Most fields have rank 1, which the fewer samples show.
_NUM_SAMPLES = (3, 13)
_MAX_NUMBERS = 4e7


class Probes(NamedTuple):
    """`entries @ curvatures(...).ravel()` is the Hessian at a pattern's `rows` and `columns`.

    Attributes:
        directions: (rank, size).
    """

    directions: np.ndarray
    entries: Any


def curvatures(
    terms: Callable[[Any], Mapping[str, Any]], sites: tuple[str, ...], point: Any, directions: Any
) -> jax.Array:
    """(directions, terms) the second derivative of each term of these sites along each."""
    return jax.vmap(lambda each: along_both(terms, sites, point, each, each))(
        jnp.asarray(directions)
    )


def learn_probes(
    pattern: Pattern,
    sample: Callable[[int], np.ndarray],
    probe: Callable[[int, np.ndarray], np.ndarray],
) -> Probes | None:
    """`None` unless few directions serve, and give the entries at a point that they never saw.

    `sample(i)` gives `second_derivatives` at the i-th of some scattered points, and
    `probe(i, directions)` gives `curvatures` there.
    """
    samples: list[np.ndarray] = []
    for count in _NUM_SAMPLES:
        samples += [sample(index) for index in range(len(samples), count)]
        # (terms, samples, pairs)
        found = np.transpose(samples, (2, 0, 1))
        if not np.isfinite(found).all():
            return None
        sizes = np.abs(found).max(axis=2, keepdims=True)
        sizes[sizes == 0] = 1
        found = found / sizes
        squares = np.linalg.eigvalsh(found @ found.swapaxes(1, 2))
        rank = max(int((squares > 1e-13).sum(axis=1).max()), 1)
        if rank < count - 1 or _NUM_SAMPLES[-1] * samples[0].size > _MAX_NUMBERS:
            break
    if rank >= count - 1:
        return None
    directions = np.random.default_rng(0).standard_normal((rank, pattern.size))
    seen = np.transpose([probe(index, directions) for index in range(count)], (2, 0, 1)) / sizes
    weights = np.linalg.pinv(seen[:, 1:], rcond=1e-10) @ found[:, 1:]
    if not np.abs(seen[:, :1] @ weights - found[:, :1]).max() < 1e-8:
        return None
    slots = pattern.slots.reshape(samples[0].shape)
    term, direction, pair = np.nonzero(weights * (len(pattern.rows) > slots.T)[:, None])
    places = slots[pair, term], direction * len(found) + term
    shape = len(pattern.rows), rank * len(found)
    return Probes(directions, sparse.csr_array((weights[term, direction, pair], places), shape))
