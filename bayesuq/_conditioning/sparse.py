"""Sparse precision matrices on the host: put together term by term, and factorised.

Each term of a density reads few elements of a field. Elements that no term reads together can move
in one direction, so a few directional derivatives of all the terms give the whole Hessian.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from bayesuq._analysis.elements import reaches
from bayesuq._conditioning.precision import Sparsity
from bayesuq._jaxpr.origins import Origin
from bayesuq._model.bound import BoundModel

_MAX_DERIVATIVES = 30_000_000
_MAX_DENSE_REST = 3000
# Past this share of non-zeros, LAPACK beats a sparse factorisation.
_FILLED_IN = 0.1


class SparseFactor(NamedTuple):
    """Of a precision matrix. `correlate` turns standard noise, (draws, size), into draws."""

    half_log_determinant: float
    solve: Callable[[np.ndarray], np.ndarray]
    correlate: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Pattern:
    """Which elements of a field meet in which terms.

    Attributes:
        sites: The sites whose terms read the field.
        directions: (directions, size) ones on the elements that move together.
        slots: For each of `second_derivatives`, its entry among `rows` and `columns`; or one more.
        rows: With `columns`, the entries on or above the diagonal.
        apart: The elements to eliminate first, if they do not meet and the rest then fills in.
    """

    sites: tuple[str, ...]
    directions: np.ndarray
    slots: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    apart: np.ndarray | None

    @classmethod
    def of(cls, bound: BoundModel, field: Sparsity) -> Self | None:
        """`field` lists its sites as shared. `None` if terms read too many of their elements."""
        facts = bound.structure.sites
        sites = tuple(n for n, site in facts.items() if site.reads.intersection(field.names))
        numberings = [((Origin("latent", name), None),) for name in field.names]
        found = reaches(bound, numberings, sites)
        widths = [1 + int(max(reach.width for reach in each.values())) for each in found]
        num_terms = sum(found[0][name].least.size for name in sites)
        # A dense Hessian takes one pass for each element, and this one for each pair of directions.
        num_pairs = sum(widths) * (sum(widths) + 1) // 2
        if num_pairs > 2 * field.size or num_pairs * num_terms > _MAX_DERIVATIVES:
            return None
        start, directions, elements = 0, [], []
        blocks: list[np.ndarray] = []
        for (name, shape), terms, width in zip(field.shared, found, widths, strict=True):
            block = start + np.arange(np.prod(shape, dtype=int))
            start, blocks = start + len(block), [*blocks, block]
            numbered = block.reshape(shape).ravel("F" if facts[name].scanned else "C")
            ends = [np.concatenate([terms[n][end].ravel() for n in sites]) for end in (0, 1)]
            least, greatest = np.nan_to_num(ends, posinf=0, neginf=-1).astype(int)
            for phase in range(width):
                directions.append(np.isin(np.arange(field.size), numbered[phase::width]))
                number = least + (phase - least) % width
                elements.append(np.where(number <= greatest, numbered[number % len(block)], -1))
        first, second = (np.array(elements)[each] for each in np.triu_indices(len(elements)))
        low, high = np.minimum(first, second), np.maximum(first, second)
        entries = np.where(low < 0, field.size**2, low * field.size + high).ravel()
        entries, slots = np.unique(entries, return_inverse=True)
        rows, columns = np.divmod(entries[entries < field.size**2], field.size)
        apart = _worth_eliminating(rows, columns, blocks)
        return cls(sites, np.array(directions, float), slots, rows, columns, apart)

    @property
    def size(self) -> int:
        return self.directions.shape[1]

    def entries(self, derivatives: np.ndarray) -> np.ndarray:
        """The Hessian at `rows` and `columns`, from `second_derivatives`."""
        return np.bincount(self.slots, derivatives.ravel())[: len(self.rows)]

    def factorise(self, entries: np.ndarray, damping: float) -> SparseFactor | None:
        """Of minus the Hessian, with its diagonal raised; `None` unless it is positive definite."""
        values = -entries
        if not np.isfinite(values).all():
            return None
        raised = values + np.where(values == 0, damping > 0, damping * np.abs(values))
        values = np.where(self.rows == self.columns, raised / 2, values)
        starts = np.searchsorted(self.rows, np.arange(self.size + 1))
        upper = sparse.csr_array((values, self.columns, starts), (self.size, self.size))
        try:
            return (
                _by_superlu(upper + upper.T)
                if self.apart is None
                else _by_schur(upper + upper.T, self.apart)
            )
        except (RuntimeError, linalg.LinAlgError):
            return None


def second_derivatives(
    terms: Callable[[Any], Mapping[str, Any]], sites: tuple[str, ...], point: Any, directions: Any
) -> jax.Array:
    """(pairs of directions, terms) of each term of these sites."""
    pairs = (directions[each] for each in np.triu_indices(len(directions)))
    return jax.vmap(partial(along_both, terms, sites, point))(*pairs)


def along_both(
    terms: Callable[[Any], Mapping[str, Any]],
    sites: tuple[str, ...],
    point: Any,
    first: Any,
    second: Any,
) -> jax.Array:
    """(terms,) the second derivative of each term of these sites, along two directions."""

    def flat(point: Any) -> jax.Array:
        found = terms(point)
        return jnp.concatenate([jnp.ravel(found[name]) for name in sites])

    return jax.jvp(lambda at: jax.jvp(flat, (at,), (first,))[1], (point,), (second,))[1]


def _worth_eliminating(rows: Any, columns: Any, blocks: list[np.ndarray]) -> np.ndarray | None:
    """The largest site, as a mask, if it is crossed with the others."""
    size = sum(map(len, blocks))
    is_apart = np.isin(np.arange(size), max(blocks, key=len))
    meet = is_apart[rows] & is_apart[columns] & (rows != columns)
    if meet.any() or not 0 < size - is_apart.sum() <= _MAX_DENSE_REST:
        return None
    upper = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (size, size))
    across = (upper + upper.T)[~is_apart][:, is_apart]
    return is_apart if (across @ across.T).nnz > _FILLED_IN * across.shape[0] ** 2 else None


def _by_schur(matrix: Any, apart: np.ndarray) -> SparseFactor | None:
    diagonal, rest = matrix.diagonal()[apart], matrix[~apart]
    if not (diagonal > 0).all():
        return None
    root = np.sqrt(diagonal)
    across = rest[:, apart] @ sparse.diags_array(1 / root)
    complement = rest[:, ~apart].toarray() - (across @ across.T).toarray()
    factor = linalg.cholesky(complement, lower=True, overwrite_a=True, check_finite=False)

    def correlate(white: np.ndarray) -> np.ndarray:
        later = linalg.solve_triangular(factor, white.T[~apart], "T", True, check_finite=False)
        found = np.empty_like(white)
        found[:, ~apart], found[:, apart] = later.T, (white[:, apart] - (across.T @ later).T) / root
        return found

    def solve(vector: np.ndarray) -> np.ndarray:
        white = np.empty_like(vector)
        white[apart] = vector[apart] / root
        left = vector[~apart] - across @ white[apart]
        white[~apart] = linalg.solve_triangular(factor, left, lower=True, check_finite=False)
        return correlate(white[None])[0]

    return SparseFactor(np.log(root).sum() + np.log(factor.diagonal()).sum(), solve, correlate)


def _by_superlu(matrix: Any) -> SparseFactor | None:
    """Without pivoting, the LU factors of a symmetric matrix are L and D L'."""
    found = splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    diagonal = found.U.diagonal()
    if not ((diagonal > 0).all() and np.array_equal(found.perm_r, found.perm_c)):
        return None

    def correlate(white: np.ndarray) -> np.ndarray:
        return found.solve((found.L @ (white * np.sqrt(diagonal)).T)[found.perm_r]).T

    return SparseFactor(np.log(diagonal).sum() / 2, found.solve, correlate)
