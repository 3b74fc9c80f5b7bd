"""Distances between two forecasters on the same rows (Izmailov et al. 2021)."""

import numpy as np
from numpy.typing import ArrayLike

from bayesuq.metrics import _inputs


def agreement(probs: ArrayLike, other: ArrayLike) -> float:
    """The share of rows on which two (rows, classes) forecasts have the same top class.

    Examples:
        >>> bq.metrics.agreement([[0.9, 0.1], [0.6, 0.4]], [[0.8, 0.2], [0.4, 0.6]])
        0.5
    """
    probs, other = _pair(probs, other)
    return float(np.mean(probs.argmax(axis=1) == other.argmax(axis=1)))


def total_variation(probs: ArrayLike, other: ArrayLike) -> float:
    """The mean total variation distance, 0 to 1, between two (rows, classes) forecasts.

    Examples:
        >>> bq.metrics.total_variation([[1.0, 0.0]], [[0.75, 0.25]])
        0.25
    """
    probs, other = _pair(probs, other)
    return float(np.abs(probs - other).sum(axis=1).mean() / 2)


def wasserstein(samples: ArrayLike, other: ArrayLike) -> float:
    """The Wasserstein-1 distance between two sets of samples, averaged over rows.

    Args:
        samples: (samples, rows, ...), or (samples,) for one distribution.
        other: The same rows; the number of samples may differ.

    Examples:
        >>> bq.metrics.wasserstein([0.0, 1.0], [3.0, 4.0])
        3.0
    """
    first, second = _inputs.numbers("samples", samples), _inputs.numbers("other", other)
    _inputs.require_same_shape(samples=first.shape[1:], other=second.shape[1:])
    # Both quantile functions are constant between these steps, counted in whole numbers.
    steps = np.union1d(np.arange(len(first)) * len(second), np.arange(len(second)) * len(first))
    total = len(first) * len(second)
    gaps = abs(
        np.sort(first, axis=0)[steps // len(second)] - np.sort(second, axis=0)[steps // len(first)]
    )
    return float(np.tensordot(np.diff(steps, append=total) / total, gaps, axes=1).mean())


def _pair(probs: ArrayLike, other: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    first, second = _inputs.probabilities("probs", probs), _inputs.probabilities("other", other)
    _inputs.require_same_shape(probs=first.shape, other=second.shape)
    return first, second
