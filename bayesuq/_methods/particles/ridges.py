"""Ridges along which a few hyperparameters' density falls more slowly than its curvature says.

As one scale vanishes another takes over its part, so the ridge bends, and is often narrow. Points
drawn round the peak seldom enter it, and no weight can show mass that no point enters.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bayesuq._diagnostics.bridge import Normal
from bayesuq._methods.particles.mixture import Mixture

Height = Callable[[np.ndarray], float]

# Each step along a ridge takes a number of heights that is quadratic in the hyperparameters.
_MAX_SIZE = 8
# In sds: the first step out, where a Gaussian has fallen by 3.1 nats, and those after it.
_STEPS = (2.5, *(1.2 * 1.35 ** np.arange(8)))
_GAUSSIAN_FALL, _LAST_FALL = (2.7, 3.7), 8.0
_NEWTON_STEPS, _SETTLED = 5, 0.5


def ridges(height: Height, peak: np.ndarray, covariance: np.ndarray) -> Mixture | None:
    """Components along every such ridge, from the log density and its Gaussian at the peak."""
    if not 0 < len(peak) <= _MAX_SIZE:
        return None
    top = height(peak)
    found: list[tuple[Normal, float]] = []

    def fall(point: np.ndarray) -> float:
        return top - height(point)

    for axis in range(len(peak)):
        line = covariance[axis] / np.sqrt(covariance[axis, axis])
        falls = [fall(peak + side * _STEPS[0] * line) for side in (1, -1)]
        if not all(_GAUSSIAN_FALL[0] < each < _GAUSSIAN_FALL[1] for each in falls):
            for side in (1, -1):
                found += _follow(fall, peak, covariance, axis, side * line)
    if not found:
        return None
    normals, log_masses = zip(*found, strict=True)
    # Light components are visited more often than their mass deserves, to steady the tails.
    shares = np.exp((np.array(log_masses) - max(log_masses)) / 2)
    return Mixture(Mixture.of(normals).components, shares / shares.sum())


def _follow(
    fall: Height, at: np.ndarray, covariance: np.ndarray, axis: int, line: np.ndarray
) -> Iterator[tuple[Normal, float]]:
    """Step out along `line`, with the other coordinates at their best: Gaussians and log masses."""
    others = np.arange(len(at)) != axis
    root = np.zeros((len(at), len(at) - 1))
    root[others] = np.linalg.cholesky((covariance - np.outer(line, line))[np.ix_(others, others)])
    for number, step in enumerate(_STEPS):
        before, at = at, at + step * line
        for _ in range(_NEWTON_STEPS):
            at, root, depth, gain = _newton(fall, at, root)
            if not gain > _SETTLED:
                break
        if not depth < (_LAST_FALL if number else _GAUSSIAN_FALL[0]):
            return
        line, length = (at - before) / step, 0.6 * _STEPS[max(number, 1)]
        scale = np.linalg.cholesky(root @ root.T + length**2 * np.outer(line, line))
        yield Normal(at, scale), np.log(np.diag(scale)).sum() - depth


def _newton(fall: Height, at: np.ndarray, root: np.ndarray) -> tuple[Any, Any, float, float]:
    """A step in the span of `root`'s columns: its end, those as sds, the fall there, its gain."""
    here, steps = fall(at), root.T / 2
    above, below = (np.array([fall(at + side * step) for step in steps]) for side in (1, -1))
    bends = np.diag(above + below - 2 * here)
    for i, j in itertools.combinations(range(len(steps)), 2):
        bends[i, j] = bends[j, i] = fall(at + steps[i] + steps[j]) - above[i] - above[j] + here
    if not (len(steps) and np.isfinite(bends).all()):
        return at, root, here, 0
    curvatures, axes = np.linalg.eigh(4 * bends)
    axes = axes / np.sqrt(curvatures.clip(0.5, 25))
    move, root = root @ axes @ ((below - above) @ axes), root @ axes
    for share in 1, 0.3:
        if (there := fall(at + share * move)) < here:
            return at + share * move, root, there, here - there
    return at, root, here, 0
