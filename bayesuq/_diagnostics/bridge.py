"""Bridge sampling: a density's integral, from its draws and those of a normalised proposal.

The estimate is Meng and Wong's (1996), and its error Frühwirth-Schnatter's (2004).
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import brentq
from scipy.special import expit

# With fewer draws than this for each coordinate, a covariance is mostly noise.
_DRAWS_PER_COORDINATE = 10


class Normal(NamedTuple):
    """A proposal: a mean (size,), and a Cholesky factor (size, size) or sds (size,)."""

    mean: np.ndarray
    root: np.ndarray

    @classmethod
    def fitted(cls, draws: np.ndarray) -> Self:
        """To (count, size) draws, with correlations shrunk by as much as they are noise."""
        (count, size), mean = draws.shape, draws.mean(axis=0)
        sds = np.maximum(draws.std(axis=0), 1e-12 * np.abs(mean) + 1e-150)
        if size == 1 or count < size:
            return cls(mean, sds)
        white = (draws - mean) / sds
        correlations, apart = white.T @ white / count, ~np.eye(size, dtype=bool)
        noise = np.sum((1 - correlations[apart] ** 2) ** 2) / count
        shrinkage = min(noise / max(np.sum(correlations[apart] ** 2), 1e-300), 1)
        # Shrinking would blunt a sharp ridge, which plenty of draws measure well.
        is_sharp = np.linalg.eigvalsh(correlations)[0] < (1 - np.sqrt(size / count)) ** 2 / 4
        shrinkage = 0 if is_sharp and count > _DRAWS_PER_COORDINATE * size else shrinkage
        correlations[apart] *= 1 - max(shrinkage, 1e-12)
        np.fill_diagonal(correlations, 1)
        return cls(mean, sds[:, None] * np.linalg.cholesky(correlations))

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        white = random.standard_normal((count, len(self.mean)))
        return self.mean + (white * self.root if self.root.ndim == 1 else white @ self.root.T)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """At (count, size) points: (count,)."""
        if self.root.ndim == 1:
            white, diagonal = (points - self.mean) / self.root, self.root
        else:
            white = solve_triangular(self.root, (points - self.mean).T, lower=True).T
            diagonal = np.diag(self.root)
        return -np.sum(white**2 + np.log(2 * np.pi), axis=1) / 2 - np.log(diagonal).sum()


class Bridge(NamedTuple):
    """The log of the integral, and its standard error; NaN where the two sets of draws never meet.

    Attributes:
        overlap: How many draws of the scarcer set, in effect, lie where the other's do.
        terms: (draws,) what the estimate averages over the density's own draws.
    """

    log_integral: float
    se: float
    overlap: float
    terms: np.ndarray


def bridge(at_draws: np.ndarray, at_proposals: np.ndarray, effective_share: float = 1) -> Bridge:
    """From the log of the density over the proposal's, at the draws of each, (any,).

    `effective_share` is what each of the density's draws is worth, if they are correlated.
    """
    own, proposed = effective_share * len(at_draws), len(at_proposals)
    odds = np.log(own / proposed)

    def terms(log_integral: float) -> tuple[np.ndarray, np.ndarray]:
        return expit(log_integral - at_draws - odds), expit(at_proposals - log_integral + odds)

    def imbalance(log_integral: float) -> float:
        first, second = terms(log_integral)
        return effective_share * first.sum() - second.sum()

    finite = np.concatenate([at_draws, at_proposals])
    finite = finite[np.isfinite(finite)]
    low, high = finite.min(initial=0) - 50, finite.max(initial=0) + 50
    if not imbalance(low) < 0 < imbalance(high):
        return Bridge(np.nan, np.nan, 0, np.zeros(len(at_draws)))
    log_integral = brentq(imbalance, low, high, maxiter=2000)
    first, second = terms(log_integral)
    with np.errstate(all="ignore"):
        variance = (
            first.var() / first.mean() ** 2 / own + second.var() / second.mean() ** 2 / proposed
        )
    return Bridge(log_integral, float(np.sqrt(variance)), float(second.sum()), first)
