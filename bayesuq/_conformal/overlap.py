"""Tell rows that were used twice from rows that are equal by chance."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtrc

from bayesuq._analysis.rows import analysed_rows
from bayesuq._errors import InferenceWarning
from bayesuq._model.arguments import as_numbers, is_frame, is_numbers, nest, select
from bayesuq._model.bound import BoundModel
from bayesuq._posterior.call_cache import once
from bayesuq._posterior.posterior import Posterior, fit_state

Fingerprints = Mapping[str, np.ndarray]


class Overlap(NamedTuple):
    """How many rows seem to be shared, and whether chance is ruled out."""

    rows: int
    certain: bool


def training_data(posterior: Posterior) -> dict[str, Any]:
    bound = fit_state(posterior).require_model()
    return once("training data", (bound,), lambda: nest(bound.arguments.values))


def fingerprints(posterior: Posterior, data: Any) -> dict[str, np.ndarray]:
    """For each per-row argument in `data`, a hash of each row, (rows,)."""
    bound = fit_state(posterior).require_model()
    return once("fingerprints", (bound, data), lambda: _fingerprints(bound, data))


def outside_fingerprints(predictor: Any, data: Any) -> dict[str, np.ndarray]:
    """The same for another library's predictor, from each array with an entry for every row."""
    count = len(predictor.observed(data))
    named = dict(data.items()) if isinstance(data, Mapping) or is_frame(data) else {}
    arrays = {str(name): np.asarray(value) for name, value in named.items()}
    return {
        name: _hash(np.add(array.reshape(count, -1), 0.0, dtype=float, order="C").view(np.uint64))
        for name, array in arrays.items()
        if array.dtype.kind in "biuf" and array.shape[:1] == (count,)
    }


def _fingerprints(bound: BoundModel, data: Any) -> dict[str, np.ndarray]:
    given, _ = select(bound.source.function, data)
    arrays = {
        name: as_numbers(given[name]) for name in analysed_rows(bound).rows.arrays if name in given
    }
    return {
        name: _hash(np.add(array.reshape(len(array), -1), 0.0, order="C").view(np.uint64))
        for name, array in arrays.items()
        if is_numbers(array) and array.ndim
    }


def _hash(words: np.ndarray) -> np.ndarray:
    """(rows, columns) 64-bit words to (rows,), with SplitMix64's mixing."""
    columns = np.arange(1, words.shape[1] + 1, dtype=np.uint64)
    words = words + columns * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return (words ^ (words >> np.uint64(31))).sum(axis=1)


def overlap(earlier: Fingerprints, later: Fingerprints) -> Overlap:
    """Rows of `later` that repeat `earlier`; none if that is no more than discrete data would."""
    names = sorted(earlier.keys() & later.keys())
    if not names:
        return Overlap(0, False)
    old, new = (_hash(np.stack([side[n] for n in names], axis=1)) for side in (earlier, later))
    values, counts = np.unique(old, return_counts=True)
    shared = int(np.isin(new, values).sum())
    # By Good and Turing's argument, a fresh row hits a value seen once with probability
    # 2 * pairs / len(old). Given hits + pairs, the hits are then binomial.
    hits, pairs = int(np.isin(values[counts == 1], new).sum()), int((counts == 2).sum())
    odds = 2 * len(new) / len(old)
    surprising = hits > 0 and bdtrc(hits - 1, hits + pairs, odds / (1 + odds)) < 1e-4
    distinct = len(values) == len(old)
    if surprising or np.array_equal(old, new) or (distinct and shared == len(new)):
        return Overlap(shared, True)
    return Overlap(shared if distinct else 0, False)


def warn_of_training_rows(
    posterior: Posterior, held_out: Fingerprints, consequence: str, stacklevel: int
) -> None:
    if rows := overlap(fingerprints(posterior, training_data(posterior)), held_out).rows:
        warnings.warn(
            f"{rows} of the calibration rows equal training rows. If they were used in the fit, "
            f"{consequence}. Calibrate on held-out rows.",
            InferenceWarning,
            stacklevel + 1,
        )
