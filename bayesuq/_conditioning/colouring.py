"""A sparse Hessian from a few products with it, where one term reads a whole field, as on a map.

The pattern is read off the Hessian at one point. That may miss an entry, so use it only for a
proposal that weights correct. Columns that share no row are then probed together (Curtis, Powell
and Reid 1974).
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from bayesuq._conditioning.sparse import Pattern, SparseFactor

#: The directions in one call of a product.
BATCH = 32
_MAX_COLOURS, _ROUNDING = 4 * BATCH, 1e-10
# A column with more entries, such as an intercept's, is probed alone.
_MAX_NEIGHBOURS = 40


class Level(NamedTuple):
    """A site whose sum has a prior, which adds one number to every entry of its block.

    That number alone is at `row` in the product with the direction numbered `direction`.
    """

    members: np.ndarray
    direction: int
    row: int


class Colouring(NamedTuple):
    """`places` index the products with `pattern.directions`, and give the pattern's entries."""

    pattern: Pattern
    places: tuple[np.ndarray, np.ndarray]
    levels: tuple[Level, ...]

    @classmethod
    def of(cls, times: Callable[[np.ndarray], np.ndarray], sizes: Sequence[int]) -> Self | None:
        """From the Hessian `times` rows of directions, and the sites' sizes; `None` if dense."""
        site = np.repeat(np.arange(len(sizes)), sizes)
        if (found := _meetings(times, site)) is None:
            return None
        meets, summed = found
        is_alone = meets.sum(axis=1) > _MAX_NEIGHBOURS
        colours = _colours(meets, is_alone)
        if colours.max() >= _MAX_COLOURS:
            return None
        directions, levels = [*(np.arange(colours.max() + 1)[:, None] == colours)], []
        for members in (site == each for each in summed):
            column = np.flatnonzero(members)[np.argmin(meets.sum(axis=1)[members])]
            row = np.argmax(members & ~meets[[column]].toarray()[0])
            levels.append(Level(members * 1.0, len(directions), int(row)))
            directions.append(np.arange(len(site)) == column)
        rows, columns = sparse.triu(meets, format="csr").sorted_indices().nonzero()
        # The row of a column that is probed alone holds sums, so its entries come by symmetry.
        probed, read = np.where(is_alone[rows], (rows, columns), (columns, rows))
        pattern = Pattern((), np.array(directions, float), np.zeros(0), rows, columns, None)
        return cls(pattern, (colours[probed], read), tuple(levels))

    def factorise(self, products: np.ndarray, damping: float) -> SparseFactor | None:
        """As `Pattern.factorise`, from the Hessian times the pattern's directions."""
        numbers = [products[level.direction, level.row] for level in self.levels]
        for number, (members, *_) in zip(numbers, self.levels, strict=True):
            products = products - number * np.outer(self.pattern.directions @ members, members)
        factor = self.pattern.factorise(products[self.places], damping)
        for number, level in zip(numbers, self.levels, strict=True):
            factor = factor and _with_rank_one(factor, -number, level.members)
        return factor


def _meetings(
    times: Callable[[np.ndarray], np.ndarray], site: np.ndarray
) -> tuple[sparse.csr_array, list[int]] | None:
    """Which elements meet, and the sites whose blocks have a common number besides."""
    size, parts, summed = len(site), [], set()
    for start in range(0, size, BATCH):
        columns = np.array(times(np.eye(min(BATCH, size - start), size, start)))
        least = _ROUNDING * np.abs(columns).max(axis=1)
        for column, own, floor in zip(columns, site[start:], least, strict=False):
            block = column[site == own]
            if len(block) > _MAX_NEIGHBOURS and abs(common := np.median(block)) > floor:
                column[site == own] -= common
                summed.add(own)
        parts.append(sparse.csr_array(np.abs(columns) > least[:, None]))
        if not np.isfinite(columns).all() or sum(p.nnz for p in parts) > 2 * _MAX_COLOURS * size:
            return None
    meets = sparse.vstack(parts, "csr")
    return sparse.csr_array(meets + meets.T + sparse.eye_array(size, dtype=bool)), sorted(summed)


def _colours(meets: sparse.csr_array, is_alone: np.ndarray) -> np.ndarray:
    """For each column, the first colour that none which shares a sparse row with it has."""
    colours = np.where(is_alone, np.cumsum(is_alone) - 1, -1)
    clashes = sparse.csr_array(meets[~is_alone].T @ meets[~is_alone])
    for column in np.flatnonzero(~is_alone):
        taken = set(colours[clashes.indices[clashes.indptr[column] : clashes.indptr[column + 1]]])
        colours[column] = next(c for c in count(int(is_alone.sum())) if c not in taken)
    return colours


def _with_rank_one(factor: SparseFactor, number: float, vector: np.ndarray) -> SparseFactor | None:
    """Of the precision plus `number` times the vector's outer product, by Sherman and Morrison."""
    along = factor.solve(vector)
    variance = vector @ along
    if not (gain := 1 + number * variance) > 0:
        return None

    def shrunk(values: np.ndarray, share: float) -> np.ndarray:
        return values - np.multiply.outer(values @ vector, along) * (1 - share) / variance

    return SparseFactor(
        factor.half_log_determinant + np.log(gain) / 2,
        lambda right: shrunk(factor.solve(right), 1 / gain),
        lambda white: shrunk(factor.correlate(white), gain**-0.5),
    )
