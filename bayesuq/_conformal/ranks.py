"""Which calibration score is the threshold."""

import math
import warnings
from fractions import Fraction

import numpy as np

from bayesuq._errors import InferenceWarning


def _exact(level: float) -> Fraction:
    """The fraction that a level stands for: 25 * 0.56 is just over 14 in floating point."""
    return Fraction(str(level)).limit_denominator(10**9)


def conformal_rank(rows: int, level: float) -> int:
    """The threshold's rank, from 1, among `rows` scores. Past `rows` the threshold is infinite."""
    return max(1, math.ceil((rows + 1) * _exact(level)))


def thresholds(
    scores: np.ndarray, level: float, weights: np.ndarray | None, new_weights: np.ndarray | None
) -> np.ndarray:
    """(new rows or 1, sides) thresholds among scores (rows, sides), which share one if they can.

    Censoring makes scores infinite. A side on which they outweigh `1 - level` is left open, and
    the other is calibrated alone. Whenever the new row's own score could change that choice, the
    shared threshold is infinite; so the choice costs no coverage.
    """
    each = np.ones(len(scores)) if weights is None else weights
    total = each.sum() + (np.ones(1) if new_weights is None else new_weights)
    is_open = each @ np.isposinf(scores) > (1 - float(level) + 1e-9) * total[:, None]
    found = np.full(is_open.shape, np.inf)
    for sides in np.unique(is_open, axis=0) if is_open.any() else is_open[:1]:
        counted = np.where(sides, -np.inf, scores).max(axis=1)
        order = np.argsort(counted)
        ordered = None if weights is None else weights[order]
        shared = np.reshape(_threshold(counted[order], level, ordered, new_weights), (-1, 1))
        found = np.where((is_open == sides).all(axis=1, keepdims=True) & ~sides, shared, found)
    return found


def _threshold(
    scores: np.ndarray, level: float, weights: np.ndarray | None, new_weights: np.ndarray | None
) -> np.ndarray | float:
    """The threshold among sorted `scores`; with their weights, one for each new row's weight."""
    extended = np.append(scores, np.inf)
    if weights is None or new_weights is None:
        return extended[conformal_rank(len(scores), level) - 1]
    cumulative = np.cumsum(weights, dtype=np.longdouble)
    total = cumulative[-1] if len(scores) else 0.0
    needed = float(_exact(level)) * (total + new_weights) * (1 - 1e-13)
    return np.where(total > 0, extended[np.searchsorted(cumulative, needed)], np.inf)


def warn_too_few(rows: int, level: float, what: str, stacklevel: int) -> None:
    """Say that regions are infinite, and how many rows would make them finite."""
    needed = math.ceil(_exact(level) / max(1 - _exact(level), Fraction(1, 10**9)))
    warnings.warn(
        f"Level {level} needs at least {needed} {what}, and there are {rows}, so the region is "
        "infinite or holds every label. Add rows, or lower the level.",
        InferenceWarning,
        stacklevel + 1,
    )
