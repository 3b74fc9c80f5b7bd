"""Full-rank Gaussian variational inference."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesuq._errors import UnsupportedModelError
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.variational.densities import Augment, Batching
from bayesuq._methods.variational.gaussian_family import fit_gaussian
from bayesuq._model.problem import Problem, bound_model

_MAX_SIZE = 2000


@dataclass(frozen=True, kw_only=True)
class FullRank(Method):
    """One correlated Gaussian on the unconstrained parameters, fitted by maximising the ELBO.

    From Kucukelbir et al. (2017), "Automatic differentiation variational inference". For models
    of at most 2,000 parameters.

    Attributes:
        num_draws: Draws to keep.
        num_steps: The most optimiser steps; it stops sooner once it has converged. By default
            2,000 of L-BFGS, or on a network or past 500 parameters 20,000 of Adam.
        batch_size: Rows that each draw of the parameters is evaluated on; by default all.
        augment: A JAX function of `(key, batch)` that returns the batch, a dict of the per-row
            arguments, randomly changed.
    """

    name: ClassVar[str] = "full_rank"
    num_draws: int = 1000
    num_steps: int | None = None
    batch_size: int | None = None
    augment: Augment | None = None

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound = bound_model(problem)
        if bound.size > _MAX_SIZE:
            raise UnsupportedModelError(
                f"full_rank holds a dense covariance, so it takes at most {_MAX_SIZE:,} "
                f"parameters; this model has {bound.size:,}. Use mean_field or laplace."
            )
        batching = Batching.checked(bound, self.batch_size, self.augment)
        return fit_gaussian(
            bound, key, batching, dense=True, num_draws=self.num_draws, num_steps=self.num_steps
        )
