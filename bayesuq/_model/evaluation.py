"""Functions of the model, evaluated at many positions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._jaxpr.hoisting import hoisted
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._runtime.blocks import map_blocks
from bayesuq._seeds import split_key

_WORK_PER_BLOCK = 20_000_000
_NUM_SUMMARY_ROWS = 32


def _mapped(
    bound: BoundModel, inputs: Any, data: Batch, *, function: Callable[..., Any], **static: Any
) -> Any:
    def one(each: Any) -> Any:
        return function(bound, each, data, **static)

    is_costly = bound.structure.dataflow.factorised
    example = jax.tree.map(lambda array: array[0], inputs)
    return jax.lax.map(hoisted(one, example) if is_costly else one, inputs)


def data_size(bound: BoundModel) -> int:
    """How many numbers a position and the data hold: a rough cost of one evaluation."""
    return bound.size + sum(np.size(leaf) for leaf in jax.tree.leaves(bound.data))


def _block_size(bound: BoundModel) -> int:
    return int(np.clip(_WORK_PER_BLOCK // data_size(bound), 1, 250))


def compile_at_positions(bound: BoundModel, function: Callable[..., Any], **static: Any) -> None:
    """Start compiling what `at_positions` will need. Its shape does not depend on their number."""
    block = np.zeros((_block_size(bound), bound.size), bound.dtype)
    bound.compile(_mapped, block, bound.data, function=function, **static)


def at_positions(
    bound: BoundModel, function: Callable[..., Any], positions: Any, **static: Any
) -> Any:
    """`function(bound, position, data, **static)` at each of (count, size) positions, stacked.

    `positions` may also be a tuple of arrays that lead with that count, such as keys beside them.
    """

    def take(indices: np.ndarray) -> Any:
        return jax.tree.map(
            lambda a: a[indices].astype(bound.dtype if a.dtype.kind == "f" else a.dtype), positions
        )

    count, size = len(jax.tree.leaves(positions)[0]), _block_size(bound)
    example = take(np.zeros(size, int))
    program = bound.compile(_mapped, example, bound.data, function=function, **static)
    return map_blocks(lambda indices: program.numpy(take(indices), bound.data), count, size)


def _to_model(bound: BoundModel, position_and_key: Any, data: Batch) -> tuple[Any, Any]:
    position, key = position_and_key
    return bound.coordinates.to_model(bound.source.function, position, key, data)


def in_model_coordinates(
    bound: BoundModel, positions: np.ndarray, key: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`Coordinates.to_model` at (..., size) positions."""
    flat = positions.reshape(-1, bound.size)
    mapped, excess = at_positions(bound, _to_model, (flat, split_key(key, len(flat))))
    return mapped.reshape(*positions.shape[:-1], -1), excess.reshape(positions.shape[:-1])


def prediction_summary(bound: BoundModel, position: jax.Array, data: Batch) -> jax.Array:
    """The log likelihoods and means of a few training rows, which identify a network."""
    sites = bound.sites(position, Batch(data.arguments))
    site = sites[
        bound.structure.target or next(n for n, s in sites.items() if s.role == "observed")
    ]
    parts = [site.log_prob]
    location = getattr(getattr(site.distribution, "base_dist", site.distribution), "loc", None)
    parts += [] if location is None else [location]
    spread = [np.linspace(0, jnp.size(p) - 1, min(jnp.size(p), _NUM_SUMMARY_ROWS)) for p in parts]
    return jnp.concatenate(
        [jnp.ravel(p)[i.astype(int)] for p, i in zip(parts, spread, strict=True)]
    )
