"""Numerical trials, for what no trace shows: NumPy's work, a callback's, a branch on a size.

A trial can find a dependence, but never show that there is none.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from bayesuq._analysis.starts import reference_position
from bayesuq._model.bound import BoundModel


def trial_positions(bound: BoundModel) -> list[np.ndarray]:
    """Positions at several scales, since unscaled inputs can saturate a link."""
    return [reference_position(bound) * scale for scale in (1, 1e-2, 1e-5)]


def trial(
    bound: BoundModel,
    function: Callable[..., Any],
    *inputs: Any,
    positions: Any = None,
    **static: Hashable,
) -> Any:
    """`function(bound, position, *inputs, **static)` in float64, with a last axis of positions."""
    exact = bound.astype("float64")
    points = np.asarray(trial_positions(exact) if positions is None else positions, exact.dtype)
    program = exact.compile(function, points[0], *inputs, quick=True, **static)
    results = [program.numpy(point, *inputs) for point in points]
    return jax.tree.map(lambda *each: np.stack(each, axis=-1), *results)


def unchanged(bound: BoundModel, before: Any, after: Any, *, tolerance: float = 1e-10) -> bool:
    """Whether two pytrees are equal but for rounding. Far from the mode, log densities are huge."""
    tolerance = max(tolerance, 1e-4 * bound.astype("float64").structure.uses_float32)
    return all(
        np.shape(old) == np.shape(new)
        and np.allclose(new, old, tolerance, min(10 * tolerance, 1e-3), equal_nan=True)
        for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    )


def of_rows(arrays: Any, rows: Any) -> Any:
    """These rows of every array in a pytree."""
    return jax.tree.map(lambda array: array[rows], arrays)
