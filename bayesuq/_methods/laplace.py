"""The Laplace approximation."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from bayesuq._analysis.few_rows import few_rows
from bayesuq._diagnostics.importance import CHECK_DRAWS
from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import DataError, InferenceError
from bayesuq._methods.approximating import RewritingApproximation
from bayesuq._methods.base import Approximation
from bayesuq._methods.curvature.calibration import expand_given, train_and_expand
from bayesuq._methods.curvature.evidence import log_evidence, tune_and_expand
from bayesuq._methods.curvature.gaussians import Dense
from bayesuq._methods.curvature.plan import LaplacePlan, LaplaceSettings, LocalGaussian
from bayesuq._methods.optimising.given_weights import given_weight_checks
from bayesuq._methods.optimising.initial_weights import given_weights
from bayesuq._methods.optimising.modes import Mode, search
from bayesuq._methods.optimising.newton import Status
from bayesuq._methods.optimising.objective import Loss, Objective
from bayesuq._methods.optimising.scales import has_minibatches, site_mask, site_names
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting import rewrite
from bayesuq._seeds import generator, split_key

_MAX_MASS_ELSEWHERE = 0.05


@dataclass(frozen=True, kw_only=True)
class Laplace(LaplaceSettings, RewritingApproximation):
    """A Gaussian round the mode of the unconstrained posterior.

    From Tierney and Kadane (1986); for networks, Daxberger et al. (2021), "Laplace redux", and
    Immer et al. (2021), "Improving predictions of Bayesian neural nets via local linearization".
    Settings left at `None` are chosen from the model, and `diagnostics.notes` says how.
    `posterior.info["log_evidence"]` is the log marginal likelihood; `None` if a prior is improper.

    Attributes:
        num_draws: By default 2,000, or 500 for a network, and fewer for a very large model.
        curvature: `"hessian"`, or `"gauss_newton"`, the default for networks.
        structure: `"full"` (up to 5,000 parameters), `"diagonal"`, `"kronecker"` or `"low_rank"`.
        rank: The directions that `"low_rank"` keeps.
        sites: The latent sites that get a spread, such as a last layer's. Others stay at the mode.
        linearize: Whether predictions are linearised round the mode; by default for networks.
        tune_scales: Whether the sites that are scales of the prior or the noise are fixed where
            they maximise the marginal likelihood; by default for networks, whose noise is then
            set on held-out rows.
        tune_prior: Whether to narrow each site's fixed normal prior where that raises the
            marginal likelihood, and to give a network's Gaussian the width that best predicts
            held-out rows. Both change the model. By default a `Network` without a `prior_scale`
            gets both, and other networks get the second unless `at` is given.
        validation: Rows that the network was not trained on, in the form of the data. By default
            rows are held out from copies of the network, which costs up to five trainings.
        num_steps: The most steps of the optimiser.
        batch_size: Rows in a network's minibatch.
        at: Values of the latent sites, by name, to expand round instead of optimising. Scales
            that are left out are tuned. By default a trained `Network`'s weights.
        reparameterize: Whether a hierarchy may be re-centred first.
        marginalize: Whether Gaussian effects may be integrated out, and rows compressed. With both
            off, it is the textbook method, as it is with any setting above but `num_draws` and
            `num_steps`.

    Examples:
        >>> fitted = bq.fit(model, train, bq.Laplace(num_draws=1000))
        >>> print(fitted.diagnostics.verdict, fitted.draws["slope"].mean().round())
        ok 2.0
    """

    name = "laplace"

    at: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)

    @property
    def _allowed(self) -> frozenset[rewrite.Loss]:
        """The other settings speak of the model's own sites and rows."""
        shaping = self.curvature, self.structure, self.sites, self.batch_size, self.at
        is_plain = all(each is None for each in shaping)
        is_plain &= not (self.linearize or self.tune_scales or self.tune_prior)
        return super()._allowed if is_plain else frozenset()

    def _compile_ahead(self, bound: BoundModel) -> None:
        is_exact = not bound.treatment.train_stochastically and bound.dtype == np.float64
        if is_exact and not self._may_rewrite(bound):
            Objective(bound, Loss()).second_order  # noqa: B018

    def _approximate(self, bound: BoundModel, key: np.ndarray) -> Approximation:
        scale_key, fit_key, draw_key = split_key(key, 3)
        given = None if self.at is None else _given_mask(bound, self.at)
        plan = LaplacePlan(bound, self, scale_key, given)
        bound, rivals = plan.bound, None
        if self.at is not None or bound.treatment.is_trained:
            component = _expand_given(plan, self.at, fit_key)
        elif plan.defaults.trained:
            component = train_and_expand(plan, fit_key)
        elif plan.is_tuning:
            component = tune_and_expand(plan, np.zeros(bound.size), fit_key, optimise=True)
        else:
            mode = search(bound, fit_key, Loss(), self.num_steps, thorough=True)
            component = _expand_mode(plan, mode, fit_key)
            check, rivals = _rivals_check(plan, component, mode, fit_key), np.array(mode.rivals)
            component = component._replace(checks=(*component.checks, check))
        info = {"log_evidence": log_evidence(plan, component)}
        result = draw_mixture(plan, [component], np.zeros(1), draw_key, info)
        return replace(result, abandoned=rivals)


def _expand_given(
    plan: LaplacePlan, at: Mapping[str, Any] | None, key: np.ndarray
) -> LocalGaussian:
    bound = plan.bound
    position = np.nan_to_num(given_weights(bound)) if at is None else _given_position(plan, at)
    component = expand_given(plan, position, key)
    if not plan.defaults.trained:
        return component
    checks = given_weight_checks(bound, component.position, key, plan.noise_at(position))
    return component._replace(checks=(*checks, *component.checks))


def _expand_mode(plan: LaplacePlan, mode: Mode, key: np.ndarray) -> LocalGaussian:
    bound = plan.bound
    if mode.status not in (Status.CONVERGED, Status.STALLED):
        raise InferenceError(mode.reason)
    converged = Check.at_least("converged", mode.converged, 1, mode.reason)
    whole = (plan.curvature, plan.structure, len(plan.free)) == ("hessian", "full", bound.size)
    if whole and mode.precision is not None:
        return LocalGaussian(
            mode.position, Dense(mode.precision), np.zeros(bound.size), (converged,)
        )
    try:
        return plan.gaussian_at(mode.position, key, converged)
    except InferenceError:
        if not mode.converged:
            raise InferenceError(mode.reason) from None
        if plan.settings.curvature or plan.curvature != "hessian" or not has_minibatches(bound):
            raise
    # A mode on a kink can have no curvature of its own.
    plan.curvature = "gauss_newton"
    return plan.gaussian_at(mode.position, key, converged)


def _rivals_check(plan: LaplacePlan, chosen: LocalGaussian, mode: Mode, key: np.ndarray) -> Check:
    """Draws round one mode never reach another, so their importance weights cannot show it."""
    components = [chosen]
    for position in mode.rivals:
        if not any(component.is_at(position, plan.free) for component in components):
            with suppress(InferenceError):
                components.append(plan.gaussian_at(position, key))
    elsewhere = 1 - softmax([log_evidence(plan, component) for component in components])[0]
    reason = (
        f"Other starts reached other modes, which hold about {elsewhere:.0%} of the mass and are "
        "left out. Use laplace_mixture, or constrain the model so that it has one mode."
    )
    return Check.at_most("mass_elsewhere", elsewhere, _MAX_MASS_ELSEWHERE, reason)


def _given_mask(bound: BoundModel, values: Mapping[str, Any]) -> np.ndarray:
    if not isinstance(values, Mapping) or not set(values) <= set(bound.layout):
        raise DataError(f"at must be a dict of values for the latent sites {list(bound.layout)}.")
    return site_mask(bound, values)


def _with_values(bound: BoundModel, position: jax.Array, values: Any, data: Any) -> jax.Array:
    return bound.unconstrain({**bound.constrain(position, data), **values}, data)


def _given_position(plan: LaplacePlan, at: Mapping[str, Any]) -> np.ndarray:
    bound = plan.bound
    origin = np.zeros(bound.size, bound.dtype)
    examples = bound.structure.sites
    values = {name: np.asarray(value, bound.dtype) for name, value in at.items()}
    for name in bound.layout:
        optional = name not in values and plan.held[site_mask(bound, [name])].all()
        if not optional and (name not in values or values[name].shape != examples[name].shape):
            raise DataError(f"at needs a value of shape {examples[name].shape} for {name!r}.")
    inputs = (origin, values, bound.data)
    position = bound.compile(_with_values, *inputs, quick=True).numpy(*inputs).astype(float)
    if not np.isfinite(position).all() or not np.isfinite(
        few_rows(bound).value_and_grad(position)[0]
    ):
        raise DataError(
            "The model has no density at the values in at. Keep each inside its support."
        )
    return position


def _improper_sites(plan: LaplacePlan) -> list[str]:
    """The sites integrated over whose priors do not integrate to one."""
    names = site_names(plan.bound, np.isin(np.arange(plan.bound.size), plan.free))
    return [name for name in names if name in plan.bound.structure.improper]


def draw_mixture(
    plan: LaplacePlan,
    components: list[LocalGaussian],
    log_shares: np.ndarray,
    key: np.ndarray,
    info: Mapping[str, Any],
) -> Approximation:
    """Draws from the components, with their density if that can be held against the posterior."""
    bound, free, random = plan.bound, plan.free, generator(key)
    kept, affordable = plan.num_draws, plan.affordable_draws
    comparable = not (plan.linearize or plan.tightened) and len(free) == bound.size
    count = max(kept, min(CHECK_DRAWS, affordable)) if comparable else kept
    log_shares = log_shares - logsumexp(log_shares)
    index = random.choice(len(components), count, p=np.exp(log_shares))
    anchors = np.array([component.position for component in components], bound.dtype)
    positions, log_q = anchors[index], np.zeros(count)
    for part in np.array_split(np.arange(count), 1 + count * bound.size // 2_000_000):
        for number, component in enumerate(components):
            rows = part[index[part] == number]
            white = random.standard_normal((len(rows), len(free)))
            positions[np.ix_(rows, free)] += component.spread * component.gaussian.unwhiten(white)
        if comparable:
            each = [c.gaussian.log_density(positions[part] - c.position) for c in components]
            log_q[part] = logsumexp(log_shares[:, None] + each, axis=0)
    worst: dict[str, Check] = {}
    for check in (check for component in components for check in component.checks):
        if check.name not in worst or worst[check.name].passed:
            worst[check.name] = check
    notes = (*plan.notes(), *dict.fromkeys(note for c in components for note in c.notes))
    if plan.tuning.spread:
        info = {**info, "temperature": float(np.mean([c.spread**2 for c in components]))}
    if improper := _improper_sites(plan):
        info = {name: None if "log_evidence" in name else value for name, value in info.items()}
        notes += (
            f"There is no log evidence: the priors of {improper} are improper or masked, so it is "
            "defined only up to a constant. Give them proper priors, or compare models by loo().",
        )
    return Approximation(
        positions[None],
        log_q=log_q[None] if comparable else None,
        num_draws=kept,
        anchors=anchors if plan.linearize else None,
        anchor_index=index[None] if plan.linearize else None,
        checks=tuple(worst.values()),
        notes=notes,
        info={**info, "curvature": plan.curvature, "structure": plan.structure},
    )
