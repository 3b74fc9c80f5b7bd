"""Priors, and exact posterior moments by quadrature over two parameters. No bayesuq, no JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

REAL = ("normal", "student", "uniform")
POSITIVE = ("lognormal", "gamma", "half_normal")
_TOLERANCE = 0.01  # In posterior sds.
_MAX_POINTS = 1_500_000

# From the two parameters, (m, 1) and (1, n), to the log likelihood (m, n), and to each quantity's
# mean and variance given them, (m, n, ...).
Conditional = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, dict[str, tuple[Any, Any]]]]


class Moments(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray


def scipy_prior(family: str, centre: float, width: float) -> Any:
    """A positive family's `width` is relative to its centre."""
    return {
        "normal": lambda: stats.norm(centre, width),
        "student": lambda: stats.t(6, centre, width),
        "uniform": lambda: stats.uniform(centre - 2 * width, 4 * width),
        "lognormal": lambda: stats.lognorm(width, scale=centre),
        "gamma": lambda: stats.gamma(width**-2, scale=centre * width**2),
        "half_normal": lambda: stats.halfnorm(scale=centre),
    }[family]()


def integrate(
    conditional: Conditional, priors: tuple[Any, Any], points: tuple[int, int]
) -> dict[str, Moments]:
    """The trapezoid rule in the priors' normal scores, on a grid that is trimmed and refined.

    It ends when leaving out every other point, along either axis, moves no mean or sd by a
    hundredth of an sd.
    """
    limits, counts = [(-6.5, 6.5), (-6.5, 6.5)], list(points)
    while counts[0] * counts[1] <= _MAX_POINTS:
        scores = [np.linspace(*ends, count + 1) for ends, count in zip(limits, counts, strict=True)]
        first, second = map(_quantiles, priors, scores)
        log_likelihood, given = conditional(first[:, None], second[None, :])
        log_weight = log_likelihood - (scores[0][:, None] ** 2 + scores[1] ** 2) / 2
        weight = np.exp(log_weight - log_weight.max())
        whole, is_settled = _moments(weight, given), True
        for axis, own in enumerate(scores):
            odd = np.expand_dims(np.arange(len(own)) % 2, 1 - axis)
            if all(_agree(whole, weight * half, given) for half in (odd, 1 - odd)):
                continue
            is_settled = False
            alive = np.flatnonzero(log_weight.max(axis=1 - axis) > log_weight.max() - 40)
            low, high = np.clip([alive[0] - 3, alive[-1] + 3], 0, len(own) - 1)
            limits[axis] = own[low], own[high]
            counts[axis] *= 2 if 2 * (high - low) > counts[axis] else 1
        if is_settled:
            return whole
    raise ArithmeticError("The quadrature did not converge.")


def _quantiles(prior: Any, scores: np.ndarray) -> np.ndarray:
    tail = special.ndtr(-np.abs(scores))
    return np.where(scores < 0, prior.ppf(tail), prior.isf(tail))


def _moments(weight: np.ndarray, given: dict[str, tuple[Any, Any]]) -> dict[str, Moments]:
    kept = np.nonzero(weight > 1e-16 * weight.max())
    shares = weight[kept] / weight[kept].sum()
    found = {}
    for name, pair in given.items():
        shape = (*weight.shape, *np.shape(pair[0])[2:])
        means, variances = (np.broadcast_to(part, shape)[kept] for part in pair)
        mean = shares @ means
        found[name] = Moments(mean, np.sqrt(shares @ (variances + (means - mean) ** 2)))
    return found


def _agree(whole: dict[str, Moments], weight: np.ndarray, given: dict[str, Any]) -> bool:
    if abs(np.log(weight.sum() + 1e-300)) > 100:
        return False
    half = _moments(weight, given)
    return all(
        np.all(np.abs(np.subtract(half[name], moments)) < _TOLERANCE * moments.sd)
        for name, moments in whole.items()
    )
