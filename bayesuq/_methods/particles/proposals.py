"""Proposals for importance sampling of a few hyperparameters, learnt from weighted points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, special, stats

from bayesuq._diagnostics.bridge import Normal
from bayesuq._diagnostics.importance import effective_size, resample
from bayesuq._methods.particles.mixture import Mixture
from bayesuq._seeds import generator, split_key

# The log of a scale has a long lower tail, which the proposal must outlast.
_DEGREES_OF_FREEDOM = 5
# One scale strays while the others stay put, so each gets a tail of its own where that is cheap.
_MAX_SEPARATE_TAILS = 10
_WIDE_SHARE = 0.2
# One point in so many lies on a ridge.
_EVERY = 4


@dataclass(frozen=True, eq=False)
class StudentT:
    """Round a centre, (size,), with a scale matrix, (size, size). Points are (count, size)."""

    centre: np.ndarray
    covariance: np.ndarray

    def draw(self, count: int, key: np.ndarray) -> np.ndarray:
        """Spread more evenly than random points."""
        if not (size := len(self.centre)):
            return np.zeros((count, 0))
        uniform = stats.qmc.Halton(size + 1, seed=generator(key)).random(count)
        if size <= _MAX_SEPARATE_TAILS:
            white = stats.t.ppf(uniform[:, 1:], _DEGREES_OF_FREEDOM)
        else:
            squares = stats.chi2.ppf(uniform[:, :1], _DEGREES_OF_FREEDOM)
            white = special.ndtri(uniform[:, 1:]) * np.sqrt(_DEGREES_OF_FREEDOM / squares)
        return self.centre + white @ np.linalg.cholesky(self.covariance).T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        if not (size := len(self.centre)):
            return np.zeros(len(points))
        root = np.linalg.cholesky(self.covariance)
        white = linalg.solve_triangular(root, (points - self.centre).T, lower=True).T
        if size <= _MAX_SEPARATE_TAILS:
            log_q = stats.t.logpdf(white, _DEGREES_OF_FREEDOM).sum(axis=1)
        else:
            log_q = stats.multivariate_t.logpdf(white, np.zeros(size), df=_DEGREES_OF_FREEDOM)
        return log_q - np.log(np.diag(root)).sum()

    def adapted(self, points: np.ndarray, log_weights: np.ndarray) -> "StudentT":
        """The weighted points' moments, held towards the old ones as far as the points are few."""
        weights, effective = special.softmax(log_weights), effective_size(log_weights)
        trust, mean = effective / (effective + 2 * len(self.centre)), weights @ points
        spread = (points - mean).T * weights @ (points - mean)
        return StudentT(
            self.centre + trust * (mean - self.centre),
            self.covariance + trust * (spread - self.covariance),
        )


@dataclass(frozen=True, eq=False)
class Bent:
    """For scales that trade against each other, so that either may vanish.

    It is a mixture over the inverse sinh of each standardised coordinate. That draws the long tail
    of a log scale in, so that one component can hold it.
    """

    centre: np.ndarray
    unit: np.ndarray
    mixture: Mixture

    @classmethod
    def fitted(cls, trials: Sequence["Trial"], power: float, key: np.ndarray) -> Self:
        """To a power of the density, from all the points so far. A low power reaches into tails."""
        points = np.vstack([trial.points for trial in trials])
        log_q = [np.log(len(each.points)) + each.proposal.log_density(points) for each in trials]
        log_p = np.hstack([trial.log_p for trial in trials])
        weights = special.softmax(power * log_p - special.logsumexp(log_q, axis=0))
        # One heavy point would make a component with no width (Ionides 2008).
        weights = np.minimum(weights, len(points) ** -0.5)
        weights /= weights.sum()
        count = max(int(2 / np.sum(weights**2)), 20 * points.shape[1])
        draws = points[resample(weights, count, generator(key))]
        low, centre, high = np.quantile(draws, [0.1, 0.5, 0.9], axis=0)
        unit = np.maximum(high - low, draws.std(axis=0)) / 2
        drawn_in = np.arcsinh((draws - centre) / unit)
        # One component over them all bounds the weights between the others (Hesterberg 1995).
        wide = Mixture.of([Normal.fitted(drawn_in)])
        return cls(centre, unit, Mixture.fitted(drawn_in).joined(wide, _WIDE_SHARE))

    def draw(self, count: int, key: np.ndarray) -> np.ndarray:
        return self.centre + self.unit * np.sinh(self.mixture.draw(count, generator(key)))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        gaps = points - self.centre
        stretch = np.log(np.hypot(gaps, self.unit)).sum(axis=1)
        return self.mixture.log_density(np.arcsinh(gaps / self.unit)) - stretch


@dataclass(frozen=True, eq=False)
class Proposal:
    """Most points come from `body`, and the others from along the `ridges`, if there are any."""

    body: StudentT | Bent
    ridges: Mixture | None

    def draw(self, count: int, key: np.ndarray) -> np.ndarray:
        if self.ridges is None:
            return self.body.draw(count, key)
        body_key, ridge_key = split_key(key, 2)
        points, on_ridge = (
            np.empty((count, self.ridges.components[0].mean.size)),
            np.arange(count) % _EVERY == 0,
        )
        points[on_ridge] = self.ridges.draw(int(on_ridge.sum()), generator(ridge_key))
        points[~on_ridge] = self.body.draw(int((~on_ridge).sum()), body_key)
        return points

    def log_density(self, points: np.ndarray) -> np.ndarray:
        body = self.body.log_density(points)
        if self.ridges is None:
            return body
        return np.logaddexp(np.log(_EVERY - 1) + body, self.ridges.log_density(points)) - np.log(
            _EVERY
        )


class Trial(NamedTuple):
    """Points from a proposal, and the log density of the hyperparameters at each."""

    proposal: Proposal
    points: np.ndarray
    log_p: np.ndarray

    @property
    def log_weights(self) -> np.ndarray:
        return self.log_p - self.proposal.log_density(self.points)

    @property
    def share(self) -> float:
        """What the weighted points are worth, as a share of their number."""
        return effective_size(self.log_weights) / len(self.points)
