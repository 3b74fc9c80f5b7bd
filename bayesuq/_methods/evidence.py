"""The marginal likelihood of a Laplace approximation, and scales tuned by it.

The update is that of MacKay (1992), "A practical Bayesian framework for backpropagation networks",
for any model: the log determinant is taken as linear in the log scales, with slopes that count the
weights which the data determine, and the rest of the log density is maximised as it is.
"""

import numpy as np
from scipy.optimize import minimize

from bayesuq._methods.curvature import Hessian
from bayesuq._methods.gaussians import Gaussian
from bayesuq._methods.scales import Scales, site_mask, site_names, survey
from bayesuq._problem.problem import Problem

# The counts hold only near the scales at which they were taken.
_MAX_LOG_CHANGE = 1.0


def log_evidence(
    problem: Problem, position: np.ndarray, free: np.ndarray, gaussian: Gaussian
) -> float:
    """The log marginal likelihood, given the values of the sites that are not `free`."""
    value = problem.value_and_grad(position)[0]
    if len(free) < problem.size:
        integrated = site_names(problem, np.isin(np.arange(problem.size), free))
        priors = survey(problem, position).log_priors
        value -= sum(float(prior) for name, prior in priors.items() if name not in integrated)
    return float(value + (len(free) * np.log(2 * np.pi) - gaussian.log_determinant) / 2)


def update_scales(
    curvature: Hessian, gaussian: Gaussian, scales: Scales, tuned: np.ndarray, *, regauge: bool
) -> np.ndarray:
    """The position, with the coordinates in the mask `tuned` moved towards more evidence.

    With `regauge`, weights shrink as a site that multiplies them grows, so that predictions stay.
    """
    problem, position = curvature.problem, curvature.position
    determined, undetermined = np.zeros((2, problem.size))
    undetermined[curvature.free] = np.clip(curvature.prior * gaussian.variances(), 0, 1)
    determined[curvature.free] = 1 - undetermined[curvature.free]
    found = survey(problem, position, undetermined)
    # A structure that ignores correlations counts some weights twice, and can count past the rows.
    determined *= min(1, 0.9 * found.num_observations / (determined.sum() + 1e-30))
    slopes = found.prior_slope + scales.of_noise * determined.sum() * found.noise_slope
    gauges = []
    for name, powers in scales.multiplied.items():
        share = site_mask(problem, [name]) / site_mask(problem, [name]).sum()
        slopes = slopes - (powers @ determined) * share
        gauges += [(share[tuned], powers)] if regauge else []

    def moved(change: np.ndarray) -> np.ndarray:
        point = position.copy()
        point[tuned] += change
        for share, powers in gauges:
            point *= np.exp(-(share @ change) * powers)
        return point

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        point = moved(change)
        value, gradient = problem.value_and_grad(point)
        ascent = gradient[tuned] + slopes[tuned]
        for share, powers in gauges:
            ascent = ascent - share * (gradient @ (point * powers))
        return -(value + slopes[tuned] @ change), -ascent

    start, bounds = np.zeros(tuned.sum()), [(-_MAX_LOG_CHANGE, _MAX_LOG_CHANGE)] * tuned.sum()
    return moved(
        minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 40}).x
    )
