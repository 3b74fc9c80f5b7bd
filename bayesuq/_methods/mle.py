"""The maximum likelihood estimate."""

from dataclasses import dataclass

import numpy as np

from bayesuq._methods.base import Approximation
from bayesuq._methods.map import point_estimate
from bayesuq._methods.optimising.ensemble import Optimiser
from bayesuq._methods.optimising.objective import LIKELIHOOD
from bayesuq._methods.problem import Problem, bound_model


@dataclass(frozen=True, kw_only=True)
class MLE(Optimiser):
    """The maximum of the likelihood (Fisher 1922), as a single draw.

    Priors only give the supports. Factors count as likelihood.

    Attributes:
        num_steps: The most steps of the optimiser; by default chosen from the model's size.
        batch_size: Rows in a network's minibatch; by default all of up to 512, or else 128 to 256.
        augment: A function of (key, batch) that changes a network's minibatches.
        validation_fraction: The share of its training rows on which a network is stopped early.

    Examples:
        >>> slope = bq.fit(model, train, bq.MLE()).draws["slope"]
        >>> np.allclose(slope, np.polyfit(train["x"], train["y"], 1)[0])  # least squares
        True
    """

    name = "mle"

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        return point_estimate(bound_model(problem), key, LIKELIHOOD, self)
