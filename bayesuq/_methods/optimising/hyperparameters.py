"""The peak of a few hyperparameters' density, from its values alone, each of which is dear."""

import itertools
from collections.abc import Callable

import numpy as np
from scipy import optimize

from bayesuq._rewriting.latent_field import LatentField

_MAX_SWEEPS = 12


def peak(
    field: LatentField, start: np.ndarray, mode: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The hyperparameters' mode, their covariance from the curvature, and the effects' mode."""
    size, best = len(start), np.inf
    if not size:
        return start, np.zeros((0, 0)), mode

    def loss(position: np.ndarray) -> float:
        nonlocal mode, best
        if (found := field.expand(position, mode)) is None:
            return np.inf
        if -found.log_marginal < best:
            mode, best = found.mode, -found.log_marginal
        return -found.log_marginal

    with np.errstate(all="ignore"):
        near, sds = _approach(loss, start)
        settings = {"gtol": 0.1, "eps": 1e-3}
        result = optimize.minimize(
            lambda z: loss(near + sds * z), 0 * near, method="BFGS", options=settings
        )
    centre, rough = near + sds * result.x, result.hess_inv * np.outer(sds, sds)
    steps = np.diag(np.sqrt(np.diag(rough)) / 4)
    axes = [loss(centre + step) + loss(centre - step) - 2 * result.fun for step in steps]
    curvature = np.diag(axes)
    for i, j in itertools.combinations(range(size), 2):
        both = loss(centre + steps[i] + steps[j]) + loss(centre - steps[i] - steps[j])
        curvature[i, j] = curvature[j, i] = (both - 2 * result.fun - axes[i] - axes[j]) / 2
    if np.isfinite(curvature).all() and np.linalg.eigvalsh(curvature)[0] > 0:
        return centre, steps @ np.linalg.inv(curvature) @ steps, mode
    return centre, rough, mode


def _approach(loss: Callable[[np.ndarray], float], at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A point near the peak, and each coordinate's sd there, by Newton steps along the axes.

    On many rows the curvatures differ by thousands, which BFGS would take long to learn.
    """
    height, sds, width = loss(at), np.ones(len(at)), 0.02
    for _ in range(_MAX_SWEEPS):
        above, below = (
            np.array([loss(at + step) for step in side * width * np.eye(len(at))])
            for side in (1, -1)
        )
        slopes, bends = (above - below) / (2 * width), (above + below - 2 * height) / width**2
        if not np.isfinite(bends).all():
            break
        sds = 1 / np.sqrt(np.maximum(np.abs(bends, dtype=float), 1))
        step = np.clip(-slopes * sds**2, -1, 1)
        trials = ((loss(at + share * step), at + share * step) for share in (1, 0.3))
        before, (height, at) = height, next((t for t in trials if t[0] < height), (height, at))
        if before - height < 1:
            break
    return at, sds
