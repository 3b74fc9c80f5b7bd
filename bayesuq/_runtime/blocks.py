"""Mapping a program of one fixed shape over any number of items."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bayesuq._runtime.threads import thread_map


def padded_indices(start: int, size: int, count: int) -> np.ndarray:
    """`size` indices from `start` into `count` items; past the end, the last is repeated."""
    return np.minimum(np.arange(start, start + size), count - 1)


def map_blocks(function: Callable[[np.ndarray], Any], count: int, size: int) -> Any:
    """`function(indices)` on padded blocks of `count` items, on all cores, joined and trimmed.

    `function` may call programs but not trace, and returns a pytree of (size, ...) arrays.
    """
    blocks = [padded_indices(start, size, count) for start in range(0, count, size)]
    parts = thread_map(function, blocks)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:count], *parts)
