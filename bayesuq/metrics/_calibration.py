"""Binned calibration errors of a classifier, and what chance alone would give."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bayesuq._seeds import derive_key, generator
from bayesuq.metrics import _inputs

Binning = Literal["equal_width", "equal_mass"]
Kind = Literal["top_label", "classwise"]

_FLOOR_RESAMPLES = 200
_BAND_RESAMPLES = 1000


@dataclass(frozen=True, eq=False)
class ReliabilityCurve:
    """Accuracy against confidence; each array has an entry per bin that holds rows.

    Attributes:
        confidence: The mean top probability.
        accuracy: The share of rows whose top class is right.
        count: The number of rows.
        lower: With `upper`, where the accuracy of a calibrated forecaster falls 95% of the time.
        upper: See `lower`.

    Examples:
        >>> curve = bq.metrics.reliability_curve([0.75] * 100, [0, 1] * 50)
        >>> curve.accuracy < curve.lower  # right less often than chance explains
        array([ True])
    """

    confidence: np.ndarray
    accuracy: np.ndarray
    count: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def ece(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    bins: int = 15,
    binning: Binning = "equal_width",
    kind: Kind = "top_label",
) -> float:
    """Expected calibration error: the mean gap between probability and frequency over bins.

    It is above zero even for a calibrated forecaster; read it beside `ece_floor`.

    Args:
        probs: (rows, classes), or (rows,) for the probability of class 1.
        labels: (rows,) from 0.
        bins: How many bins. Each includes its upper edge.
        binning: `"equal_width"`, or `"equal_mass"` for edges at quantiles.
        kind: `"top_label"` bins the largest probability. `"classwise"` bins each class's
            probability and averages over the classes.

    Examples:
        >>> bq.metrics.ece([0.75] * 4, [1, 1, 0, 0])  # 75% sure, 50% right
        0.25
    """
    probs, labels = _inputs.classified(probs, labels)
    errors = [
        binned_error(bin_index(stated, bins, binning), stated, labels == event)
        for stated, event in _claims(probs, kind)
    ]
    return float(np.mean(errors))


def ece_floor(
    probs: ArrayLike,
    *,
    bins: int = 15,
    binning: Binning = "equal_width",
    kind: Kind = "top_label",
    seed: int = 0,
) -> float:
    """The mean `ece` of these same forecasts if they were perfectly calibrated.

    Args:
        probs: (rows, classes), or (rows,) for the probability of class 1.
        bins: As in `ece`.
        binning: As in `ece`.
        kind: As in `ece`.
        seed: For the outcomes that are simulated from `probs`.

    Examples:
        >>> round(bq.metrics.ece_floor([0.75] * 12), 1)
        0.1
    """
    random = generator(derive_key(seed, "ece_floor"))
    errors = []
    for stated, _ in _claims(_inputs.probabilities("probs", probs), kind):
        index = bin_index(stated, bins, binning)
        for _ in range(_FLOOR_RESAMPLES):
            errors.append(binned_error(index, stated, random.random(len(stated)) < stated))
    return float(np.mean(errors))


def mce(
    probs: ArrayLike, labels: ArrayLike, *, bins: int = 15, binning: Binning = "equal_width"
) -> float:
    """Maximum calibration error: the largest top-label gap of any bin. Arguments as in `ece`.

    Examples:
        >>> bq.metrics.mce([0.75, 0.75, 1.0, 1.0], [1, 0, 1, 1])
        0.25
    """
    confidence, hits = top_label(*_inputs.classified(probs, labels))
    index = bin_index(confidence, bins, binning)
    return float(np.max(np.abs(np.bincount(index, hits - confidence)) / np.bincount(index)))


def overconfidence(probs: ArrayLike, labels: ArrayLike) -> float:
    """Mean confidence minus accuracy: above 0 if overconfident, below if underconfident.

    Examples:
        >>> bq.metrics.overconfidence([0.75] * 4, [1, 1, 1, 1])  # 75% sure, always right
        -0.25
    """
    confidence, hits = top_label(*_inputs.classified(probs, labels))
    return float(confidence.mean() - hits.mean())


def reliability_curve(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    bins: int = 15,
    binning: Binning = "equal_width",
    seed: int = 0,
) -> ReliabilityCurve:
    """The points of a top-label reliability diagram and their band. Arguments as in `ece`.

    Examples:
        >>> curve = bq.metrics.reliability_curve([0.6, 0.6, 0.9], [1, 0, 1])
        >>> curve.confidence, curve.accuracy, curve.count
        (array([0.6, 0.9]), array([0.5, 1. ]), array([2, 1]))
    """
    confidence, hits = top_label(*_inputs.classified(probs, labels))
    index = bin_index(confidence, bins, binning)
    count = np.bincount(index)
    random = generator(derive_key(seed, "reliability_curve"))
    simulated = [
        np.bincount(index, random.random(len(index)) < confidence) / count
        for _ in range(_BAND_RESAMPLES)
    ]
    lower, upper = np.quantile(simulated, [0.025, 0.975], axis=0, method="inverted_cdf")
    return ReliabilityCurve(
        np.bincount(index, confidence) / count,
        np.bincount(index, hits) / count,
        count,
        lower,
        upper,
    )


def top_label(probs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's confidence, and whether its top class is right."""
    return probs.max(axis=1), probs.argmax(axis=1) == labels


def bin_index(values: np.ndarray, bins: int, binning: Binning) -> np.ndarray:
    """Each value's bin, counting only bins that hold values. Equal values share a bin."""
    _inputs.choice("binning", binning, ("equal_width", "equal_mass"))
    edges = np.arange(1, _inputs.count("bins", bins)) / bins
    if binning == "equal_mass":
        edges = np.quantile(values, edges)
    return np.unique(np.searchsorted(edges, values), return_inverse=True)[1]


def binned_error(index: np.ndarray, stated: np.ndarray, happened: np.ndarray) -> float:
    return float(np.abs(np.bincount(index, happened - stated)).sum() / len(index))


def _claims(probs: np.ndarray, kind: Kind) -> Iterator[tuple[np.ndarray, np.ndarray | int]]:
    """Pairs of a stated probability and the class that it is stated for."""
    _inputs.choice("kind", kind, ("top_label", "classwise"))
    if kind == "top_label":
        yield probs.max(axis=1), probs.argmax(axis=1)
    else:
        yield from zip(probs.T, range(probs.shape[1]), strict=True)
