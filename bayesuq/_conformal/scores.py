"""Conformal scores: how strange an outcome is, and which outcomes are not too strange."""

import hashlib
import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import ClassVar

import numpy as np

from bayesuq._errors import DataError
from bayesuq._predictive.regions import as_labels, check_level, pick
from bayesuq._seeds import derive_key, generator


class BandScore:
    """How far a number lies outside a band, in some unit."""

    name: ClassVar[str]


@dataclass(frozen=True, kw_only=True)
class Absolute(BandScore):
    """The distance from the predictive mean: every row gets the same width (Lei et al. 2018).

    Examples:
        >>> sizes = bq.conformalize(posterior, held_out, bq.Absolute()).region(test).sizes
        >>> np.allclose(sizes, sizes[0])
        True
    """

    name = "absolute"


@dataclass(frozen=True, kw_only=True)
class Scaled(BandScore):
    """The distance from the predictive mean, in predictive standard deviations.

    Examples:
        >>> conformal = bq.conformalize(posterior, held_out, bq.Scaled())
        >>> near, far = conformal.region({"x": [0.0, 50.0]}).sizes
        >>> print(near < far)
        True
    """

    name = "scaled"


@dataclass(frozen=True, kw_only=True)
class CQR(BandScore):
    """The distance outside a credible interval (Romano, Patterson and Candes 2019).

    Attributes:
        level: Of that interval; by default, whichever level is asked of the region.
        relative: Whether to measure in the interval's own widths (Sesia and Candes 2020).

    Examples:
        >>> conformal = bq.conformalize(posterior, held_out, bq.CQR(level=0.8))
        >>> conformal.region({"x": [0.0]}, level=0.8).contains([1.0])
        array([ True])
    """

    name = "cqr"

    level: float | None = None
    relative: bool = False

    def __post_init__(self) -> None:
        if self.level is not None:
            check_level(self.level)


class LabelScore:
    """A score for every label of every row."""

    name: ClassVar[str]


@dataclass(frozen=True, kw_only=True)
class LAC(LabelScore):
    """One minus the label's probability: the smallest sets (Sadinle, Lei and Wasserman 2019).

    Examples:
        >>> conformal = bq.conformalize(classifier, held_out, bq.LAC())
        >>> conformal.region({"x": [-3.0, 0.0, 3.0]}).sizes
        array([1, 2, 1])
    """

    name = "lac"


@dataclass(frozen=True, kw_only=True)
class APS(LabelScore):
    """The probability of all likelier labels (Romano, Sesia and Candes 2020).

    Equal probabilities are ranked by label, in calibration and prediction alike.

    Attributes:
        randomized: Whether to add a random share of the label's own probability, which gives
            exact coverage. Otherwise labels are added until the threshold is reached.

    Examples:
        >>> conformal = bq.conformalize(classifier, held_out, bq.APS(randomized=False))
        >>> bq.metrics.empty_rate(conformal.region(test).mask)
        0.0
    """

    name = "aps"

    randomized: bool = True


@dataclass(frozen=True, kw_only=True)
class RAPS(APS):
    """APS with a penalty that keeps unlikely labels out (Angelopoulos et al. 2021).

    Attributes:
        penalty: What each further rank adds to the score.
        num_free: How many ranks pay none.

    Examples:
        >>> conformal = bq.conformalize(classifier, held_out, bq.RAPS(penalty=0.1))
        >>> conformal.region(test).mask.shape
        (200, 2)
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


def label_scores(score: Score, probs: np.ndarray, seed: int, *, calibrating: bool) -> np.ndarray:
    """(rows, ..., classes). A set holds the labels that score at most the threshold."""
    if not isinstance(score, APS):
        return -probs  # the same order, without rounding small probabilities into ties
    order = np.argsort(-probs, axis=-1, kind="stable")
    ranked = np.take_along_axis(probs, order, axis=-1)
    totals = ranked.cumsum(axis=-1)
    if isinstance(score, RAPS):
        totals += score.penalty * (np.arange(1, probs.shape[-1] + 1) - score.num_free).clip(0)
    if score.randomized:
        # Seeding from the rows too gives fresh numbers to rows that arrive one at a time.
        rows = hashlib.sha256(probs[:16].round(6).tobytes()).hexdigest()
        stream = generator(derive_key(seed, "aps", calibrating, rows))
        totals -= stream.random((*probs.shape[:-1], 1)) * ranked
    elif not calibrating:
        # A label enters while the labels before it fall short of the threshold.
        before: np.ndarray = np.nextafter(totals[..., :-1], np.inf)
        np.minimum(before, totals[..., 1:], out=totals[..., 1:])
        totals[..., 0] = -np.inf
    scores = np.empty_like(totals)
    np.put_along_axis(scores, order, totals, axis=-1)
    return scores


def observed_scores(score: LabelScore, probs: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
    labels, missing = as_labels(y, probs.shape)
    return worst(pick(label_scores(score, probs, seed, calibrating=True), labels), missing)


def worst(scores: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """A vector's score is its worst coordinate's, so that a region holds all of them at once."""
    return np.where(missing, -np.inf, scores).reshape(len(scores), -1).max(axis=1)
