"""Deep ensembles."""

from dataclasses import dataclass

import numpy as np

from bayesuq._methods.base import Approximation
from bayesuq._methods.optimising.ensemble import Optimiser, Recipe, fit_members
from bayesuq._methods.optimising.objective import Loss
from bayesuq._methods.problem import Problem, bound_model


@dataclass(frozen=True, kw_only=True)
class DeepEnsemble(Optimiser):
    """Posterior modes from independent starts.

    From Lakshminarayanan et al. (2017), "Simple and scalable predictive uncertainty estimation
    using deep ensembles". On a model with one mode the members collapse, and the verdict is bad.

    Attributes:
        num_members: How many networks to train; each is one draw.
        num_steps: The most steps of the optimiser; by default chosen from the model's size.
        batch_size: Rows in a network's minibatch; by default all of up to 512, or else 128 to 256.
        augment: A function of (key, batch) that changes a network's minibatches.
        validation_fraction: The share of its training rows on which a network is stopped early.

    Examples:
        >>> rows = {"x": train[["x"]], "y": train["y"]}
        >>> fitted = bq.fit(bq.MLP(hidden_sizes=(8,)), rows, bq.DeepEnsemble(num_members=3))
        >>> fitted.predict({"x": [[0.0]]}).means.shape
        (3, 1)
    """

    name = "deep_ensemble"

    num_members: int = 10

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        return fit_members(
            bound_model(problem), key, Recipe(Loss(jacobian=False), self.num_members), self
        )
