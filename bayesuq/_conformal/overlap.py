"""Tell rows that were used twice from rows that are equal by chance."""

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtrc

from bayesuq._analysis.analysis import rows_of
from bayesuq._errors import DataError, InferenceWarning
from bayesuq._families.censoring import is_missing
from bayesuq._fitted.posterior import Posterior, fit_state
from bayesuq._model.arguments import as_numbers, is_frame, is_numbers, nest, select
from bayesuq._model.bound import BoundModel
from bayesuq._model.labels import with_labels
from bayesuq._posterior.call_cache import observed_once, once
from bayesuq._queries.matching import coded, target_arguments

Fingerprints = Mapping[str, np.ndarray]


class Overlap(NamedTuple):
    """How many rows seem to be shared, and whether chance is ruled out."""

    rows: int
    certain: bool


def training_data(posterior: Posterior) -> dict[str, Any]:
    bound = fit_state(posterior).require_model()
    return once("training data", (bound,), lambda: nest(with_labels(bound.source)))


def fingerprints(posterior: Posterior, data: Any) -> dict[str, np.ndarray]:
    """For each per-row argument in `data`, a hash of each row that has an outcome."""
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
    given = coded(bound, select(bound.source.function, data)[0])
    arrays = {
        name: as_numbers(given[name]) for name in rows_of(bound).arguments.arrays if name in given
    }
    arrays = {name: array for name, array in arrays.items() if is_numbers(array) and array.ndim}
    hashes = {
        name: _hash(np.add(array.reshape(len(array), -1), 0.0, order="C").view(np.uint64))
        for name, array in arrays.items()
    }
    has_nan = any(np.isnan(arrays[name]).any() for name in target_arguments(bound) & arrays.keys())
    if not (has_nan or bound.structure.sites[bound.target].masked):
        return hashes
    # Padding is the same in any data set, and is neither fitted nor scored.
    missing = is_missing(observed_once(bound, data))
    counted = ~missing.reshape(len(missing), -1).all(axis=1)
    return {
        name: each[counted] if len(each) == len(counted) else each for name, each in hashes.items()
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
    old, new = _joined(earlier, names), _joined(later, names)
    values = np.unique(old)
    shared = int(np.isin(new, values).sum())
    # If the rows are exchangeable, a value that occurs twice falls on any two of them alike. So
    # the number of such pairs that lie across the two sets is about binomial.
    pooled, times = np.unique(np.concatenate([old, new]), return_counts=True)
    pairs = pooled[times == 2]
    hits = int((np.isin(pairs, old) & np.isin(pairs, new)).sum())
    across = len(old) * len(new) / math.comb(len(old) + len(new), 2)
    surprising = hits > 0 and bdtrc(hits - 1, len(pairs), across) < 1e-4
    distinct = len(values) == len(old)
    if surprising or np.array_equal(old, new) or (distinct and shared == len(new)):
        return Overlap(shared, True)
    return Overlap(shared if distinct else 0, False)


def _joined(rows: Fingerprints, names: Collection[str]) -> np.ndarray:
    return _hash(np.stack([rows[name] for name in sorted(names)], axis=1))


def _may_be_replicates(
    earlier: Fingerprints, later: Fingerprints, targets: Collection[str]
) -> bool:
    """Whether a design seems to be run again: its outcomes can tie, and some differ this time."""
    names = earlier.keys() & later.keys()
    inputs, outcomes = names.difference(targets), names.intersection(targets)
    if not inputs or not outcomes:
        return False
    values, counts = np.unique(_joined(earlier, inputs), return_counts=True)
    revisited = np.isin(_joined(later, inputs), values[counts == 1])
    repeated = np.isin(_joined(later, names), _joined(earlier, names))
    can_tie = len(np.unique(_joined(earlier, outcomes))) < counts.sum()
    return bool(can_tie and (revisited & ~repeated).any())


def refuse_training_rows(
    posterior: Posterior, held_out: Fingerprints, consequence: str, stacklevel: int
) -> None:
    """Refuse rows that trained the fit, or warn where chance could explain the likeness."""
    training = fingerprints(posterior, training_data(posterior))
    shared, targets = (
        overlap(training, held_out),
        target_arguments(fit_state(posterior).require_model()),
    )
    found = f"{shared.rows} of the calibration rows equal training rows"
    if shared.certain and not _may_be_replicates(training, held_out, targets):
        raise DataError(
            f"{found}, so {consequence}. Calibrate on rows that were held out of the fit."
        )
    if shared.rows:
        warnings.warn(
            f"{found}. If they were used in the fit, {consequence}. Calibrate on held-out rows.",
            InferenceWarning,
            stacklevel + 1,
        )
