"""Sample-then-optimize."""

from dataclasses import dataclass, replace

import numpy as np

from bayesuq._methods.approximating import RewritingApproximation
from bayesuq._methods.base import Approximation
from bayesuq._methods.optimising.anchored import anchored_optima
from bayesuq._methods.optimising.ensemble import (
    Optimiser,
    Recipe,
    default_members,
    fit_members,
    full_data_notes,
)
from bayesuq._methods.optimising.objective import LIKELIHOOD, Loss
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting.pipeline import may_rewrite

_REWRITTEN_MEMBERS = 1000


@dataclass(frozen=True, kw_only=True)
class SampleThenOptimize(Optimiser, RewritingApproximation):
    """Optima of the model with its prior moved to a prior draw and its data perturbed.

    Each is an exact posterior draw if the model is linear and Gaussian (Papandreou and Yuille
    2010, "Gaussian sampling by local perturbations"). Otherwise the spread is right as the rows
    grow many. A hierarchy is rewritten first, and its members are pulled towards random anchors.

    Attributes:
        num_members: How many optima; each is one draw. By default 500 for a small model, 1,000
            for a rewritten hierarchy and 10 for a network.
        perturb: If false, the plain recipe of Matthews et al. (2017), "Sample-then-optimize
            posterior sampling for Bayesian linear models": start from the prior and maximise the
            likelihood. Its members differ only in what the data leave open.
        num_steps: The most steps of the optimiser; by default chosen from the model's size.
        batch_size: Rows in a network's minibatch; by default all of up to 512, or else 128 to 256.
        augment: A function of (key, batch) that changes a network's minibatches.
        validation_fraction: The share of its training rows on which a network is stopped early.
        reparameterize: Whether a hierarchy may be re-centred first.
        marginalize: Whether a hierarchy's Gaussian effects may be integrated out. With both off,
            it is the textbook method.

    Examples:
        >>> fitted = bq.fit(model, train, bq.SampleThenOptimize(num_members=50))
        >>> fitted.draws["slope"].shape, fitted.diagnostics.verdict
        ((50,), 'unchecked')
    """

    name = "sample_then_optimize"

    num_members: int | None = None
    perturb: bool = True

    @property
    def _takes_padding(self) -> bool:
        """Its perturbations and held-out rows are of the rows as they were given."""
        return False

    @property
    def _num_kept(self) -> int:
        return self.num_members or _REWRITTEN_MEMBERS

    def _approximate(self, bound: BoundModel, key: np.ndarray) -> Approximation:
        return anchored_optima(bound, key, self._num_kept, self.num_steps)

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound = bound_model(problem)
        # The perturbations are of single rows, so those are never compressed for their own sake.
        is_plain = self.perturb and not bound.source.carried
        if is_plain and (may_rewrite(bound, self._allowed - {"rows"}) or self._may_nest(bound)):
            notes, answer = full_data_notes(self), super().run(problem, key)
            return replace(answer, notes=(*notes, *answer.notes))
        count = self.num_members or default_members(bound, for_networks=10)
        recipe = (
            Recipe(Loss(), count, perturbed=True, remedy="Use nuts.")
            if self.perturb
            else Recipe(LIKELIHOOD, count, from_prior=True)
        )
        return fit_members(bound, key, recipe, self)
