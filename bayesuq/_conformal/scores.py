"""Conformal scores: how strange an outcome is, and which outcomes are not too strange."""

import hashlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral, Real
from typing import ClassVar

import numpy as np

from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._predictive.predictive import Predictive
from bayesuq._predictive.regions import Intervals, as_labels, as_outcomes, check_level, pick
from bayesuq._seeds import derive_key, generator

Band = tuple[np.ndarray, np.ndarray, np.ndarray | float]


class BandScore(ABC):
    """How far a number lies outside a band, in some unit."""

    name: ClassVar[str]

    @property
    def _follows_level(self) -> bool:
        return False

    @abstractmethod
    def _band(self, predictive: Predictive, level: float) -> Band:
        """The band's two ends and the unit, each (rows, ...)."""

    def _checked_band(self, predictive: Predictive, level: float) -> Band:
        low, high, unit = (np.asarray(part, float) for part in self._band(predictive, level))
        finite = np.isfinite(low + high + unit)
        if not finite.all():
            raise UnsupportedModelError(
                f"The {self.name} score is not finite in row {np.argwhere(~finite)[0, 0]}, as when "
                "the predictive has no mean or variance. Use score='cqr', and check the fit."
            )
        return low, high, np.maximum(unit, 1e-100)

    def _calibration(self, predictive: Predictive, y: np.ndarray, level: float) -> np.ndarray:
        low, high, unit = self._checked_band(predictive, level)
        values, missing = as_outcomes(y, low.shape)
        return _worst(np.maximum(low - values, values - high) / unit, missing)

    def _region(self, predictive: Predictive, threshold: np.ndarray, level: float) -> Intervals:
        low, high, unit = self._checked_band(predictive, level)
        margin = threshold.reshape(-1, *(1,) * (low.ndim - 1)) * unit
        # An outcome that ties with the threshold must not be lost to rounding in its score.
        with np.errstate(over="ignore", invalid="ignore"):
            is_exact = (unit == 1) & (margin.astype(np.float32) == margin)
            margin = margin + np.where(is_exact | np.isinf(margin), 0, 2 * np.spacing(abs(margin)))
        return tidy(predictive, low - margin, high + margin)


@dataclass(frozen=True, kw_only=True)
class Absolute(BandScore):
    """The distance from the predictive mean: every row gets the same width (Lei et al. 2018)."""

    name = "absolute"

    def _band(self, predictive: Predictive, level: float) -> Band:
        return predictive.mean, predictive.mean, 1.0


@dataclass(frozen=True, kw_only=True)
class Scaled(BandScore):
    """The distance from the predictive mean, in predictive standard deviations."""

    name = "scaled"

    def _band(self, predictive: Predictive, level: float) -> Band:
        return predictive.mean, predictive.mean, predictive.std


@dataclass(frozen=True, kw_only=True)
class CQR(BandScore):
    """The distance outside a credible interval (Romano, Patterson and Candes 2019).

    Attributes:
        level: Of that interval; by default, whichever level is asked of the region.
        relative: Whether to measure in the interval's own widths (Sesia and Candes 2020).
    """

    name = "cqr"

    level: float | None = None
    relative: bool = False

    def __post_init__(self) -> None:
        if self.level is not None:
            check_level(self.level)

    @property
    def _follows_level(self) -> bool:
        return self.level is None

    def _band(self, predictive: Predictive, level: float) -> Band:
        tail = (1 - float(self.level or level)) / 2
        low, high = predictive.quantile(tail), predictive.quantile(1 - tail)
        return low, high, high - low + (predictive.kind == "count") if self.relative else 1.0


class LabelScore(ABC):
    """A score for every label of every row."""

    name: ClassVar[str]

    @abstractmethod
    def _scores(self, probs: np.ndarray, seed: int, *, calibrating: bool) -> np.ndarray:
        """(rows, ..., classes). A set holds the labels that score at most the threshold."""

    def _calibration(self, probs: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
        labels, missing = as_labels(y, probs.shape)
        return _worst(pick(self._scores(probs, seed, calibrating=True), labels), missing)


@dataclass(frozen=True, kw_only=True)
class LAC(LabelScore):
    """One minus the label's probability: the smallest sets (Sadinle, Lei and Wasserman 2019)."""

    name = "lac"

    def _scores(self, probs: np.ndarray, seed: int, *, calibrating: bool) -> np.ndarray:
        return -probs  # the same order, without rounding small probabilities into ties


@dataclass(frozen=True, kw_only=True)
class APS(LabelScore):
    """The probability of all likelier labels (Romano, Sesia and Candes 2020).

    Equal probabilities are ranked by label, in calibration and prediction alike.

    Attributes:
        randomized: Whether to add a random share of the label's own probability, which gives
            exact coverage. Otherwise labels are added until the threshold is reached.
    """

    name = "aps"

    randomized: bool = True

    def _penalties(self, classes: int) -> np.ndarray:
        return np.zeros(classes)

    def _scores(self, probs: np.ndarray, seed: int, *, calibrating: bool) -> np.ndarray:
        order = np.argsort(-probs, axis=-1, kind="stable")
        ranked = np.take_along_axis(probs, order, axis=-1)
        totals = ranked.cumsum(axis=-1) + self._penalties(probs.shape[-1])
        if self.randomized:
            # Seeding from the rows too gives fresh numbers to rows that arrive one at a time.
            rows = hashlib.sha256(probs[:16].round(6).tobytes()).hexdigest()
            stream = generator(derive_key(seed, "aps", calibrating, rows))
            totals -= stream.random((*probs.shape[:-1], 1)) * ranked
        elif not calibrating:
            # A label enters while the labels before it fall short of the threshold.
            totals[..., 1:] = np.minimum(np.nextafter(totals[..., :-1], np.inf), totals[..., 1:])
            totals[..., 0] = -np.inf
        scores = np.empty_like(totals)
        np.put_along_axis(scores, order, totals, axis=-1)
        return scores


@dataclass(frozen=True, kw_only=True)
class RAPS(APS):
    """APS with a penalty that keeps unlikely labels out (Angelopoulos et al. 2021).

    Attributes:
        penalty: What each further rank adds to the score.
        num_free: How many ranks pay none.
    """

    name = "raps"

    penalty: float = 0.01
    num_free: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.penalty, Real) or not 0 <= self.penalty < math.inf:
            raise DataError(f"RAPS's penalty must be a number of at least 0; got {self.penalty!r}.")
        if not isinstance(self.num_free, Integral) or self.num_free < 0:
            raise DataError(
                f"RAPS's num_free must be a whole number of at least 0; got {self.num_free!r}."
            )

    def _penalties(self, classes: int) -> np.ndarray:
        return self.penalty * (np.arange(1, classes + 1) - self.num_free).clip(0)


Score = BandScore | LabelScore
SCORES: dict[str, Score] = {score.name: score for score in (Absolute(), Scaled(), CQR())}
SCORES |= {"lac": LAC(), "aps": APS(), "aps_classic": APS(randomized=False), "raps": RAPS()}


def resolve_score(score: str | Score, kind: str) -> Score:
    """The settings that `score` stands for, if they suit a target of this kind."""
    family = LabelScore if kind == "categorical" else BandScore
    if score == "auto":
        return LAC() if kind == "categorical" else CQR(level=0.9, relative=True)
    found = SCORES.get(score) if isinstance(score, str) else score
    found = found() if isinstance(found, type) and issubclass(found, family) else found
    if not isinstance(found, family):
        names = ", ".join(repr(name) for name, s in SCORES.items() if isinstance(s, family))
        raise DataError(
            f"score={score!r} is not a score for a {kind} target. Use 'auto', {names}, or a "
            "settings object of one."
        )
    return found


def _worst(scores: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """A vector's score is its worst coordinate's, so that a region holds all of them at once."""
    return np.where(missing, -np.inf, scores).reshape(len(scores), -1).max(axis=1)


def tidy(predictive: Predictive, lower: np.ndarray, upper: np.ndarray) -> Intervals:
    """Intervals cut to what the target can be. One that is empty becomes its middle point."""
    with np.errstate(invalid="ignore"):
        middle = (lower + upper) / 2
    if predictive.kind == "count":
        lower, upper, middle = np.ceil(lower - 1e-9), np.floor(upper + 1e-9), np.round(middle)
    ends = np.where(lower <= upper, [lower, upper], middle)
    # Another library's predictive does not say what its support is.
    limits = predictive._limits if isinstance(predictive, Predictive) else (-np.inf, np.inf)
    return Intervals(*(np.clip(ends, *limits) + 0.0))
