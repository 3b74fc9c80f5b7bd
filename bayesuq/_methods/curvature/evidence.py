"""The marginal likelihood of a Laplace approximation, and scales tuned by it.

The update is that of MacKay (1992), "A practical Bayesian framework for backpropagation networks",
for any model: the log determinant is taken as linear in the log scales, with slopes that count the
weights which the data determine, and the rest of the log density is maximised as it is.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.optimize import minimize

from bayesuq._analysis.few_rows import few_rows
from bayesuq._analysis.minibatches import whole_log_density
from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import InferenceError
from bayesuq._methods.curvature.gaussians import CentredGaussian
from bayesuq._methods.curvature.matrices import Hessian
from bayesuq._methods.curvature.plan import LaplacePlan, LocalGaussian
from bayesuq._methods.optimising.modes import explain, minimise
from bayesuq._methods.optimising.newton import Status
from bayesuq._methods.optimising.objective import Loss, Member, Objective
from bayesuq._methods.optimising.scales import site_mask, site_names, survey

# The counts hold only near the scales at which they were taken.
MAX_LOG_CHANGE = 1.0
_MAX_ROUNDS = 50
_AT_REST, _NETWORK_AT_REST = 1e-3, 0.05


def log_evidence(plan: LaplacePlan, component: LocalGaussian) -> float:
    """The log marginal likelihood, given the values of the sites that are not integrated over."""
    bound, position, tightening = plan.bound, component.position, component.tightening
    value = whole_log_density(bound, position)
    if len(plan.free) < bound.size or tightening.any():
        integrated = site_names(bound, np.isin(np.arange(bound.size), plan.free))
        found = survey(bound, position)
        value -= sum(
            float(prior) for name, prior in found.log_priors.items() if name not in integrated
        )
        value += (
            np.nansum(np.log1p(tightening * found.prior_scales**2) - tightening * position**2) / 2
        )
    volume = len(plan.free) * np.log(2 * np.pi) - component.gaussian.log_determinant
    return float(value + volume / 2)


def update_scales(
    plan: LaplacePlan,
    curvature: Hessian,
    gaussian: CentredGaussian,
    tuned: np.ndarray,
    *,
    regauge: bool,
) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray, float]:
    """A move and a tightening that give more evidence, and the largest change in a log scale.

    The move maps positions (..., size) to others, so that it can serve several networks.
    With `regauge`, weights shrink as a site that multiplies them grows, so that predictions stay.
    """
    bound, scales = plan.bound, plan.scales
    position, tightening = curvature.position, curvature.tightening
    determined, undetermined = np.zeros((2, bound.size))
    undetermined[plan.free] = np.clip(curvature.prior * gaussian.variances(), 0, 1)
    determined[plan.free] = 1 - undetermined[plan.free]
    found = survey(bound, position, undetermined)
    # A structure that ignores correlations counts some weights twice, and can count past the rows.
    count = min(determined.sum(), 0.9 * found.num_observations)
    slopes = found.prior_slope + scales.of_noise * count * found.noise_slope
    gauges = []
    for name, powers in scales.multiplied.items():
        share = site_mask(bound, [name]) / site_mask(bound, [name]).sum()
        slopes = slopes - (powers @ determined) * share
        gauges += [(share[tuned], powers)] if regauge else []

    def moved(change: np.ndarray, start: np.ndarray) -> np.ndarray:
        point = start.copy()
        point[..., tuned] += change
        for share, powers in gauges:
            point *= np.exp(-(share @ change) * powers)
        return point

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        point = moved(change, position)
        value, gradient = few_rows(bound).value_and_grad(point)
        ascent = gradient[tuned] + slopes[tuned]
        for share, powers in gauges:
            ascent = ascent - share * (gradient @ (point * powers))
        return -(value + slopes[tuned] @ change), -ascent

    change = np.zeros(tuned.sum())
    if tuned.any():
        bounds = [(-MAX_LOG_CHANGE, MAX_LOG_CHANGE)] * len(change)
        change = minimize(
            loss, change, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 40}
        ).x
    largest, tightening = np.abs(change).max(initial=0), tightening.copy()
    for name in plan.tightened:
        site = site_mask(bound, [name])
        given = found.prior_scales[site] ** -2.0
        factor = np.mean(1 + tightening[site] / given)
        # One pseudo-weight as large as the prior's keeps a lone bias from being pinned to zero.
        wanted = (determined[site].sum() + 1) / (given @ position[site] ** 2 + 1)
        step = np.clip(np.log(max(wanted, 1) / factor) / 2, -MAX_LOG_CHANGE, MAX_LOG_CHANGE)
        tightening[site] = given * (factor * np.exp(2 * step) - 1)
        largest = max(largest, abs(step))
    return partial(moved, change), tightening, float(largest)


def settled_check(plan: LaplacePlan, change: float, limit: float) -> tuple[Check, ...]:
    reason = (
        f"A scale was still changing by a factor of {np.exp(change):.2f} when tuning ended. "
        "Raise num_steps, or give the scales tighter priors."
    )
    return (Check.at_most("scale_change", change, limit, reason),) if plan.is_tuning else ()


def tune_and_expand(
    plan: LaplacePlan,
    position: np.ndarray,
    key: np.ndarray,
    *,
    optimise: bool,
    tightening: np.ndarray | None = None,
) -> LocalGaussian:
    """Tune the scales until they rest, and in turn `optimise` the other coordinates exactly."""
    change = np.inf if plan.is_tuning else 0.0
    tightening = np.zeros(plan.bound.size) if tightening is None else tightening
    for _ in range(_MAX_ROUNDS):
        if optimise:
            member = Member(
                tightening=tightening[None], held=np.where(plan.held, position, np.nan)[None]
            )
            objective = Objective(plan.bound, Loss(), member)
            optima = minimise(objective, position[None], np.zeros(1, int), plan.settings.num_steps)
            if optima.status[0] != Status.CONVERGED:
                raise InferenceError(explain(plan.bound, optima, 0))
            position = optima.positions[0]
        if change < (_NETWORK_AT_REST if plan.defaults.trained else _AT_REST):
            break
        move, tightening, change = update_scales(
            plan, *plan.expand(position, tightening, key), plan.tuned, regauge=optimise
        )
        position = move(position)
    checks = settled_check(plan, change, _NETWORK_AT_REST)
    return plan.gaussian_at(position, key, *checks, tightening=tightening)
