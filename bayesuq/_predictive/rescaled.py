"""Mixtures made wider or sharper by one factor: what recalibration does to a predictive."""

from functools import cached_property
from typing import Any

import numpy as np

from bayesuq._predictive.labels import LabelMixture, normalise
from bayesuq._predictive.regions import Outcomes


class TemperedLabels(LabelMixture):
    """The mixture's log probabilities divided by a temperature, which keeps their order.

    Every component passes the same share of each shrinking class to the growing ones. So this is
    still an equal mixture over draws, and its spread splits as any other's does.
    """

    def __init__(self, plain: LabelMixture, temperature: float) -> None:
        super().__init__(plain.components, plain.chunk)
        self._plain, self._temperature = plain, temperature

    @cached_property
    def log_probs(self) -> np.ndarray:
        return normalise(self._plain.log_probs / self._temperature)

    def _adjust(self, probs: np.ndarray) -> np.ndarray:
        before, after = np.exp(self._plain.log_probs), np.exp(self.log_probs)
        kept = np.divide(after, before, out=np.ones_like(after), where=after < before)
        gain = (after - before).clip(0)
        gain /= gain.sum(axis=-1, keepdims=True).clip(1e-300)
        probs = super()._adjust(probs)
        return probs * kept + (probs * (1 - kept)).sum(axis=-1, keepdims=True) * gain


class StretchedNumbers:
    """Outcomes stretched about the mean, or the median if there is none."""

    def __init__(self, plain: Any, scale: float) -> None:
        self._plain, self._scale = plain, scale
        self._summary = plain.summary()
        self._centre = self._summary["mean"]
        if not np.isfinite(self._centre).all():
            self._centre = np.where(np.isfinite(self._centre), self._centre, plain.quantile(0.5))

    def _stretch(self, y: np.ndarray) -> np.ndarray:
        return self._centre + (y - self._centre) * self._scale

    def _shrink(self, y: np.ndarray) -> np.ndarray:
        return self._centre + (y - self._centre) / self._scale

    def summary(self) -> dict[str, np.ndarray]:
        return {
            name: value if name == "mean" else value * self._scale**2
            for name, value in self._summary.items()
        }

    def means(self) -> np.ndarray:
        return self._stretch(self._plain.means())

    def log_prob(self, y: Outcomes) -> np.ndarray:
        bounds = None if y.bounds is None else self._shrink(y.bounds)
        plain = self._plain.log_prob(Outcomes(self._shrink(y.values), y.masked, bounds))
        return plain - (~y.masked).reshape(len(plain), -1).sum(axis=1) * np.log(self._scale)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._plain.cdf(self._shrink(y))

    def quantile(self, q: float) -> np.ndarray:
        return self._stretch(self._plain.quantile(q))

    def limits(self) -> np.ndarray:
        return self._stretch(self._plain.limits())

    def sample(self, draws: np.ndarray, keys: np.ndarray, chunk_key: np.ndarray) -> np.ndarray:
        return self._stretch(self._plain.sample(draws, keys, chunk_key))
