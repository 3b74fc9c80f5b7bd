"""Bands round numeric predictions: how far outcomes lie outside, and intervals from that."""

from typing import Any, NamedTuple

import numpy as np

from bayesuq._conformal.scores import CQR, BandScore, Scaled, worst
from bayesuq._errors import UnsupportedModelError
from bayesuq._families.censoring import bounds_of, is_censored, is_missing
from bayesuq._predictive.outside import required
from bayesuq._predictive.predictive import Predictive, mixture_of
from bayesuq._predictive.regions import Intervals, as_outcomes


class Band(NamedTuple):
    """Two ends, and the unit in which distance from them is measured, each (rows, ...)."""

    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray

    def scores(self, y: np.ndarray, limits: Any) -> np.ndarray:
        """(rows,); or with censoring (rows, 2), the most that each may lie below, and above."""
        values, masked = as_outcomes(y, self.low.shape)
        if not is_censored(y).any():
            return worst(np.maximum(self.low - values, values - self.high) / self.unit, masked)
        lower, upper = np.where(masked, np.clip(bounds_of(y), *limits), values)
        gaps = self.low - lower, upper - self.high
        return np.stack([worst(gap / self.unit, is_missing(y)) for gap in gaps], axis=1)

    def ends(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest outcomes within (rows, 1) thresholds, or (rows, 2) by side."""
        margin = thresholds.T.reshape(-1, len(self.low), *(1,) * (self.low.ndim - 1)) * self.unit
        # An outcome that ties with the threshold must not be lost to rounding in its score.
        with np.errstate(over="ignore", invalid="ignore"):
            is_exact = (self.unit == 1) & (margin.astype(np.float32) == margin)
            margin = margin + np.where(is_exact | np.isinf(margin), 0, 2 * np.spacing(abs(margin)))
        return self.low - margin[0], self.high + margin[-1]


def band_of(score: BandScore, predictive: Predictive, level: float) -> Band:
    if isinstance(score, CQR):
        tail = (1 - float(score.level or level)) / 2
        quantile = required(predictive, "quantile", "The cqr score, which 'auto' picks,")
        low, high = quantile(tail), quantile(1 - tail)
        unit = high - low + (predictive.kind == "count") if score.relative else 1.0
    else:
        low = high = required(predictive, "mean", f"The {score.name} score")
        unit = required(predictive, "std", "The scaled score") if isinstance(score, Scaled) else 1.0
    band = Band(
        np.asarray(low, float), np.asarray(high, float), np.maximum(unit, 1e-100, dtype=float)
    )
    finite = np.isfinite(sum(band))
    if not finite.all():
        raise UnsupportedModelError(
            f"The {score.name} score is not finite in row {np.argwhere(~finite)[0, 0]}, as when "
            "the predictive has no mean or variance. Use score='cqr', and check the fit."
        )
    return band


def tidy(predictive: Predictive, lower: np.ndarray, upper: np.ndarray) -> Intervals:
    """Intervals cut to what the target can be. One that is empty becomes its middle point."""
    with np.errstate(invalid="ignore"):
        middle = (lower + upper) / 2
    if predictive.kind == "count":
        lower, upper, middle = np.ceil(lower - 1e-9), np.floor(upper + 1e-9), np.round(middle)
    ends = np.where(lower <= upper, [lower, upper], middle)
    return Intervals(*(np.clip(ends, *limits_of(predictive)) + 0.0))


def limits_of(predictive: Any) -> Any:
    # Another library's predictive does not say what its support is.
    is_ours = isinstance(predictive, Predictive)
    return mixture_of(predictive).limits if is_ours else (-np.inf, np.inf)
