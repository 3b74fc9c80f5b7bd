"""Identical rows, scored once with a weight."""

from dataclasses import replace

import jax
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.minibatches import row_coupling
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._rewriting.rewrite import Rewrite, Rewritten
from bayesuq._rewriting.sufficient import Statistics
from bayesuq._runtime.programs import precision

_NAME = "merge rows"
# With fewer rows, or fewer repeats, analysing the rows costs more than merging them saves.
_MIN_ROWS = 2000
_MAX_DISTINCT_SHARE = 0.6


def _merge(original: BoundModel, bound: BoundModel, attempt: int) -> Rewritten | Finding:
    if bound.data.state(Statistics):
        return Finding(_NAME, "sufficient statistics stand for the rows already")
    if attempt or not repeats_rows(bound):
        return Finding(_NAME, f"there are under {_MIN_ROWS:,} rows, or few of them repeat")
    found = rows_of(original)
    if row_coupling(original) or not (found.is_proved and found.rest_is_fixed) or found.latents:
        return Finding(_NAME, "rows with equal entries are not shown to have equal terms")
    arrays, rows = bound.arguments.arrays, found.arguments
    first, group = _distinct([arrays[name] for name in rows.arrays])
    # Sizes come in steps of at most an eighth, so that other data can share the compiled code.
    step = 1 << max(len(first).bit_length() - 4, 0)
    size = -(-len(first) // step) * step
    weights = np.bincount(group, bound.source.weights, size).astype(float)
    with precision(bound.dtype):
        data = jax.device_put(Batch(rows.take(bound.arguments, np.resize(first, size)), weights))
    count = (
        bound.num_rows if bound.source.weights is None else np.count_nonzero(bound.source.weights)
    )
    claim = f"the {count:,} rows were merged into {len(first):,} distinct ones"
    return Rewritten(replace(bound, data=data), Finding(_NAME, claim))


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


MERGE_ROWS = Rewrite(_NAME, frozenset({"rows"}), _merge, repeats_rows)
