"""Precision matrices with the sparsity of a hierarchy or a series, read off a density's Hessian.

The elements come in groups of equal width. A group is coupled to itself, in a series also to its
neighbours, and to a border of elements that all groups share. So a few Hessian-vector products
give the whole matrix, and factorising it takes time linear in the groups.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._conditioning.triangular import cholesky, diagonal, gram, solve_lower, times
from bayesuq._model.coordinates import Layout

Shapes = tuple[tuple[str, tuple[int, ...]], ...]

# Each element of a group costs a Hessian-vector product, or three in a series.
MAX_WIDTH = 8
MAX_BORDER = 300
# Hessian-vector products are vectorised while that holds no more numbers than this.
_MAX_ELEMENTS = 2**22


@dataclass(frozen=True)
class Sparsity:
    """Which sites make up a vector, and which of its elements a precision matrix may couple.

    Attributes:
        grouped: The shapes of the sites that have an axis of groups.
        axes: That axis of each.
        shared: The shapes of the sites in the border.
        banded: Whether each group is also coupled to the one before it.
    """

    grouped: Shapes = ()
    shared: Shapes = ()
    banded: bool = False
    axes: tuple[int, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.grouped + self.shared)

    @property
    def num_groups(self) -> int:
        return self.grouped[0][1][self.axes[0]] if self.grouped else 0

    @property
    def width(self) -> int:
        return sum(math.prod(shape) // self.num_groups for _, shape in self.grouped)

    @property
    def border(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shared)

    @property
    def size(self) -> int:
        return self.width * self.num_groups + self.border

    @property
    def num_probes(self) -> int:
        """How many Hessian-vector products the matrix takes."""
        return self.width * (3 if self.banded else 1) + self.border

    def pack(self, values: Mapping[str, Any]) -> jax.Array:
        """The sites' values as one vector, (size,), with the groups' axis running fastest."""
        parts = [
            jnp.moveaxis(values[n], a, -1) for n, a in zip(self.names, self.axes, strict=False)
        ]
        parts += [values[name] for name, _ in self.shared]
        return jnp.concatenate([jnp.ravel(part) for part in parts])

    def unpack(self, vector: Any) -> dict[str, Any]:
        values, start, axes = {}, 0, dict(zip(self.names, self.axes, strict=False))
        for name, shape in self.grouped + self.shared:
            part = vector[start : start + math.prod(shape)]
            start += math.prod(shape)
            if (axis := axes.get(name)) is not None:
                last = (*shape[:axis], *shape[axis + 1 :], shape[axis])
                values[name] = jnp.moveaxis(part.reshape(last), -1, axis)
            else:
                values[name] = part.reshape(shape)
        return values


def shapes_of(layout: Layout, names: Iterable[str]) -> Shapes:
    return tuple((name, layout[name].shape) for name in names)


def grouped_by(layout: Layout, axes: Mapping[str, int], shared: Iterable[str] = ()) -> Sparsity:
    """Sites with groups along these axes, and a border of those among `shared` that have none."""
    border = shapes_of(layout, (name for name in shared if name not in axes))
    return Sparsity(shapes_of(layout, axes), border, axes=tuple(axes.values()))


class Precision(NamedTuple):
    """A symmetric matrix of some `Sparsity`; or, from `factorise`, its lower Cholesky factor.

    Attributes:
        within: (width, width, groups) the blocks on the diagonal.
        before: (width, width, groups) each group's block with the one before; `None` if not banded.
        across: (border, width, groups) the border's rows in the groups' columns.
        corner: (border, border).
    """

    within: Any
    before: Any
    across: Any
    corner: Any

    def split(self, vector: Any) -> tuple[Any, Any]:
        """A vector's part in the groups, (width, groups), and in the border."""
        shape = self.within.shape[1:]
        return vector[: math.prod(shape)].reshape(shape), vector[math.prod(shape) :]

    def quadratic_form(self, vector: Any) -> jax.Array:
        """`vector @ matrix @ vector`, for a matrix that is not banded."""
        groups, border = self.split(vector)
        coupling = 2 * (self.across * groups).sum(axis=(1, 2)) + self.corner @ border
        return (groups * times(self.within, groups)).sum() + border @ coupling

    def damped(self, share: Any) -> "Precision":
        """With each diagonal entry raised by this share of its size, or to 1 if it is zero."""

        def raised(matrix: Any) -> Any:
            identity = np.eye(len(matrix)).reshape(matrix.shape[:2] + (1,) * (matrix.ndim - 2))
            return matrix + identity * jnp.where(matrix == 0, 1, share * jnp.abs(matrix))

        return self._replace(within=raised(self.within), corner=raised(self.corner))


def gradient_and_precision(
    log_density: Callable[[Any], Any], point: Any, sparsity: Sparsity, work: int
) -> tuple[jax.Array, Precision]:
    """A density's gradient at a point, and minus its Hessian, if that has this sparsity.

    `work` is about how many numbers one evaluation holds.
    """
    gradient, product = jax.linearize(jax.grad(log_density), point)
    width, count, period = sparsity.width, sparsity.num_groups, 3 if sparsity.banded else 1
    # Elements of one colour share no neighbour but the border, so one product serves them all.
    phases = np.arange(count) % period
    colours = np.append(
        phases * width + np.arange(width)[:, None], period * width + np.arange(sparsity.border)
    )

    def column(colour: Any) -> jax.Array:
        return -product((colours == colour).astype(point.dtype))

    probes = np.arange(sparsity.num_probes)
    if len(probes) * work <= _MAX_ELEMENTS:
        columns = jax.vmap(column)(probes)
    else:
        columns = jax.lax.map(column, probes)
    in_groups = columns[:, : width * count].reshape(len(probes), width, count)
    by_phase = in_groups[: period * width].reshape(period, width, width, count).swapaxes(1, 2)

    def blocks(lag: int) -> jax.Array:
        chosen = (phases - lag) % period == np.arange(period)[:, None]
        return jnp.where(chosen[:, None, None] & (np.arange(count) >= lag), by_phase, 0).sum(axis=0)

    return gradient, Precision(
        blocks(0),
        blocks(1) if sparsity.banded else None,
        in_groups[period * width :],
        columns[period * width :, width * count :],
    )


def factorise(matrix: Precision) -> Precision:
    """The Cholesky factor, which has the same sparsity. NaN if there is none."""
    if matrix.before is None:
        factor = matrix._replace(within=cholesky(matrix.within))
    else:

        def step(last: Any, blocks: Any) -> Any:
            before = jax.vmap(solve_lower, (None, 0))(last, blocks[1])
            within = cholesky(blocks[0] - gram(before))
            return within, (within, before)

        within, before = _along_groups(step, jnp.eye(len(matrix.within)), matrix[:2])
        factor = matrix._replace(within=within, before=before)
    if not len(matrix.corner):
        return factor
    across = jax.vmap(lambda row: _forward(factor, row))(matrix.across)
    rest = matrix.corner - jnp.tensordot(across, across, ((1, 2), (1, 2)))
    return factor._replace(across=across, corner=cholesky(rest))


def half_log_determinant(factor: Precision) -> jax.Array:
    return jnp.log(diagonal(factor.within)).sum() + jnp.log(diagonal(factor.corner)).sum()


def whiten(factor: Precision, gradient: Any) -> jax.Array:
    """The factor's inverse times a vector. `correlate` of the result is a Newton step."""
    groups, border = factor.split(gradient)
    groups = _forward(factor, groups)
    if len(border):
        border = solve_lower(factor.corner, border - (factor.across * groups).sum(axis=(1, 2)))
    return jnp.append(groups, border)


def correlate(factor: Precision, white: Any) -> jax.Array:
    """From standard normal noise to a draw of the Gaussian with this precision and mean zero."""
    groups, border = factor.split(white)
    if len(border):
        border = solve_lower(factor.corner, border, transposed=True)
        groups = groups - jnp.tensordot(border, factor.across, 1)
    if factor.before is None:
        return jnp.append(solve_lower(factor.within, groups, transposed=True), border)

    def step(later: Any, blocks: Any) -> Any:
        solution = solve_lower(blocks[0], blocks[2] - later, transposed=True)
        return times(blocks[1].T, solution), solution

    start = jnp.zeros(len(groups))
    return jnp.append(_along_groups(step, start, (*factor[:2], groups), reverse=True), border)


def _forward(factor: Precision, groups: Any) -> jax.Array:
    if factor.before is None:
        return solve_lower(factor.within, groups)

    def step(last: Any, blocks: Any) -> Any:
        solution = solve_lower(blocks[0], blocks[2] - times(blocks[1], last))
        return solution, solution

    return _along_groups(step, jnp.zeros(len(groups)), (*factor[:2], groups))


def _along_groups(step: Callable[..., Any], start: Any, arrays: Any, reverse: bool = False) -> Any:
    """`lax.scan` along the last axis."""
    inputs = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), tuple(arrays))
    outputs = jax.lax.scan(step, start, inputs, reverse=reverse)[1]
    return jax.tree.map(lambda array: jnp.moveaxis(array, 0, -1), outputs)
