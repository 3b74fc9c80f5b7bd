"""Bagging."""

from dataclasses import dataclass, replace

import numpy as np

from bayesuq._analysis.minibatches import require_rows
from bayesuq._methods.base import Approximation
from bayesuq._methods.optimising.ensemble import Optimiser, Recipe, default_members, fit_members
from bayesuq._methods.optimising.objective import LIKELIHOOD, Loss
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._seeds import generator, split_key


@dataclass(frozen=True, kw_only=True)
class Bootstrap(Optimiser):
    """Estimates from resampled rows (Efron 1979; Breiman 1996, "Bagging predictors").

    After resampling, `posterior.info["row_counts"]`, (members, rows), says how often each member
    drew each row.

    Attributes:
        num_members: How many estimates; each is one draw. By default 500 for a small model and 20
            for a network.
        prior: Whether to maximise the posterior rather than the likelihood.
        bayesian: Whether to give the rows Dirichlet weights rather than resample them (Rubin 1981,
            "The Bayesian bootstrap"). Then no row is left out, and there are no counts.
        num_steps: The most steps of the optimiser; by default chosen from the model's size.
        batch_size: Rows in a network's minibatch; by default all of up to 512, or else 128 to 256.
        augment: A function of (key, batch) that changes a network's minibatches.
        validation_fraction: The share of its training rows on which a network is stopped early.

    Examples:
        >>> fitted = bq.fit(model, train, bq.Bootstrap(num_members=50))
        >>> fitted.info["row_counts"].shape
        (50, 200)
    """

    name = "bootstrap"

    num_members: int | None = None
    prior: bool = False
    bayesian: bool = False

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound = bound_model(problem)
        require_rows(bound, "bootstrap")
        count, rows = (
            self.num_members or default_members(bound, for_networks=20),
            bound.num_rows or 0,
        )
        resample_key, fit_key = split_key(key, 2)
        random = generator(resample_key)
        weights = np.empty((count, rows), np.float32 if self.bayesian else np.int16)
        for member in weights:
            member[:] = (
                rows * random.dirichlet(np.ones(rows))
                if self.bayesian
                else np.bincount(random.integers(rows, size=rows), minlength=rows)
            )
        loss = Loss(jacobian=False) if self.prior else LIKELIHOOD
        remedy = "Resampling rows does not move it. Use sample_then_optimize or nuts."
        result = fit_members(
            bound, fit_key, Recipe(loss, count, row_weights=weights, remedy=remedy), self
        )
        return result if self.bayesian else replace(result, info={"row_counts": weights})
