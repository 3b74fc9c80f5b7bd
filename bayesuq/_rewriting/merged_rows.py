"""Identical rows, scored once with a weight."""

from dataclasses import replace

import jax
import numpy as np

from bayesuq._analysis.rows import IndependentRows, row_structure
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._runtime.programs import precision

# With fewer rows, or fewer repeats, analysing the rows costs more than merging them saves.
_MIN_ROWS = 2000
_MAX_DISTINCT_SHARE = 0.6


def merged_rows(bound: BoundModel) -> tuple[BoundModel, int] | None:
    """The model on its distinct rows, and how many they are; `None` if that is wrong or no gain."""
    if not repeats_rows(bound):
        return None
    arrays = bound.arguments.arrays
    rows = row_structure(bound)
    if not (isinstance(rows, IndependentRows) and rows.rest_is_fixed and not rows.latents):
        return None
    if not (rows.is_shown and set(rows.arrays) <= set(arrays)):
        return None
    first, group = _distinct([arrays[name] for name in rows.arrays])
    # Sizes come in steps of at most an eighth, so that other data can share the compiled code.
    step = 1 << max(len(first).bit_length() - 4, 0)
    size = -(-len(first) // step) * step
    weights = np.bincount(group, bound.source.weights, size).astype(float)
    with precision(bound.dtype):
        data = jax.device_put(Batch(rows.take(bound.arguments, np.resize(first, size)), weights))
    return replace(bound, data=data), len(first)


def repeats_rows(bound: BoundModel) -> bool:
    """Whether the arguments that are as long as the rows repeat enough for merging to pay."""
    count = bound.num_rows or 0
    arrays = [array for array in bound.arguments.arrays.values() if array.shape[:1] == (count,)]
    if count < _MIN_ROWS or not arrays:
        return False
    most = _MAX_DISTINCT_SHARE * count
    # One continuous column settles it, without sorting whole rows.
    if any(len(np.unique(array.reshape(len(array), -1)[:, :1])) > most for array in arrays):
        return False
    return len(_distinct(arrays)[0]) <= most


def _distinct(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of rows that are equal bit for bit, and each row's set."""
    table = np.hstack([np.ascontiguousarray(a.reshape(len(a), -1)).view(np.uint8) for a in arrays])
    whole_rows = table.view(f"V{table.shape[1]}").ravel()
    return np.unique(whole_rows, return_index=True, return_inverse=True)[1:]
