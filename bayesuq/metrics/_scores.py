"""Scores of a forecast against what happened. Lower is better, except for accuracy."""

import numpy as np
from numpy.typing import ArrayLike

from bayesuq._errors import DataError
from bayesuq.metrics import _inputs

_CHUNK_ELEMENTS = 2**20


def accuracy(probs: ArrayLike, labels: ArrayLike) -> float:
    """The share of rows whose most probable class is right; a tie goes to the first class.

    Args:
        probs: (rows, classes), or (rows,) for the probability of class 1.
        labels: (rows,) from 0.

    Examples:
        >>> bq.metrics.accuracy([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], [0, 1])
        0.5
    """
    probs, labels = _inputs.classified(probs, labels)
    return float(np.mean(probs.argmax(axis=1) == labels))


def nll(probs: ArrayLike, labels: ArrayLike) -> float:
    """Negative log likelihood (log loss) in nats per row; infinite if a label had probability 0.

    Args:
        probs: (rows, classes), or (rows,) for the probability of class 1.
        labels: (rows,) from 0.

    Examples:
        >>> round(bq.metrics.nll([[0.5, 0.25, 0.25]], [0]), 3)  # log 2
        0.693
    """
    probs, labels = _inputs.classified(probs, labels)
    with np.errstate(divide="ignore"):
        return float(-np.log(probs[np.arange(len(labels)), labels]).mean())


def brier(probs: ArrayLike, labels: ArrayLike) -> float:
    """The Brier score, on scikit-learn's scale: 0 to 1 for two classes, 0 to 2 for more.

    Args:
        probs: (rows, classes), or (rows,) for the probability of class 1.
        labels: (rows,) from 0.

    Examples:
        >>> bq.metrics.brier([0.5, 1.0], [1, 1])
        0.125
    """
    return float(brier_rows(*_inputs.classified(probs, labels)).mean())


def rmse(predictions: ArrayLike, y: ArrayLike) -> float:
    """Root mean squared error over all entries of two arrays of the same shape.

    Examples:
        >>> bq.metrics.rmse([1.0, 5.0], [3.0, 3.0])
        2.0
    """
    predictions, y = _inputs.aligned(predictions=predictions, y=y)
    return float(np.sqrt(np.mean((predictions - y) ** 2)))


def crps(samples: ArrayLike, y: ArrayLike, *, fair: bool = True) -> float:
    """The mean continuous ranked probability score, in the units of `y`.

    Args:
        samples: (samples, rows, ...) from the forecast.
        y: (rows, ...) outcomes.
        fair: Estimate without bias the score of the distribution that the samples came from.
            Otherwise score the samples' own empirical distribution.

    Examples:
        >>> bq.metrics.crps([[0.0], [2.0]], [4.0], fair=False)
        2.5
    """
    samples, y = _inputs.sampled(samples, y)
    if fair and len(samples) < 2:
        raise DataError("The fair CRPS needs at least 2 samples; pass fair=False for a point.")
    step = max(1, _CHUNK_ELEMENTS // len(samples))
    parts = (slice(start, start + step) for start in range(0, len(y), step))
    scores = [crps_rows(np.sort(samples[:, part], axis=0), y[part], fair=fair) for part in parts]
    return float(np.concatenate(scores).mean())


def interval_score(lower: ArrayLike, upper: ArrayLike, y: ArrayLike, *, level: float) -> float:
    """The mean interval (Winkler) score: the width, plus 2 / (1 - level) times any miss.

    Args:
        lower: (rows, ...) lower ends, maybe infinite.
        upper: (rows, ...) upper ends, maybe infinite.
        y: (rows, ...) outcomes.
        level: The coverage that the intervals claim.

    Examples:
        >>> bq.metrics.interval_score([0.0], [2.0], [3.0], level=0.5)  # 2 wide, and 4 for the miss
        6.0
    """
    level = _inputs.fraction("level", level)
    lower, upper, y = _inputs.aligned(lower=lower, upper=upper, y=y, infinite=("lower", "upper"))
    if np.any(lower > upper):
        raise DataError("lower exceeds upper in some rows. The order is lower, upper, y.")
    return float(interval_score_rows(lower, upper, y, level).mean())


def brier_rows(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    errors = probs.copy()
    errors[np.arange(len(labels)), labels] -= 1
    return (errors**2).sum(axis=1) / (2 if probs.shape[1] == 2 else 1)


def crps_rows(ordered: np.ndarray, y: np.ndarray, *, fair: bool = True) -> np.ndarray:
    """Each entry's score from samples sorted along the first axis.

    Written as a sum of pinball losses, which stays accurate under heavy tails: the usual
    difference of two mean distances cancels.
    """
    size = len(ordered)
    levels = np.arange(size) / (size - 1) if fair else (np.arange(size) + 0.5) / size
    excess = ordered - y
    return 2 * np.mean(excess * ((excess > 0) - levels.reshape(-1, *[1] * y.ndim)), axis=0)


def interval_score_rows(
    lower: np.ndarray, upper: np.ndarray, y: np.ndarray, level: float
) -> np.ndarray:
    miss = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return upper - lower + 2 / (1 - level) * miss
