"""The marginal likelihood of a Laplace approximation, and scales tuned by it.

The update is that of MacKay (1992), "A practical Bayesian framework for backpropagation networks",
for any model: the log determinant is taken as linear in the log scales, with slopes that count the
weights which the data determine, and the rest of the log density is maximised as it is.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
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
from bayesuq._methods.optimising.perturbations import location_scale
from bayesuq._methods.optimising.scales import has_minibatches, site_mask, site_names, survey
from bayesuq._methods.optimising.trainer import Trained, convergence_check
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._runtime.programs import stack
from bayesuq._seeds import generator, split_key

# The counts hold only near the scales at which they were taken.
_MAX_LOG_CHANGE = 1.0
_TRAINING_ROUNDS = 6
_MAX_ROUNDS = 50
_MAX_LEVERAGE = 0.9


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


def _update(
    plan: LaplacePlan,
    curvature: Hessian,
    gaussian: CentredGaussian,
    tuned: np.ndarray,
    *,
    regauge: bool,
) -> tuple[np.ndarray, np.ndarray, float]:
    """A position and a tightening with more evidence, and the largest change in a log scale.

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

    def moved(change: np.ndarray) -> np.ndarray:
        point = position.copy()
        point[tuned] += change
        for share, powers in gauges:
            point *= np.exp(-(share @ change) * powers)
        return point

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        point = moved(change)
        value, gradient = few_rows(bound).value_and_grad(point)
        ascent = gradient[tuned] + slopes[tuned]
        for share, powers in gauges:
            ascent = ascent - share * (gradient @ (point * powers))
        return -(value + slopes[tuned] @ change), -ascent

    change = np.zeros(tuned.sum())
    if tuned.any():
        bounds = [(-_MAX_LOG_CHANGE, _MAX_LOG_CHANGE)] * len(change)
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
        step = np.clip(np.log(max(wanted, 1) / factor) / 2, -_MAX_LOG_CHANGE, _MAX_LOG_CHANGE)
        tightening[site] = given * (factor * np.exp(2 * step) - 1)
        largest = max(largest, abs(step))
    return moved(change), tightening, float(largest)


def _settled(plan: LaplacePlan, change: float, limit: float) -> tuple[Check, ...]:
    reason = (
        f"A scale was still changing by a factor of {np.exp(change):.2f} when tuning ended. "
        "Raise num_steps, or give the scales tighter priors."
    )
    return (Check.at_most("scale_change", change, limit, reason),) if plan.is_tuning else ()


def _squared_moves(bound: BoundModel, position: Any, move: Any, data: Any) -> jax.Array:
    """(rows,) the squared change of each row's linearised location, in units of its scale."""

    def locations(point: jax.Array) -> list[jax.Array]:
        sites = bound.sites(point, data)
        return [
            jnp.broadcast_to(
                family.loc * stop_gradient(jnp.sqrt(site.weight) / family.scale),
                site.log_prob.shape,
            )
            for site in (sites[name] for name in bound.structure.row_sites)
            if (family := location_scale(site))
        ]

    changes = jax.jvp(locations, (position,), (move,))[1]
    squares = jnp.hstack([change.reshape(len(change), -1) ** 2 for change in changes])
    return squares.mean(axis=1)


def _leverages(
    plan: LaplacePlan, position: np.ndarray, gaussian: CentredGaussian, key: np.ndarray
) -> np.ndarray:
    """(rows,) each row's linearised variance over its noise variance, estimated from draws."""
    bound = plan.bound
    count = int(np.clip(2e9 / bound.size / (bound.num_rows or 1), 8, 128))
    moves = np.zeros((count, bound.size), bound.dtype)
    moves[:, plan.free] = gaussian.colour(generator(key).standard_normal((count, len(plan.free))))
    position = position.astype(bound.dtype)
    program = bound.compile(_squared_moves, position, moves[0], bound.data)
    squares = [program.numpy(position, move, bound.data) for move in moves]
    return np.minimum(np.mean(squares, axis=0), _MAX_LEVERAGE)


def train_and_expand(plan: LaplacePlan, key: np.ndarray) -> LocalGaussian:
    """Train a network's weights and tune its scales in turn, and expand round the result.

    The noise is trained with the weights, and kept from fitting their residuals by the leverages,
    which also serves where it depends on the inputs.
    """
    bound, dtype, trainer = plan.bound, plan.bound.dtype, plan.trainer
    start_key, last_key, *keys = split_key(key, _TRAINING_ROUNDS + 3)
    position, tightening = trainer.start(start_key), np.zeros(bound.size)
    frozen = plan.held & plan.scales.of_priors
    noisy = (
        plan.tunes_scales and survey(bound, position).noise_slope.any() and has_minibatches(bound)
    )
    leverages = np.zeros(bound.num_rows or 0, dtype) if noisy else None
    total = trainer.num_steps
    rounds = _TRAINING_ROUNDS if noisy or plan.is_tuning else 0
    each, change = max(1, total // (rounds + 2)), 0.0
    with bar("training", total) as advance:

        def train(key: np.ndarray, steps: int) -> Trained:
            member = stack([Member(tightening=tightening.astype(dtype), leverages=leverages)])
            return trainer.train(
                Loss(),
                position[None],
                key[None],
                member,
                frozen=frozen,
                advance=advance,
                num_steps=steps,
            )[0]

        trained = train(keys[0], max(1, total - rounds * each))
        for round_key in keys[1 : rounds + 1]:
            position = trained.position.astype(float)
            curvature, gaussian = plan.expand(position, tightening, round_key)
            if noisy:
                leverages = _leverages(plan, position, gaussian, round_key).astype(dtype)
            position, tightening, change = _update(
                plan, curvature, gaussian, plan.tuned & frozen, regauge=True
            )
            trained = train(round_key, each)
    # Rectifiers let one layer's scale creep up as the next one's creeps down, which does no harm.
    checks = (convergence_check([trained]), *_settled(plan, change, 0.95 * _MAX_LOG_CHANGE))
    return plan.gaussian_at(
        trained.position.astype(float), last_key, *checks, tightening=tightening
    )


def tune_and_expand(
    plan: LaplacePlan, position: np.ndarray, key: np.ndarray, *, optimise: bool
) -> LocalGaussian:
    """Tune the scales until they rest, and in turn `optimise` the other coordinates exactly."""
    change = np.inf if plan.is_tuning else 0.0
    tightening = np.zeros(plan.bound.size)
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
        if change < 1e-3:
            break
        position, tightening, change = _update(
            plan, *plan.expand(position, tightening, key), plan.tuned, regauge=optimise
        )
    return plan.gaussian_at(position, key, *_settled(plan, change, 0.05), tightening=tightening)
