"""A mixture of Laplace approximations."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import logsumexp, softmax

from bayesuq._errors import DataError, InferenceError
from bayesuq._methods.base import Approximation
from bayesuq._methods.curvature.evidence import log_evidence, train_and_expand, tune_and_expand
from bayesuq._methods.curvature.plan import LaplacePlan, LaplaceSettings, LocalGaussian
from bayesuq._methods.laplace import draw_mixture
from bayesuq._methods.optimising.newton import Status
from bayesuq._methods.optimising.objective import Loss, Objective
from bayesuq._methods.optimising.optimise import explain, finite_starts, minimise
from bayesuq._model.problem import Problem, bound_model
from bayesuq._model.starts import initial_positions, prior_positions
from bayesuq._seeds import split_key


@dataclass(frozen=True, kw_only=True)
class LaplaceMixture(LaplaceSettings):
    """A Laplace approximation at each mode that is reached from a prior draw.

    From Eschenhagen et al. (2021), "Mixtures of Laplace approximations for improved post-hoc
    uncertainty in deep learning". The modes are the model's own: round optima of perturbed data
    the spread would be counted twice. A mode that is reached many times counts once.
    `posterior.info` holds `"mode_weights"`, `"mode_log_evidence"` and `"log_evidence"`.

    Attributes:
        num_members: How many starts; by default 16, or 4 for a network.
        weighting: `"evidence"` weights each mode by its marginal likelihood. `"equal"` is the
            default for networks, whose evidences differ so much that one mode would take all.

    The other settings are those of `Laplace`.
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
    objective = Objective(bound, Loss(), count=count)
    # Every draw from a vague prior may miss the main mode, so a quarter start near the origin.
    safe = initial_positions(bound, safe_key, -(-count // 4))
    starts = finite_starts(objective, prior_positions(bound, prior_key, count), safe[0])
    starts[: len(safe)] = safe
    if plan.is_tuning:
        found = [tune_and_expand(plan, start, curvature_key, optimise=True) for start in starts]
        modes = [component.position for component in found]
    else:
        optima = minimise(objective, starts, np.arange(count), plan.settings.num_steps)
        if Status.CONVERGED not in optima.status:
            raise InferenceError(explain(bound, optima, int(optima.status.argmax())))
        modes = list(optima.positions[optima.status == Status.CONVERGED])
    components: list[LocalGaussian] = []
    for number, mode in enumerate(modes):
        if not any(component.is_at(mode, plan.free) for component in components):
            components.append(
                found[number] if plan.is_tuning else plan.gaussian_at(mode, curvature_key)
            )
    return components
