"""Mass beyond the range of the draws, whatever its shape: a plateau, a shoulder or a low mode.

In a few dimensions, importance sampling from ever wider copies of the draws' Gaussian finds it.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp, softmax

from bayesuq._diagnostics.bridge import Normal
from bayesuq._diagnostics.missed_mass import MAX_ADDED_VARIANCE
from bayesuq._diagnostics.verdict import Check

_MAX_SIZE, _FEWEST_DRAWS, _FEWEST_POINTS = 10, 1000, 1000
_WIDENINGS = np.array([1.0, 2.0, 4.0, 8.0, 16.0])
# Exact draws leave about one part in their effective number beyond each end of their range.
_MAX_BEYOND = 0.003
_LEAST_EFFECTIVE_POINTS = 30


@np.errstate(all="ignore")
def outlying_mass_check(
    draws: np.ndarray,
    log_densities: Callable[[np.ndarray], np.ndarray],
    count: int,
    site_at: Callable[[int], str],
    random: np.random.Generator,
) -> Check | None:
    """A failure, if `count` points show that such mass widens a coordinate of (draws, size)."""
    size = draws.shape[1]
    if size > _MAX_SIZE or len(draws) < _FEWEST_DRAWS or count < _FEWEST_POINTS:
        return None
    mean, root = Normal.fitted(draws)
    root = root if root.ndim == 2 else np.diag(root)
    white = random.standard_normal((count, size)) * np.resize(_WIDENINGS, count)[:, None]
    squares = np.sum(white**2, axis=1, keepdims=True)
    log_q = logsumexp(-squares / (2 * _WIDENINGS**2) - size * np.log(_WIDENINGS), axis=1)
    points = mean + white @ root.T
    weights = softmax(log_densities(points) - log_q)
    is_beyond = ((points < draws.min(axis=0)) | (points > draws.max(axis=0))).any(axis=1)
    within, beyond = weights * ~is_beyond, weights * is_beyond
    if not within.sum() ** 2 / np.sum(within**2) >= _LEAST_EFFECTIVE_POINTS:
        return None
    mass = _at_least(beyond)
    added = _at_least(beyond[:, None] * ((points - mean) / draws.std(axis=0)) ** 2)
    if not (mass > _MAX_BEYOND and added.max() > MAX_ADDED_VARIANCE):
        return None
    reason = (
        f"At least {100 * mass:.2g}% of the mass lies beyond the draws, far enough to widen "
        f"{site_at(int(added.argmax()))!r} by a quarter or more. Use smc."
    )
    return Check.at_most("missed_mass", float(mass), _MAX_BEYOND, reason)


def _at_least(terms: np.ndarray) -> np.ndarray:
    """Their sum along the first axis, less two standard errors."""
    return terms.sum(axis=0) - 2 * np.sqrt(np.sum(terms**2, axis=0))
