"""Gaussian states of any small dimension, in an order that makes their precision a band.

Cut into blocks as wide as the band, it is block tridiagonal, and its Cholesky factor is the
information form of a Kalman filter. The order and the pattern are data of the compiled code.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from bayesuq._conditioning.conditional import Given
from bayesuq._conditioning.field_terms import terms_of
from bayesuq._conditioning.gaussian import Gaussian
from bayesuq._conditioning.precision import Precision, correlate, factorise, whiten
from bayesuq._conditioning.probes import Probes, curvatures
from bayesuq._conditioning.sparse import Pattern

_MAX_BAND, _MAX_BORDER = 200, 100


class Band(NamedTuple):
    """Where everything lies in a `Precision`.

    Attributes:
        places: (size,) each element's, in a vector that also holds padding.
        directions: Those of the `Probes`.
        weights: With `sources` among the curvatures and `targets` among the precision's numbers,
            a sparse matrix from the one to the other.
        padding: Those numbers for an identity on the padding.
    """

    places: Any
    directions: Any
    weights: Any
    sources: Any
    targets: Any
    padding: Any


@dataclass(frozen=True)
class Banded(Gaussian):
    """`sparsity` lists its sites as shared, and the data hold a `Band`.

    Attributes:
        sites: The sites whose terms read them.
        shape: The width of a block, the number of blocks, and the size of the border.
    """

    sites: tuple[str, ...]
    shape: tuple[int, int, int]

    def solve(self, given: Given) -> tuple[jax.Array, Precision]:
        band, zero = given.data.state(Band), jnp.zeros(self.sparsity.size)
        terms = terms_of(given, self.sparsity, self.sites)
        gradient = jax.grad(lambda at: sum(each.sum() for each in terms(at).values()))(zero)
        bends = curvatures(terms, self.sites, zero, band.directions).ravel()
        numbers = band.padding.at[band.targets].add(-band.weights * bends[band.sources])
        shapes = _shapes(*self.shape)
        parts = jnp.split(numbers, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        within, before, *border = map(jnp.reshape, parts, shapes)
        factor = factorise(
            Precision(*(jnp.moveaxis(each, 0, -1) for each in (within, before)), *border)
        )
        white = whiten(factor, self._padded(band, gradient))
        return correlate(factor, white)[band.places], factor

    def offsets(self, given: Given, factor: Precision, noise: Any) -> jax.Array:
        band = given.data.state(Band)
        return correlate(factor, self._padded(band, noise))[band.places]

    def _padded(self, band: Band, vector: Any) -> jax.Array:
        width, count, border = self.shape
        return jnp.zeros(width * count + border).at[band.places].set(vector)


def _shapes(width: int, count: int, border: int) -> list[tuple[int, ...]]:
    return [(count, width, width)] * 2 + [(border, width, count), (border, border)]


def band_of(pattern: Pattern, probes: Probes) -> tuple[Band, tuple[int, int, int]] | None:
    """With the shape for `Banded`; `None` if no order gives a narrow band."""
    size, rows, columns = pattern.size, pattern.rows, pattern.columns
    meets = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (size, size))
    meets = meets + meets.T
    # What meets nearly everything, as a regression's weights do, goes in the border.
    is_shared = np.diff(meets.indptr) > max(_MAX_BAND // 2, 4 * np.median(np.diff(meets.indptr)))
    local = np.flatnonzero(~is_shared)
    order = local[reverse_cuthill_mckee(meets[local][:, local], symmetric_mode=True)]
    rank = np.empty(size, int)
    rank[np.append(order, np.flatnonzero(is_shared))] = np.arange(size)
    is_local = ~is_shared[rows] & ~is_shared[columns]
    width, border = (
        int(np.abs(rank[rows] - rank[columns])[is_local].max(initial=1)),
        size - len(local),
    )
    if width > _MAX_BAND or border > _MAX_BORDER:
        return None
    count = -(-len(local) // width)
    shapes = _shapes(width, count, border)
    starts = np.cumsum([0, *map(np.prod, shapes)])

    def target(row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """Of the entries at these ranks; -1 for those that symmetry gives."""
        (block, i), (other, j) = np.divmod(row, width), np.divmod(column, width)
        a, b = row - len(local), column - len(local)
        in_block = (block * width + i) * width + j
        cases = [(a >= 0) & (b >= 0), a >= 0, b >= 0, block == other, block == other + 1]
        across = starts[2] + (a * width + j) * count + other
        return np.select(
            cases, [starts[3] + a * border + b, across, -1, in_block, starts[1] + in_block], -1
        )

    entries = probes.entries.tocoo()
    first, second = rank[rows[entries.row]], rank[columns[entries.row]]
    targets = np.append(target(first, second), np.where(first == second, -1, target(second, first)))
    kept = np.flatnonzero(targets >= 0)
    padding, spare = np.zeros(starts[-1]), np.arange(len(local), width * count)
    padding[spare * width + spare % width] = 1
    places = np.where(is_shared, rank + len(spare), rank % width * count + rank // width)
    weights, sources = (np.tile(each, 2)[kept] for each in (entries.data, entries.col))
    sources, targets = sources.astype(np.int32), targets[kept].astype(np.int32)
    return Band(places, probes.directions, weights, sources, targets, padding), (
        width,
        count,
        border,
    )
