"""A stand-in for a network on more rows than one pass can hold in memory."""

from dataclasses import replace

import jax
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._runtime.programs import precision

# A gradient keeps about as many numbers as the model computes.
_MAX_WORK = 1e8
_COSTLY_ROW = 2e4
_FEWEST_ROWS = 128


def is_costly(bound: BoundModel) -> bool:
    """Whether it is a network so large that each draw adds noticeably to a prediction's time."""
    per_row = bound.structure.work / (bound.num_rows or 1)
    return bound.treatment.train_stochastically and _COSTLY_ROW < per_row < np.inf


def rows_at_once(bound: BoundModel) -> int:
    """How many of its training rows a network should be run on at a time."""
    count, work = bound.num_rows or 0, bound.structure.work
    if not (bound.treatment.train_stochastically and _MAX_WORK < work < np.inf):
        return count
    return min(count, max(_FEWEST_ROWS, int(count * _MAX_WORK / work)))


def few_rows(bound: BoundModel) -> BoundModel:
    """The model with `data` cut to evenly spaced rows that are weighted to stand for all.

    It is the model itself unless that is large, and its traces show independent rows.
    """
    is_large = rows_at_once(bound) < (bound.num_rows or 0)
    return (is_large and bound.derived(_thinned)) or bound


def _thinned(bound: BoundModel) -> BoundModel | None:
    analysis = rows_of(bound)
    if analysis.latents or not analysis.is_proved:
        return None
    count = rows_at_once(bound)
    indices = np.linspace(0, analysis.size - 1, count).astype(int)
    weights = np.full(count, analysis.size / count)
    weights *= 1 if bound.source.weights is None else bound.source.weights[indices]
    with precision(bound.dtype):
        data = jax.device_put(Batch(analysis.arguments.take(bound.arguments, indices), weights))
    return replace(bound, data=data)
