"""Moments of distributions that have no closed form for them, from their densities."""

import numpy as np
from scipy import special

from bayesuq._errors import UnsupportedModelError
from bayesuq._predictive.components import DrawBlock
from bayesuq._predictive.family import Family

Moments = tuple[np.ndarray, np.ndarray]

MOST_TERMS = 2**14
_FAR = (1e100, 1e140)


def component_moments(family: Family, block: DrawBlock, key: np.ndarray, samples: int) -> Moments:
    """Each component's mean and variance, (components, rows, ...). Samples are the last resort."""
    with np.errstate(all="ignore"):
        if not family.is_scalar:
            return _sampled(family, block, key, samples)
        found = _summed(family, block) if family.discrete else _integrated(family, block, key)
        mean, variance = found or _sampled(family, block, key, samples)
        return (
            (mean, variance) if family.discrete else _respect_tails(family, block, mean, variance)
        )


def _sampled(family: Family, block: DrawBlock, key: np.ndarray, count: int) -> Moments:
    values = family.samples(block, key, max(count, 64))
    return values.mean(axis=0), values.var(axis=0, ddof=1)


def _summed(family: Family, block: DrawBlock) -> Moments | None:
    low, _ = family.bounds(block)
    if np.isinf(low).any():
        return None
    mass, first, second = np.zeros((3, *low.shape))
    for k, p in zip(range(MOST_TERMS), family.probabilities(block, low), strict=False):
        mass, first, second = mass + p, first + k * p, second + k * k * p
        if (mass > 1 - 1e-6).all() and (k * k * p <= 1e-12 * second).all():
            return low + first / mass, second / mass - (first / mass) ** 2
    raise UnsupportedModelError(
        f"The probabilities of the likelihood {family.name} do not add up to 1 within "
        f"{MOST_TERMS} terms, so its moments are unknown. Give the class a mean and a variance."
    )


def _integrated(family: Family, block: DrawBlock, key: np.ndarray) -> Moments | None:
    """Double-exponential quadrature about each component's bulk, on an unbounded scale."""
    low, high = family.bounds(block)
    if family.has_cdf:
        quartiles = [family.quantiles(block, q, tolerance=0.1) for q in (0.25, 0.75)]
    else:
        values = family.samples(block, key, 17)
        quartiles = list(np.quantile(values, (0.25, 0.75), axis=0))
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    cases = [has_low & has_high, has_low, has_high]
    left, right = (
        np.select(cases, [np.log((y - low) / (high - y)), np.log(y - low), -np.log(high - y)], y)
        for y in quartiles
    )
    origin = (quartiles[0] + quartiles[1]) / 2

    def terms(t: float) -> np.ndarray:
        u = (left + right) / 2 + (right - left) * np.sinh(np.sinh(t))
        y, slope = u, np.ones_like(u)
        if (has_low | has_high).any():
            share, grown, shrunk = special.expit(u), np.exp(u), np.exp(-u)
            y = np.select(cases, [low + (high - low) * share, low + grown, high - shrunk], u)
            slope = np.select(cases, [(high - low) * share * (1 - share), grown, shrunk], 1.0)
        weight = (right - left) * slope * np.cosh(np.sinh(t)) * np.cosh(t)
        p = np.exp(family.log_prob(block, y)) * weight
        stacked = np.stack([p, p * (y - origin), p * (y - origin) ** 2])
        return np.where(np.isfinite(stacked), stacked, 0.0)

    def sweep(first: float, step: float, total: np.ndarray) -> np.ndarray:
        """Add the nodes on both sides, outwards, until they no longer count."""
        for side in (-1, 1):
            for t in np.arange(first, 5, step):
                term = terms(side * t)
                total = total + term
                if t > 1 and (term[::2] <= 1e-10 * total[::2]).all():
                    break
        return total

    step = 0.1
    total = sweep(step, step, terms(0.0))
    for tolerance in (1e-6, 1e-6, 1e-5, 1e-4):
        # The density's known total shows whether the nodes are fine enough.
        if (abs(total[0] * step - 1) < tolerance).all():
            shift = total[1] / total[0]
            return origin + shift, total[2] / total[0] - shift**2
        total = sweep(step / 2, step, total)
        step /= 2
    return None


def _respect_tails(
    family: Family, block: DrawBlock, mean: np.ndarray, variance: np.ndarray
) -> Moments:
    """A density that falls like `|y| ** -power` has only the moments below `power - 1`."""
    for side in (-1, 1):
        near, far = (family.log_prob(block, np.array(side * y)) for y in _FAR)
        power = (near - far) / np.log(_FAR[1] / _FAR[0])
        mean = np.where(power < 2 + 1e-6, mean + side * np.inf, mean)
        variance = np.where(power < 3 + 1e-6, np.inf, variance)
    return mean, np.where(np.isnan(mean), np.nan, variance)
