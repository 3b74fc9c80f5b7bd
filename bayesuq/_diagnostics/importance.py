"""Judge an approximation that has a density by its importance weights.

Pareto k is from Vehtari et al. (2024), "Pareto smoothed importance sampling", and its use on
variational fits from Yao et al. (2018), "Yes, but did it work?". A low k says that reweighting
*would* mend the draws, not that they are right as they stand, so the checks also ask how far
reweighting moves them.

The tail is fitted here because ArviZ's `psislw` negates its input, raises on constant weights and
differs between versions.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from bayesuq._diagnostics.verdict import Check

#: How many draws a method should hand to the checks, however few it keeps.
CHECK_DRAWS = 4000
_FEWEST_TO_JUDGE = 100
FEWEST_TO_CERTIFY = 2000
_MAX_PARETO_K = 0.7
# One direction in which the posterior is far wider than the approximation leaves a share under
# this, even in the samples where k happens to look fine.
_MIN_EFFECTIVE_SHARE = 0.25
# Weights this even have no tail to speak of: its fitted shape is that of rounding errors.
_EVEN_SHARE = 0.95
# Reweighting cannot reach past the draws, so it understates errors; hence the margin to the half
# a standard deviation and the factor of 1.5 that a fit marked "ok" is meant to keep.
MAX_MEAN_SHIFT = 0.3
MAX_SD_FACTOR = 1.25
_MAX_TAIL_FACTOR = 1.35
_STRETCHED_SHARE, _MAX_STRETCH = 0.15, 4.0
_REMEDY = "Use nuts, or a richer approximation."
#: The checks of an approximation by its own weights, which better evidence may replace.
OF_WEIGHTS = ("pareto_k", "importance_ess_share", "importance_mean_shift", "importance_sd_factor")


def importance_checks(
    positions: np.ndarray, log_p: np.ndarray, log_q: np.ndarray
) -> tuple[Check, ...]:
    """Check independent draws from an approximation against the posterior.

    No such check can see a distant mode that no draw comes near; `missed_mass` looks for those.

    Args:
        positions: (draws, size) the draws, or any quantities computed from them.
        log_p: (draws,) the posterior's log density, up to a constant; may be minus infinity.
        log_q: (draws,) the approximation's log density, up to a constant.
    """
    with np.errstate(invalid="ignore"):
        log_weights = np.asarray(log_p, float) - np.asarray(log_q, float)
    log_weights[~np.isfinite(positions).all(axis=1)] = np.nan
    usable = usable_weights_check(log_weights)
    if not usable.passed or len(log_weights) < _FEWEST_TO_JUDGE:
        return (usable,)
    weights = softmax(log_weights)
    share = effective_size(log_weights) / len(weights)
    shift, factor = _reweighting_errors(positions, weights)
    return (
        pareto_check(log_weights),
        Check.at_least(
            "importance_ess_share",
            share,
            _MIN_EFFECTIVE_SHARE,
            f"The importance weights are worth {share:.1%} of the draws (at least "
            f"{_MIN_EFFECTIVE_SHARE:.0%} is needed): the approximation's shape is not the "
            f"posterior's. {_REMEDY}",
        ),
        Check.at_most(
            "importance_mean_shift",
            shift,
            MAX_MEAN_SHIFT,
            f"Reweighting the draws towards the posterior moves a mean by {shift:.2f} standard "
            f"deviations (at most {MAX_MEAN_SHIFT} is allowed). {_REMEDY}",
        ),
        Check.at_most(
            "importance_sd_factor",
            factor,
            MAX_SD_FACTOR,
            f"Reweighting the draws towards the posterior changes a standard deviation by a "
            f"factor of {factor:.3g} (at most {MAX_SD_FACTOR} is allowed). {_REMEDY}",
        ),
    )


def wide_tail_checks(
    positions: np.ndarray, log_q: np.ndarray, log_densities: Callable[[np.ndarray], np.ndarray]
) -> tuple[Check, ...]:
    """Whether the posterior has a long tail that starts beyond the draws, (draws, size).

    Their own weights cannot show that. Stretched away from their mean they reach it, and keep
    their density up to a constant. If too few of those count, there is no check.
    """
    # For a Gaussian posterior, this stretch leaves the weights worth that share of the draws.
    share = _STRETCHED_SHARE ** (2 / positions.shape[1])
    stretch = min(np.sqrt((1 + np.sqrt(1 - share)) / share), _MAX_STRETCH)
    offsets = (positions - positions.mean(axis=0)).astype(float)
    log_weights = log_densities(positions.mean(axis=0) + stretch * offsets) - log_q
    if not np.isfinite(log_weights).any() or effective_size(log_weights) < _FEWEST_TO_JUDGE:
        return ()
    weights, white = softmax(log_weights), offsets / offsets.std(axis=0).clip(min=1e-300)
    factor = stretch * np.sqrt(np.max(weights @ (white - weights @ white) ** 2))
    reason = (
        f"The posterior has a tail beyond the draws, which makes a standard deviation {factor:.2f} "
        f"times theirs (at most {_MAX_TAIL_FACTOR} is allowed). {_REMEDY}"
    )
    return (Check.at_most("importance_wide_tail", factor, _MAX_TAIL_FACTOR, reason),)


def usable_weights_check(log_weights: np.ndarray) -> Check:
    """Fails if a weight is NaN or infinite, or if all are zero. `log_weights` is (draws,)."""
    unusable = int(np.sum(~(log_weights < np.inf)))
    if np.all(log_weights == -np.inf):
        unusable = len(log_weights)
    return Check.at_most(
        "undefined_weights",
        unusable,
        0,
        f"The model has no usable density at {unusable} of {len(log_weights)} draws, so the "
        f"approximation reaches where the model is undefined. {_REMEDY}",
    )


def pareto_check(log_weights: np.ndarray) -> Check:
    """Hold Pareto k against its bound. `log_weights` is (draws,), and usable."""
    k = pareto_k(log_weights)
    even = effective_size(log_weights) >= _EVEN_SHARE * len(log_weights)
    return Check.at_most(
        "pareto_k",
        k,
        np.inf if even and k > _MAX_PARETO_K else _MAX_PARETO_K,
        f"Pareto k is {k:.2f} (at most {_MAX_PARETO_K} is allowed): the posterior has mass that "
        f"the approximation hardly reaches, so its uncertainty is likely too small. {_REMEDY}",
        certifies=len(log_weights) >= FEWEST_TO_CERTIFY,
    )


def effective_size(log_weights: np.ndarray) -> float:
    """Kish's effective number of draws. `log_weights` is (draws,)."""
    return float(1 / np.sum(softmax(log_weights) ** 2))


def resample(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Indices, (count,), by systematic resampling, which repeats as few as `weights` allow."""
    cumulative = np.cumsum(weights)
    points = (random.random() + np.arange(count)) / count * cumulative[-1]
    return random.permutation(np.searchsorted(cumulative, points))


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' upper tail. `log_weights` is (draws,), at least 25 of them."""
    return pareto_smoothed(log_weights)[1]


def smoothed_log_weights(log_weights: np.ndarray) -> np.ndarray:
    """`log_weights` (draws,) with the largest replaced by quantiles of the fitted tail."""
    return pareto_smoothed(log_weights)[0]


def pareto_smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Both of those at once."""
    count = len(log_weights)
    length = int(min(count / 5, 3 * np.sqrt(count)))
    smoothed = log_weights - log_weights.max()
    order = np.argsort(smoothed)
    cutoff = np.exp(smoothed[order[-length - 1]])
    excess = np.exp(smoothed[order[-length:]]) - cutoff
    quartile = excess[int(length / 4 + 0.5) - 1]
    if quartile < 1e-100:
        # Either the top weights are tied, which is no tail, or a few dwarf all the others.
        return smoothed, 0.0 if cutoff > 0.5 else np.inf

    # The empirical Bayes estimate of Zhang and Stephens (2009), over a grid of -k / scale.
    points = 30 + int(np.sqrt(length))
    grid = 1 / excess[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    grid = grid[grid != 0]
    shapes = np.log1p(-grid[:, None] * excess).mean(axis=1)
    ratio = softmax(length * (np.log(-grid / shapes) - shapes - 1)) @ grid
    shape = np.log1p(-ratio * excess).mean()
    scale = -shape / ratio
    k = float((length * shape + 5) / (length + 10))  # Ten pseudo-draws at 0.5, as in the paper.

    levels = (np.arange(length) + 0.5) / length
    with np.errstate(over="ignore"):
        quantiles = cutoff + scale * np.expm1(-k * np.log1p(-levels)) / k
    smoothed[order[-length:]] = np.minimum(np.log(quantiles), 0)
    return smoothed, k


def _reweighting_errors(positions: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The largest shift of a mean, in standard deviations, and factor on a standard deviation."""
    shift, factor = 0.0, 1.0
    for start in range(0, positions.shape[1], 1024):  # Blocks bound the memory on networks.
        block = np.asarray(positions[:, start : start + 1024], float)
        block = block[:, np.ptp(block, axis=0) > 0]
        block = (block - block.mean(axis=0)) / block.std(axis=0)
        means = weights @ block
        sds = np.sqrt(weights @ (block - means) ** 2).clip(min=1e-12)
        shift = np.max(np.abs(means), initial=shift)
        factor = np.max(np.maximum(sds, 1 / sds), initial=factor)
    return float(shift), float(factor)
