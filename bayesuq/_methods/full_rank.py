"""Full-rank Gaussian variational inference."""

from dataclasses import dataclass

import numpy as np

from bayesuq._errors import UnsupportedModelError
from bayesuq._methods.base import Approximation
from bayesuq._methods.variational.gaussian_family import GaussianFamily, fit_gaussian
from bayesuq._model.bound import BoundModel

_MAX_SIZE = 2000


@dataclass(frozen=True, kw_only=True)
class FullRank(GaussianFamily):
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
        reparameterize: Whether a hierarchy may be re-centred first.
        marginalize: Whether Gaussian effects may be integrated out, and rows compressed. With both
            off, it is the textbook method.

    Examples:
        >>> fitted = bq.fit(model, train.assign(x=train["x"] + 10), bq.FullRank())
        >>> print(np.corrcoef(fitted.draws["intercept"], fitted.draws["slope"])[0, 1].round(1))
        -1.0
    """

    name = "full_rank"

    def _approximate(self, bound: BoundModel, key: np.ndarray) -> Approximation:
        if bound.size > _MAX_SIZE:
            raise UnsupportedModelError(
                f"full_rank holds a dense covariance, so it takes at most {_MAX_SIZE:,} "
                f"parameters; this model has {bound.size:,}. Use mean_field or laplace."
            )
        return fit_gaussian(bound, key, self, dense=True)
