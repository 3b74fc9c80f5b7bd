"""Rows that are reweighted, taken in minibatches or augmented, where the model allows it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.few_rows import few_rows, rows_at_once
from bayesuq._analysis.rows import independent_rows
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch


def require_rows(bound: BoundModel, purpose: str) -> None:
    """Refuse `purpose` unless rows can be given weights."""
    rows = independent_rows(bound, f"{purpose} needs independent rows, but")
    if rows.latents:
        raise UnsupportedModelError(
            f"{purpose} cannot repeat or leave out rows that each have a latent of their own "
            f"({rows.latents[0][0]!r}). Integrate it out, or use a method that keeps all rows."
        )


def require_minibatches(bound: BoundModel, purpose: str) -> None:
    """Refuse `purpose` unless the density can be estimated from some of the rows."""
    require_rows(bound, purpose)
    if untraced := set(independent_rows(bound).arrays) - set(bound.arguments.arrays):
        raise UnsupportedModelError(
            f"{purpose} needs minibatches, but the model reads {min(untraced)!r} with NumPy or "
            "Python. Use jax.numpy on it, and pass counts such as the number of groups."
        )
    if not independent_rows(bound).is_shown:
        raise UnsupportedModelError(
            f"{purpose} needs minibatches, but a callback reads the rows, and may mix them. Call "
            "it under jax.vmap, one row at a time."
        )
    if not independent_rows(bound).rest_is_fixed:
        raise UnsupportedModelError(
            f"{purpose} needs minibatches, but a prior or factor of the model is computed from "
            "the rows. Pass such statistics in as arguments, or fit on all rows at once."
        )


def minibatch(bound: BoundModel, data: Batch, indices: jax.Array) -> Batch:
    """The rows at `indices`, weighted so that the log density stays unbiased."""
    weights = jnp.full(len(indices), (bound.num_rows or 0) / len(indices))
    if data.weights is not None:
        weights *= data.weights[indices]
    return Batch(independent_rows(bound).take(data.arguments, indices), weights)


def _of_rows(bound: BoundModel, position: Any, indices: Any, shares: Any, data: Batch) -> Any:
    return bound.log_density(position, minibatch(bound, data, indices).reweighted(shares))


def whole_log_density(bound: BoundModel, position: np.ndarray) -> float:
    """The log density on all rows, a few at a time if they are too many for one pass."""
    if few_rows(bound) is bound:
        return bound.value_and_grad(position)[0]
    count, size = bound.num_rows or 0, rows_at_once(bound)
    blocks = np.arange(count + -count % size).reshape(-1, size)
    found = []
    for block in blocks:
        shares = (block < count) * blocks.size / count
        inputs = (
            position.astype(bound.dtype),
            block % count,
            shares.astype(bound.dtype),
            bound.data,
        )
        found.append(bound.compile(_of_rows, *inputs)(*inputs))
    return float(np.mean(found, dtype=float))


def augmented(
    bound: BoundModel, data: Batch, function: Callable[..., Any], key: jax.Array
) -> Batch:
    """Apply a user's `function(key, batch)` to the per-row arguments."""
    batch = {name: data.arguments.arrays[name] for name in independent_rows(bound).arrays}
    changed = function(key, dict(batch))
    shapes = {name: array.shape for name, array in batch.items()}
    if not isinstance(changed, Mapping) or any(
        jnp.shape(array) != shapes.get(name) for name, array in changed.items()
    ):
        raise DataError(f"augment must return a dict of arrays shaped like its batch, {shapes}.")
    return replace(data, arguments=data.arguments.updated(changed))
