"""Correcting an approximation of a hierarchy, whose scales are too skewed for any Gaussian.

Once the effects are integrated out, few parameters are left, and importance weights can follow
them. The approximation is the first proposal, and each round's weighted draws shape the next
(population Monte Carlo; Cappé et al. 2008).
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from bayesuq._analysis.gaussian_field import field_of
from bayesuq._diagnostics.bridge import Normal
from bayesuq._diagnostics.densities import scores_at
from bayesuq._diagnostics.importance import (
    OF_WEIGHTS,
    effective_size,
    pareto_check,
    resample,
    smoothed_log_weights,
    usable_weights_check,
)
from bayesuq._diagnostics.verdict import Check, Diagnostics
from bayesuq._errors import InferenceError, UnsupportedModelError
from bayesuq._methods.base import Approximation
from bayesuq._methods.nested_laplace import NestedLaplace
from bayesuq._methods.particles.mixture import Mixture
from bayesuq._methods.problem import as_problem
from bayesuq._model.bound import BoundModel
from bayesuq._seeds import generator

#: Past this many parameters, weights from any proposal that can be learnt are too uneven.
MAX_WEIGHTED = 20
_ROUNDS, _DRAWS_IN_ROUND, _LAST_DRAWS = 4, 1000, 5000
_EVEN_ENOUGH, _LEAST_SHARE_TO_LEARN = 0.5, 0.1
# A wide component bounds the weights wherever the others have missed a tail (Hesterberg 1995).
_WIDE_SHARE, _WIDENING = 0.15, 2.5
_MIN_EFFECTIVE_DRAWS = 400
_NESTED_POINTS, _LEAST_NESTED_SHARE = 600, 0.05


def reweighted(bound: BoundModel, answer: Approximation, key: np.ndarray) -> Approximation:
    """`answer`, in the coordinates of `bound`, resampled from a proposal that began as it."""
    random, draws = generator(key), answer.positions[0].astype(float)
    num_kept = answer.num_draws or len(draws)

    def weigh(draws: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        mean, root = Normal.fitted(draws)
        wide = Mixture.of([Normal(mean, _WIDENING * root)])
        proposal = Mixture.fitted(draws).joined(wide, _WIDE_SHARE)
        points = proposal.draw(count, random)
        log_p = scores_at(bound, points).log_density
        # Far out, where the posterior has no mass, a scale rounds to zero and a density to NaN.
        is_overflow = ~np.isfinite(log_p) & (np.abs(points - mean) > 4 * draws.std(axis=0)).any(1)
        return points, np.where(is_overflow, -np.inf, log_p - proposal.log_density(points))

    for _ in range(_ROUNDS):
        points, log_weights = weigh(draws[: 2 * _DRAWS_IN_ROUND], _DRAWS_IN_ROUND)
        if not usable_weights_check(log_weights).passed:
            return answer
        draws = points[resample(_flattened(log_weights), len(points), random)]
        if effective_size(log_weights) >= _EVEN_ENOUGH * len(points):
            break
    points, log_weights = weigh(draws, max(_LAST_DRAWS, 2 * num_kept))
    if not usable_weights_check(log_weights).passed:
        return answer
    effective = effective_size(log_weights)
    reason = (
        f"The weights that were to correct the draws are worth {effective:.0f} of them (at least "
        f"{_MIN_EFFECTIVE_DRAWS} are needed). Use nuts."
    )
    checks = (
        pareto_check(log_weights),
        Check.at_least("importance_ess", effective, _MIN_EFFECTIVE_DRAWS, reason),
    )
    if failed := tuple(check for check in checks if not check.passed):
        return replace(answer, checks=(*answer.checks, *failed))
    kept = resample(softmax(smoothed_log_weights(log_weights)), num_kept, random)
    note = (
        "A hierarchy's scales are skewed, so the approximation was corrected by importance "
        f"weights, worth {effective:,.0f} draws."
    )
    return replace(
        answer,
        positions=points[None, kept].astype(answer.positions.dtype),
        log_q=None,
        checks=(*(check for check in answer.checks if check.name not in OF_WEIGHTS), *checks),
        notes=(*answer.notes, note),
    )


def _flattened(log_weights: np.ndarray) -> np.ndarray:
    """Weights, under a power that leaves enough draws to learn a covariance from."""
    least = _LEAST_SHARE_TO_LEARN * np.isfinite(log_weights).sum()
    while effective_size(log_weights) < least:
        log_weights = 0.7 * log_weights
    return softmax(log_weights)


def has_gaussian_effects(bound: BoundModel) -> bool:
    """Whether other latents set the prior of some Gaussian site."""
    return any(bound.structure.sites[name].parents - {name} for name in field_of(bound))


def nested(bound: BoundModel, num_draws: int, key: np.ndarray) -> Approximation | None:
    """Weighted draws with the effects integrated out by Laplace's method, if that serves."""
    with suppress(InferenceError, UnsupportedModelError):
        # Finishing by NUTS would leave no approximation to compare with it.
        method = NestedLaplace(num_draws=num_draws, num_points=_NESTED_POINTS, finish=False)
        answer = method.run(as_problem(bound), key)
        weights, is_bad = answer.log_weights, Diagnostics(answer.checks).verdict == "bad"
        if (
            is_bad
            and weights is not None
            and effective_size(weights) < _LEAST_NESTED_SHARE * weights.size
        ):
            return None
        note = (
            "No one Gaussian suits effects and their scales together, so the draws are those of "
            "nested_laplace, which integrates the effects out (marginalize=False turns this off)."
        )
        return replace(
            answer,
            positions=answer.positions.astype(bound.dtype),
            notes=(note, *answer.notes),
            info={**answer.info, "rewrites": NestedLaplace.name},
        )
    return None
