"""Conformal regions for a stream of forecasts, whose coverage survives drift."""

import hashlib
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri, softmax

from bayesuq._conformal.bands import band_of, tidy
from bayesuq._conformal.scores import CQR, Absolute, Scaled, worst
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._families.censoring import is_censored
from bayesuq._predictive.outside import checked_kind, checked_probs
from bayesuq._predictive.regions import (
    LabelSets,
    Region,
    as_labels,
    as_outcomes,
    check_level,
    pick,
)

# With this many misses more than the level allows, a region is everything.
_MOST_EXCESS = 15
_REMEMBERED_SCORES = 500
_REMEMBERED_REGIONS = 1024
# The predictive's own region counts for as many outcomes, at first.
_PRIOR_COUNT = 20
# Every pair of rates, for the errors' centre and for their spread, is a candidate.
_CENTRE_RATES, _SPREAD_RATES = np.reshape(
    np.meshgrid([0, 0.01, 0.04, 0.15, 0.5, 1], [0.005, 0.03, 0.12, 0.4]), (2, -1)
)
_FORGETTING = 0.98


@dataclass(frozen=True)
class _Pending:
    """What a horizon expected of an error: each candidate's view, their blend, and a threshold."""

    centres: np.ndarray
    spreads: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    threshold: float


class _Horizon:
    """One stream of errors, each of one row's shape."""

    def __init__(self, level: float, shape: tuple[int, ...], first_threshold: float) -> None:
        self.level, self.first_threshold = level, first_threshold
        self.count, self.misses, self.excess = 0, 0, 0.0
        self.scores: deque[float] = deque(maxlen=_REMEMBERED_SCORES)
        self.centres = np.zeros((*shape, len(_CENTRE_RATES)))
        self.spreads, self.evidence = np.ones_like(self.centres), np.zeros_like(self.centres)

    def forecast(self) -> _Pending:
        seen = len(self.scores)
        recent = sorted(self.scores)[int(self.level * seen)] if seen else 0.0
        usual = (seen * recent + _PRIOR_COUNT * self.first_threshold) / (seen + _PRIOR_COUNT)
        # The guarantee rests on this alone: the factor grows with the excess, and saturates.
        share = max(self.excess / _MOST_EXCESS, -1)
        threshold = usual * np.sqrt((1 + share) / (1 - share)) if share < 1 else np.inf
        weights = softmax(self.evidence - 3 * _CENTRE_RATES**0.25 - 3 * _SPREAD_RATES, axis=-1)
        centre = (weights * self.centres).sum(axis=-1)
        spread = np.exp((weights * np.log(self.spreads)).sum(axis=-1))
        return _Pending(self.centres, self.spreads, centre, spread, threshold)

    def record(self, score: float, missed: bool) -> None:
        self.scores.append(score)
        self.count, self.misses = self.count + 1, self.misses + missed
        self.excess = max(self.excess + missed - (1 - self.level), -_MOST_EXCESS - 1)

    def follow(self, error: np.ndarray, seen: np.ndarray, issued: _Pending) -> None:
        """Weigh the candidates by what they had said, then move each towards the error."""
        error, seen = error[..., None], seen[..., None]
        gaps = abs(error - issued.centres)
        # Student's t with 4 degrees of freedom, so that one outlier decides little.
        fit = -np.log(issued.spreads) - 2.5 * np.log1p((gaps / issued.spreads) ** 2 / 3)
        self.evidence = np.where(seen, _FORGETTING * self.evidence + fit, self.evidence)
        self.evidence = np.maximum(self.evidence - self.evidence.max(-1, keepdims=True), -12)
        self.centres = self.centres + seen * _CENTRE_RATES * (error - self.centres)
        # 1.25 makes a normal's mean absolute error its standard deviation.
        moved = np.minimum(1.25 * gaps, 6 * self.spreads) - self.spreads
        self.spreads = np.maximum(self.spreads + seen * _SPREAD_RATES * moved, 1e-12)


class OnlineConformal:
    """Regions for one forecast after another, corrected by the outcomes as they arrive.

    Row `h` of every predictive is a horizon, with a correction of its own. It follows the centre
    and spread of recent errors at rates that it picks itself, takes the quantile of recent scores,
    and widens or narrows that by its running excess of misses (Gibbs and Candes 2021;
    Angelopoulos, Candes and Tibshirani 2023).

    For any outcomes in the target's support, a horizon misses at most `(1 - level) * n + 15 + d`
    of its first `n`, where `d` is the most regions that awaited their outcomes at once. That bounds
    the average over time; it says nothing of any one step.

    Args:
        level: The share of outcomes to cover.

    Examples:
        >>> predictive = posterior.predict({"x": [0.0]})  # it expects 1, but the level has jumped
        >>> tracker = bq.OnlineConformal(level=0.9)
        >>> for y in np.random.default_rng(0).normal(50, 3, (100, 1)):
        ...     tracker.update(predictive, y)
        >>> tracker.region(predictive).contains([50.0])
        array([ True])
    """

    def __init__(self, level: float = 0.9) -> None:
        check_level(level)
        self._level = float(level)
        self._horizons: list[_Horizon] = []
        self._form: tuple[Any, ...] | None = None
        self._issued: dict[bytes, dict[int, _Pending]] = {}

    @property
    def level(self) -> float:
        """The share of outcomes to cover."""
        return self._level

    def region(self, predictive: Any) -> Region:
        """`Intervals` or `LabelSets` for a predictive whose rows are horizons 1, 2, and so on."""
        parts, key = self._read(predictive)
        forecasts = [horizon.forecast() for horizon in self._horizons[: len(parts[0])]]
        self._issued.pop(key, None)
        self._issued[key] = dict(enumerate(forecasts))
        if len(self._issued) > _REMEMBERED_REGIONS:
            del self._issued[next(iter(self._issued))]
        return _region(predictive, parts, forecasts)

    def update(self, predictive: Any, y: Any) -> None:
        """Learn from the outcomes `y`, (rows, ...), of a predictive. Pass each once; mask the rest.

        Each is judged by the last region given for that predictive, or else by the present one.
        """
        parts, key = self._read(predictive)
        is_labels, rows = len(parts) == 1, len(parts[0])
        y = np.ma.atleast_1d(y)
        values, masked = (as_labels if is_labels else as_outcomes)(y, parts[0].shape)
        if is_censored(y).any():
            raise UnsupportedModelError(
                "OnlineConformal cannot tell whether a censored outcome was covered. Use "
                "bq.conformalize, which counts such rows conservatively."
            )
        if np.isinf(values).any():
            raise DataError(f"y is infinite in row {np.argwhere(np.isinf(values))[0, 0]}. Mask it.")
        issued = self._issued.get(key, {})
        forecasts = [issued.get(row) or self._horizons[row].forecast() for row in range(rows)]
        covered = _region(predictive, parts, forecasts).contains(y)
        errors = pick(parts[0], values) if is_labels else (values - parts[0]) / parts[1]
        scores = worst(
            abs(errors - _each(forecasts, "centre")) / _each(forecasts, "spread"), masked
        )
        for row in np.flatnonzero(scores > -np.inf).tolist():
            issued.pop(row, None)
            self._horizons[row].record(scores[row], not covered[row])
            if not is_labels:
                self._horizons[row].follow(errors[row], ~masked[row], forecasts[row])

    def __repr__(self) -> str:
        seen = [f"{1 - h.misses / h.count:.3f} of {h.count}" for h in self._horizons if h.count]
        return f"OnlineConformal(level={self.level}, covered=[{', '.join(seen)}])"

    def _read(self, predictive: Any) -> tuple[list[np.ndarray], bytes]:
        """Each label's surprise, or a number's centre and rough sd; and a name for them."""
        kind = checked_kind(predictive)
        if kind == "categorical":
            parts = [-np.log(checked_probs(predictive).clip(1e-300, 1))]
            shape, first = parts[0].shape[1:-1], -np.log1p(-self.level)
        else:
            first = ndtri((1 + self.level) / 2)
            score = (
                CQR()
                if hasattr(predictive, "quantile")
                else Scaled()
                if hasattr(predictive, "std")
                else Absolute()
            )
            low, high, unit = band_of(score, predictive, self.level)
            sd = (high - low + (kind == "count")) / (2 * first) if isinstance(score, CQR) else unit
            parts = [(low + high) / 2, np.where(sd > 1e-100, sd, np.ones(low.shape))]
            shape = low.shape[1:]
        if parts[0].ndim == 0:
            raise DataError("A predictive needs an axis of rows, even for one. Use np.atleast_1d.")
        self._form = self._form or (kind, shape)
        if (kind, shape) != self._form:
            raise DataError(
                f"This tracker follows outcomes of kind and shape {self._form}; got {kind, shape}. "
                "Use a tracker for each series."
            )
        while len(self._horizons) < len(parts[0]):
            self._horizons.append(_Horizon(self.level, shape, first))
        return parts, hashlib.sha256(np.stack(parts).tobytes()).digest()


def _each(forecasts: list[_Pending], name: str) -> np.ndarray:
    return np.array([getattr(forecast, name) for forecast in forecasts])


def _region(predictive: Any, parts: list[np.ndarray], forecasts: list[_Pending]) -> Region:
    thresholds = _each(forecasts, "threshold").reshape(-1, *(1,) * (parts[0].ndim - 1))
    if len(parts) == 1:
        return LabelSets(parts[0] < thresholds)
    centre = parts[0] + parts[1] * _each(forecasts, "centre")
    reach = parts[1] * _each(forecasts, "spread") * thresholds
    return tidy(predictive, centre - reach, centre + reach)
