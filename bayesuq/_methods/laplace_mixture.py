"""A mixture of Laplace approximations."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import logsumexp, softmax

from bayesuq._analysis.rough_prior import rough_prior_positions
from bayesuq._analysis.starts import initial_positions
from bayesuq._errors import DataError, InferenceError
from bayesuq._methods.base import Approximation
from bayesuq._methods.curvature.calibration import train_and_expand
from bayesuq._methods.curvature.evidence import log_evidence, tune_and_expand
from bayesuq._methods.curvature.plan import LaplacePlan, LaplaceSettings, LocalGaussian
from bayesuq._methods.laplace import draw_mixture
from bayesuq._methods.optimising.modes import explain, finite_starts, minimise
from bayesuq._methods.optimising.newton import Status
from bayesuq._methods.optimising.objective import Loss, Objective
from bayesuq._methods.optimising.peaks import find_peaks
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._seeds import generator, split_key


@dataclass(frozen=True, kw_only=True)
class LaplaceMixture(LaplaceSettings):
    """A Laplace approximation at each mode that is reached from starts spread over the prior.

    From Eschenhagen et al. (2021), "Mixtures of Laplace approximations for improved post-hoc
    uncertainty in deep learning". The modes are the model's own: round optima of perturbed data
    the spread would be counted twice. A mode that is reached many times counts once.
    `posterior.info` holds `"mode_weights"`, `"mode_log_evidence"` and `"log_evidence"`.

    Attributes:
        num_members: How many starts; by default 16, or 4 for a network.
        weighting: `"evidence"` weights each mode by its marginal likelihood. `"equal"` is the
            default for networks, whose evidences differ so much that one mode would take all.

    The other settings are those of `Laplace`.

    Examples:
        >>> def squared(y):
        ...     root = numpyro.sample("root", dist.Normal(0, 3))
        ...     numpyro.sample("obs", dist.Normal(root**2, 0.1), obs=y)
        >>> bq.fit(squared, {"y": [4.0]}, bq.LaplaceMixture()).info["mode_weights"].round(2)
        array([0.5, 0.5])
    """

    name = "laplace_mixture"

    num_members: int | None = None
    weighting: Literal["equal", "evidence"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weighting not in (None, "equal", "evidence"):
            raise DataError(f"weighting must be 'equal' or 'evidence'; got {self.weighting!r}.")

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        scale_key, fit_key, draw_key = split_key(key, 3)
        plan = LaplacePlan(bound_model(problem), self, scale_key)
        defaults = plan.defaults
        count = self.num_members or defaults.num_members
        if defaults.trained:
            components = [train_and_expand(plan, one) for one in split_key(fit_key, count)]
        else:
            components = _distinct_modes(plan, fit_key, count)
        evidences = np.array([log_evidence(plan, c) for c in components])
        weighting = self.weighting or defaults.weighting
        log_shares = evidences * (weighting == "evidence")
        info = {
            "log_evidence": float(logsumexp(evidences)),
            "mode_log_evidence": evidences,
            "mode_weights": softmax(log_shares),
        }
        result = draw_mixture(plan, components, log_shares, draw_key, info)
        note = f"Distinct modes from {count} starts: {len(components)}, with {weighting} weights."
        return replace(result, notes=(note, *result.notes))


def _distinct_modes(plan: LaplacePlan, key: np.ndarray, count: int) -> list[LocalGaussian]:
    bound = plan.bound
    prior_key, safe_key, curvature_key = split_key(key, 3)
    objective, random = Objective(bound, Loss(), count=count), generator(prior_key)
    # Every draw from a vague prior may miss the main mode, so a quarter start near the origin.
    safe = initial_positions(bound, safe_key, -(-count // 4))
    draws = rough_prior_positions(bound, random.standard_normal((count, bound.size)))
    starts = finite_starts(objective, draws, safe[0])
    starts[: len(safe)] = safe
    components: list[LocalGaussian] = []

    def is_new(mode: np.ndarray) -> bool:
        return not any(component.is_at(mode, plan.free) for component in components)

    def descend_from(starts: np.ndarray) -> None:
        optima = minimise(objective, starts, np.arange(len(starts)), plan.settings.num_steps)
        for mode in filter(is_new, optima.positions[optima.status == Status.CONVERGED]):
            components.append(plan.gaussian_at(mode, curvature_key))
        if not components:
            raise InferenceError(explain(bound, optima, int(optima.status.argmax())))

    if plan.is_tuning:
        for start in starts:
            found = tune_and_expand(plan, start, curvature_key, optimise=True)
            components += [found] * is_new(found.position)
        return components
    descend_from(starts)
    if len(plan.free) == bound.size:
        # Few starts fall into a narrow mode, so it is looked for as `fit` will look for it.
        best = max(components, key=lambda component: log_evidence(plan, component))
        draws = best.position + best.gaussian.unwhiten(random.standard_normal((500, bound.size)))
        if peaks := find_peaks(bound, draws, random):
            descend_from(np.array([peak.position for peak in peaks]))
    return components
