"""Judging an approximation by exact draws, where its importance weights are too wild to judge it.

A high Pareto k says that the weights cannot measure the approximation's error, not that the error
is large: a thin tail that moves no mean or sd is enough. On a small model, `smc` carries the draws
to the posterior, and the error is measured against those, with the bounds that the weights have.
"""

from contextlib import suppress

import numpy as np
from scipy import linalg, stats

from bayesuq._diagnostics.densities import scores_at
from bayesuq._diagnostics.importance import MAX_MEAN_SHIFT, MAX_SD_FACTOR, OF_WEIGHTS
from bayesuq._diagnostics.verdict import Check, Diagnostics
from bayesuq._errors import InferenceError, UnsupportedModelError
from bayesuq._methods.density_checks import check_modes
from bayesuq._methods.label_symmetry import switching_labels
from bayesuq._methods.smc import SMC, sample
from bayesuq._model.bound import BoundModel
from bayesuq._seeds import split_key

_MAX_SIZE, _MAX_WORK, _FEWEST_DRAWS = 30, 1e5, 1000
# Past these, the weights are evidence enough, and a second opinion would only cost time.
_HOPELESS = {"importance_mean_shift": 1.0, "importance_sd_factor": 3.0}
_LEAST_SHARE = 0.005
_MAX_SHAPE_ERROR = 0.15
_REMEDY = "Use nuts, or smc with this fit as start=."


def second_opinion(
    bound: BoundModel, draws: np.ndarray, checks: tuple[Check, ...], key: np.ndarray
) -> tuple[tuple[Check, ...], tuple[str, ...]]:
    """The checks on `draws` (count, size) that stand, and a note if some were replaced."""
    failed = [check for check in checks if not check.passed]
    if not (_may_be_accurate(failed) and _is_affordable(bound, draws)):
        return checks, ()
    smc_key, modes_key = split_key(key, 2)
    with suppress(InferenceError, UnsupportedModelError):
        answer = sample(SMC(), bound, smc_key, draws)
        exact = answer.positions.reshape(-1, bound.size)
        if Diagnostics(answer.checks).verdict != "ok":
            return checks, ()
        if symmetry := switching_labels(bound, draws):
            exact = symmetry.relabelled_like(draws, exact)
        found = _distances(bound, draws, exact)
        if errors := tuple(check for check in found if not check.passed):
            return (*checks, *errors), ()
        if check_modes(bound, exact, answer, modes_key).passed:
            figures = ", ".join(f"{check.name} {check.value:.3g}" for check in failed)
            note = (
                f"The importance weights were too uneven to judge the fit ({figures}), so it was "
                "held against exact draws from smc. Its far tails may be too thin."
            )
            return (*(c for c in checks if c.name not in OF_WEIGHTS), *found), (note,)
    return checks, ()


def _may_be_accurate(failed: list[Check]) -> bool:
    return bool(failed) and all(
        check.name in OF_WEIGHTS
        and check.value <= _HOPELESS.get(check.name, np.inf)
        and (check.name != "importance_ess_share" or check.value >= _LEAST_SHARE)
        for check in failed
    )


def _is_affordable(bound: BoundModel, draws: np.ndarray) -> bool:
    is_small = bound.size <= _MAX_SIZE and bound.structure.work <= _MAX_WORK
    # A `numpyro.param` has no posterior for particles to find.
    is_sampled = bound.treatment.interpret_parameters and not bound.source.carried
    return is_small and is_sampled and len(draws) >= _FEWEST_DRAWS


@np.errstate(all="ignore")
def _distances(bound: BoundModel, draws: np.ndarray, exact: np.ndarray) -> tuple[Check, ...]:
    own, true = scores_at(bound, draws), scores_at(bound, exact)
    # Marginals can be right while a sum or a difference is not, so the worst direction is found on
    # one half of each set, and measured on the other.
    (first, second), (first_exact, second_exact) = (
        (each[::2], each[1::2]) for each in (draws, exact)
    )
    directions = _extreme_directions(first, first_exact)
    pairs = [(draws, exact), (own.bounded, true.bounded)]
    pairs.append((second @ directions, second_exact @ directions))
    shifts, ratios = [], []
    for found, right in pairs:
        varies = np.ptp(right, axis=0) > 1e-6 * np.abs(right).max(axis=0)
        shifts += [(np.abs(found.mean(axis=0) - right.mean(axis=0)) / right.std(axis=0))[varies]]
        ratios += [(found.std(axis=0) / right.std(axis=0))[varies]]
    shift = np.max(np.concatenate(shifts), initial=0)
    factor = np.exp(np.max(np.abs(np.log(np.concatenate(ratios))), initial=0))
    # Draws with the right moments may still lie off a curved ridge, or between two modes.
    shape = stats.ks_2samp(own.log_density, true.log_density, method="asymp").statistic
    return (
        Check.at_most(
            "exact_mean_shift",
            shift,
            MAX_MEAN_SHIFT,
            f"A mean is {shift:.2f} standard deviations from that of exact draws (at most "
            f"{MAX_MEAN_SHIFT} is allowed). {_REMEDY}",
            certifies=True,
        ),
        Check.at_most(
            "exact_sd_factor",
            factor,
            MAX_SD_FACTOR,
            f"A standard deviation differs from that of exact draws by a factor of {factor:.3g} "
            f"(at most {MAX_SD_FACTOR} is allowed). {_REMEDY}",
        ),
        Check.at_most(
            "exact_shape",
            shape,
            _MAX_SHAPE_ERROR,
            f"The draws' log densities are a Kolmogorov distance of {shape:.2f} from those of "
            f"exact draws (at most {_MAX_SHAPE_ERROR} is allowed). {_REMEDY}",
        ),
    )


def _extreme_directions(draws: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """(size, 3): where `draws` are narrowest and widest beside `exact`, and shifted furthest."""
    sds = exact.std(axis=0)
    own, true = (np.atleast_2d(np.cov(each / sds, rowvar=False)) for each in (draws, exact))
    vectors = linalg.eigh(own, true + 1e-12 * np.eye(len(sds)))[1]
    shifted = vectors @ vectors.T @ ((draws.mean(axis=0) - exact.mean(axis=0)) / sds)
    return np.column_stack([vectors[:, 0], vectors[:, -1], shifted]) / sds[:, None]
