"""One horizon of an online tracker: where its errors lie, and how far a region must reach."""

from collections import deque
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

# With this many misses more than the level allows, a region is everything.
_MOST_EXCESS = 15
_REMEMBERED_SCORES = 500
_REMEMBERED_CANDIDATES = 1024
# The predictive's own region counts for as many outcomes, at first.
_PRIOR_COUNT = 20
# Every pair of rates, for the errors' centre and for their spread, is a candidate.
_CENTRE_RATES, _SPREAD_RATES = np.reshape(
    np.meshgrid([0, 0.01, 0.04, 0.15, 0.5, 1], [0.005, 0.03, 0.12, 0.4]), (2, -1)
)
_FORGETTING = 0.98


class Correction(NamedTuple):
    """What a horizon expected of an error, when it had followed `step` of them."""

    step: int
    centre: np.ndarray
    spread: np.ndarray
    threshold: float


class Horizon:
    """One stream of errors, each of one row's shape.

    Attributes:
        count: How many of its regions have met their outcomes.
        misses: (2,) how many of them missed; and as many, had each outcome been meant for its
            forecast's latest region. They differ only if equal forecasts cannot be told apart.
    """

    def __init__(self, level: float, shape: tuple[int, ...], first_threshold: float) -> None:
        self._level, self._first_threshold = level, first_threshold
        self.count, self.misses, self._excess = 0, np.zeros(2, int), np.zeros(2)
        self._scores: deque[float] = deque(maxlen=_REMEMBERED_SCORES)
        centres = np.zeros((*shape, len(_CENTRE_RATES)))
        self._step, self._evidence = 0, np.zeros_like(centres)
        # Every candidate's centre and spread, at each recent step.
        self._candidates = deque([(centres, np.ones_like(centres))], _REMEMBERED_CANDIDATES)

    def correction(self) -> Correction:
        seen = len(self._scores)
        recent = sorted(self._scores)[int(self._level * seen)] if seen else 0.0
        usual = (seen * recent + _PRIOR_COUNT * self._first_threshold) / (seen + _PRIOR_COUNT)
        # The guarantee rests on this alone: the factor grows with the excess, and saturates.
        share = max(self._excess.max() / _MOST_EXCESS, -1)
        threshold = usual * np.sqrt((1 + share) / (1 - share)) if share < 1 else np.inf
        weights = softmax(self._evidence - 3 * _CENTRE_RATES**0.25 - 3 * _SPREAD_RATES, axis=-1)
        centres, spreads = self._candidates[-1]
        centre = (weights * centres).sum(axis=-1)
        spread = np.exp((weights * np.log(spreads)).sum(axis=-1))
        return Correction(self._step, centre, spread, threshold)

    def judge(self, missed: np.ndarray) -> None:
        """Count a region that was given, with whether it missed, (2,) as in `misses`."""
        self.count, self.misses = self.count + 1, self.misses + missed
        self._excess = np.maximum(self._excess + missed - (1 - self._level), -_MOST_EXCESS - 1)

    def remember(self, score: float) -> None:
        self._scores.append(score)

    def follow(self, error: np.ndarray, seen: np.ndarray, step: int) -> None:
        """Weigh the candidates by what they had said at `step`, then move each to the error."""
        error, seen = error[..., None], seen[..., None]
        said, unit = self._candidates[max(step - self._step - 1, -len(self._candidates))]
        gaps = abs(error - said)
        # Student's t with 4 degrees of freedom, so that one outlier decides little.
        fit = -np.log(unit) - 5 * np.log(np.hypot(1, gaps / unit / np.sqrt(3)))
        evidence = np.where(seen, _FORGETTING * self._evidence + fit, self._evidence)
        self._evidence = np.maximum(evidence - evidence.max(-1, keepdims=True), -12)
        centres, spreads = self._candidates[-1]
        # 1.25 makes a normal's mean absolute error its standard deviation.
        moved = np.minimum(1.25 * gaps, 6 * spreads) - spreads
        centres = centres + seen * _CENTRE_RATES * (error - centres)
        self._candidates.append(
            (centres, np.maximum(spreads + seen * _SPREAD_RATES * moved, 1e-12))
        )
        self._step += 1
