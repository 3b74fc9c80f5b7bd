"""Tests that tell a calibration fault from noise."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bayesuq._errors import DataError
from bayesuq._seeds import derive_key, generator
from bayesuq.metrics import _inputs
from bayesuq.metrics._calibration import bin_index, binned_error


@dataclass(frozen=True)
class Significance:
    """The outcome of a test of calibration.

    Attributes:
        statistic: How far the outcomes are from calibrated.
        p_value: How often a calibrated forecaster would be at least as far.

    Examples:
        >>> result = bq.metrics.pit_test([0.125, 0.375, 0.625, 0.875])
        >>> result.statistic, result.p_value
        (0.125, 1.0)
    """

    statistic: float
    p_value: float


def calibration_test(
    probs: ArrayLike, labels: ArrayLike, *, num_resamples: int = 999, seed: int = 0
) -> Significance:
    """Test the calibration of the whole probability vector by consistency resampling.

    Labels are redrawn from `probs` (Vaicenavicius et al. 2019) and three measures are taken on
    each set: the total variation between forecast and frequency over cells of the simplex, the log
    loss and the top-label ECE. Cells alone lose power as classes multiply; the other two keep it.
    The statistic is the largest of the three in standard deviations. Real and redrawn labels are
    treated alike, so the test's size is exact.

    Args:
        probs: (rows, classes), or (rows,) for the probability of class 1.
        labels: (rows,) from 0.
        num_resamples: The smallest possible p-value is 1 / (num_resamples + 1).
        seed: For the redrawn labels.

    Examples:
        >>> bq.metrics.calibration_test([0.9] * 100, [0, 1] * 50).p_value  # 90% sure, 50% right
        0.001
    """
    probs, labels = _inputs.classified(probs, labels)
    _inputs.count("num_resamples", num_resamples)
    probs = probs / probs.sum(axis=1, keepdims=True)
    size, classes = probs.shape
    rows = np.arange(size)
    cells = _simplex_cells(probs)
    expected = np.zeros((cells.max() + 1, classes))
    np.add.at(expected, cells, probs)
    surprise = -np.log(np.maximum(probs, 1e-300))
    confidence, top = probs.max(axis=1), probs.argmax(axis=1)
    index = bin_index(confidence, 10, "equal_mass")

    def measure(outcomes: np.ndarray) -> tuple[float, float, float]:
        counts = np.bincount(cells * classes + outcomes, minlength=expected.size)
        return (
            np.abs(counts - expected.ravel()).sum() / (2 * size),
            surprise[rows, outcomes].mean(),
            binned_error(index, confidence, outcomes == top),
        )

    # Shifting each row's cumulative sums by its number lets one search draw every label.
    ladder = (np.minimum(probs.cumsum(axis=1), 1) + rows[:, None]).ravel()
    random = generator(derive_key(seed, "calibration_test"))
    measures = [measure(labels)]
    for _ in range(num_resamples):
        drawn = np.searchsorted(ladder, rows + random.random(size), side="right") - rows * classes
        measures.append(measure(np.minimum(drawn, classes - 1)))
    scores = (measures - np.mean(measures, axis=0)) / np.maximum(np.std(measures, axis=0), 1e-9)
    # Too small a log loss is a fault as well: underconfidence.
    scores[:, 1] = np.abs(scores[:, 1])
    largest = scores.max(axis=1)
    return Significance(float(largest[0]), float(np.mean(largest >= largest[0] - 1e-6)))


def pit(samples: ArrayLike, y: ArrayLike, *, seed: int = 0) -> np.ndarray:
    """The probability integral transform from samples: each outcome's rank, ties broken at random.

    It is exactly uniform for a calibrated forecaster, for counts too and with however few samples.

    Args:
        samples: (samples, rows, ...) from the forecast.
        y: (rows, ...) outcomes.
        seed: For the random part.

    Returns:
        A vector with a value per entry of `y` that is not masked.

    Examples:
        >>> samples = np.arange(99.0)[:, None]
        >>> bq.metrics.pit(samples, [79.5]).round(1)
        array([0.8])
    """
    samples, y = _inputs.sampled(samples, y)
    below, up_to = (samples < y).sum(axis=0), (samples <= y).sum(axis=0) + 1
    return randomized_pit(below / (len(samples) + 1), up_to / (len(samples) + 1), seed=seed)


def randomized_pit(cdf_below: ArrayLike, cdf: ArrayLike, *, seed: int = 0) -> np.ndarray:
    """The PIT of counts: a uniform draw from the jump that the CDF makes at each outcome.

    Args:
        cdf_below: (rows, ...) the CDF at `y - 1`.
        cdf: (rows, ...) the CDF at `y`.
        seed: For the draw.

    Returns:
        A vector with a value per entry that is not masked.

    Examples:
        >>> bq.metrics.randomized_pit(cdf_below=[0.18], cdf=[0.22]).round(1)
        array([0.2])
    """
    low, high = _inputs.aligned(cdf_below=cdf_below, cdf=cdf)
    low, high = _inputs.within_unit("cdf_below", low), _inputs.within_unit("cdf", high)
    if np.any(low > high + 1e-6):
        raise DataError("cdf_below exceeds cdf in some rows. The order is cdf(y - 1), cdf(y).")
    return low + generator(derive_key(seed, "pit")).random(len(low)) * (high - low)


def pit_test(values: ArrayLike) -> Significance:
    """The Kolmogorov-Smirnov test that (rows,) independent PIT values are uniform.

    Examples:
        >>> values = posterior.predict(test).cdf(test["y"])
        >>> bq.metrics.pit_test(values).p_value > 0.05
        True
    """
    from scipy.stats import kstest

    result = kstest(pit_values(values), "uniform")
    return Significance(float(result.statistic), float(result.pvalue))


def pit_values(values: ArrayLike) -> np.ndarray:
    array = _inputs.within_unit("values", values)
    if array.ndim != 1:
        raise DataError(
            f"PIT values must have shape (rows,); got {array.shape}. The entries of a vector "
            "target are not independent, so take one column at a time."
        )
    return array[_inputs.present(values)]


def _simplex_cells(probs: np.ndarray) -> np.ndarray:
    """Each row's cell, from splitting at the mean of the class that varies most."""
    # Cells grow with the rows, and so does their number: both are needed to find any fault.
    largest = max(20, 2 * int(np.sqrt(len(probs))))
    cells = np.zeros(len(probs), dtype=int)
    pending, done = [np.arange(len(probs))], 0
    while pending:
        members = pending.pop()
        inside = probs[members]
        column = inside[:, inside.var(axis=0).argmax()]
        above = column > column.mean()
        if len(members) > largest and 0 < above.sum() < len(members):
            pending += [members[above], members[~above]]
        else:
            cells[members] = done
            done += 1
    return cells
