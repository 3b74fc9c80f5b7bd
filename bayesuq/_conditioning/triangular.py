"""Cholesky factors and solves for many small matrices, whose own axes come first.

LAPACK is called once for each matrix of a batch, which costs far more than a 2 by 2 solve does.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_MAX_UNROLLED = 8


def cholesky(matrix: Any) -> jax.Array:
    """The lower factors of (size, size, ...) matrices; NaN where one is not positive definite."""
    size = len(matrix)
    if not 0 < size <= _MAX_UNROLLED:
        factor = jnp.linalg.cholesky(jnp.moveaxis(matrix, (0, 1), (-2, -1)))
        return jnp.moveaxis(factor, (-2, -1), (0, 1))
    columns = []
    for index in range(size):
        below = (np.arange(size) >= index).reshape(-1, *(1,) * (matrix.ndim - 2))
        columns.append(jnp.where(below, matrix[:, index] * jax.lax.rsqrt(matrix[index, index]), 0))
        matrix = matrix - columns[-1][:, None] * columns[-1]
    return jnp.stack(columns, axis=1)


def solve_lower(factor: Any, vector: Any, *, transposed: bool = False) -> jax.Array:
    """Solve (size, size, ...) lower triangles, or their transposes, for (size, ...) vectors."""
    size = len(vector)
    if not 0 < size <= _MAX_UNROLLED:
        solution = jax.scipy.linalg.solve_triangular(
            jnp.moveaxis(factor, (0, 1), (-2, -1)),
            jnp.moveaxis(vector, 0, -1)[..., None],
            trans=int(transposed),
            lower=True,
        )
        return jnp.moveaxis(solution[..., 0], -1, 0)
    entries = {}
    for index in reversed(range(size)) if transposed else range(size):
        entries[index] = vector[index] / factor[index, index]
        vector = vector - (factor[index] if transposed else factor[:, index]) * entries[index]
    return jnp.stack([entries[index] for index in range(size)])


def diagonal(matrix: Any) -> jax.Array:
    """Of (size, size, ...) matrices, (size, ...)."""
    return jnp.moveaxis(jnp.diagonal(matrix), -1, 0)


def times(matrix: Any, vector: Any) -> jax.Array:
    """(size, size, ...) matrices times (size, ...) vectors."""
    return (matrix * vector).sum(axis=1)


def gram(matrix: Any) -> jax.Array:
    """One square matrix times its transpose."""
    is_small = len(matrix) <= _MAX_UNROLLED
    return (matrix[:, None] * matrix).sum(axis=-1) if is_small else matrix @ matrix.T
