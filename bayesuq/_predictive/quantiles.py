"""The quantiles of many CDFs at once, be they smooth, stepped or heavy-tailed."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from bayesuq._errors import InferenceError

Cdf = Callable[[np.ndarray, np.ndarray], np.ndarray]

_FAST_STEPS = 12
# After the fast steps every second one halves the number of floats in the bracket.
_MOST_STEPS = _FAST_STEPS + 2 * 66


def invert(
    cdf: Cdf,
    q: float | np.ndarray,
    guess: tuple[np.ndarray, np.ndarray],
    bounds: tuple[np.ndarray, np.ndarray],
    *,
    discrete: bool,
    tolerance: float = 1e-9,
) -> np.ndarray:
    """The least y with `cdf(y) >= q`, for each element and 0 < q < 1.

    Takes secant steps on the normal scores of the CDF, which are nearly linear, inside a bracket.

    Args:
        cdf: Maps y and a mask of the same shape to the CDF at `y[mask]`.
        q: The probabilities.
        guess: A mean and a variance to start from. They affect only the speed.
        bounds: The ends of the support, which give the result its shape.
        discrete: Whether the outcomes are whole numbers.
        tolerance: The error allowed in the normal score.
    """
    with np.errstate(all="ignore"):
        low, above = (np.array(bound, dtype=float) for bound in bounds)
        below = low - 1 if discrete else np.nextafter(low, -np.inf)
        target = ndtri(q)
        centre = np.where(np.isfinite(guess[0]), guess[0], np.clip(0.0, low, above))
        reach = np.where(np.isfinite(guess[1]) & (guess[1] > 0), guess[1], 1.0) ** 0.5
        slope, proposal = reach, centre + reach * target
        result, active = above.copy(), low < above
        last_y, last_score = np.full((2, *low.shape), np.nan)
        for step in range(_MOST_STEPS):
            if not active.any():
                return result
            if discrete:
                proposal = np.round(proposal)
                proposal += 1.0 * (proposal == below) - (proposal == above)
            # The least value may be an atom, so it is tried once before closing in on it.
            proposal = np.where((proposal <= below) & (below < low), low, proposal)
            inside = (below < proposal) & (proposal < above)
            if step >= _FAST_STEPS and step % 2:
                y = _middle_float(below, above)
            elif inside[active].all():
                y = proposal
            else:
                reach = reach * np.where(inside, 1, 4)
                y = np.where(inside, proposal, _retreat(below, above, reach))
            if discrete:
                y = np.clip(np.floor(y), below + 1, above - 1)
            p = np.full(low.shape, np.nan)
            p[active] = cdf(np.where(active, y, centre), active)
            if np.isnan(p[active]).any():
                break
            # Rounding in a sum must not push a quantile to the next whole number.
            reached = p >= (q * (1 - 1e-12) if discrete else q)
            above, below = np.where(reached, y, above), np.where(active & ~reached, y, below)
            score = ndtri(np.clip(p, 0, 1))
            close = (abs(score - target) <= tolerance) & (not discrete)
            closed = (np.nextafter(below, np.inf) >= above) | (discrete & (above - below <= 1))
            result = np.where(active, np.where(close, y, above), result)
            active = active & ~close & ~closed
            secant = (y - last_y) / (score - last_score)
            slope = np.where(np.isfinite(secant) & (secant > 0), secant, slope * (2 if step else 1))
            proposal, last_y, last_score = y + (target - score) * slope, y, score
    raise InferenceError(
        "A predictive quantile could not be found, because the likelihood's CDF is NaN or never "
        "reaches it. Check the target's distribution, and the fit's diagnostics."
    )


def _retreat(below: np.ndarray, above: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The middle of a bracket, or a step towards its open end."""
    outward = np.where(np.isinf(above), below + reach, above - reach)
    return np.where(np.isinf(above - below), outward, below / 2 + above / 2)


def _middle_float(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """The float with as many floats between it and either end."""
    a, b = (np.abs(end).view(np.int64) * np.where(end < 0, -1, 1) for end in (below, above))
    middle = (a >> 1) + (b >> 1) + (a & b & 1)
    return np.copysign(np.abs(middle).view(np.float64), middle)
