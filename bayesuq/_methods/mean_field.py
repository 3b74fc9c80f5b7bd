"""Mean-field variational inference."""

from dataclasses import dataclass

import numpy as np

from bayesuq._methods.base import Approximation
from bayesuq._methods.variational.densities import Batching, Densities
from bayesuq._methods.variational.gaussian_family import GaussianFamily, fit_gaussian
from bayesuq._model.bound import BoundModel


@dataclass(frozen=True, kw_only=True)
class MeanField(GaussianFamily):
    """Independent Gaussians on the unconstrained parameters, fitted by maximising the ELBO.

    From Kucukelbir et al. (2017), "Automatic differentiation variational inference". Means are
    usually right; standard deviations are too small wherever parameters are correlated.

    Attributes:
        num_draws: Draws to keep.
        num_steps: The most optimiser steps; it stops sooner once it has converged. By default
            2,000 of L-BFGS, or on a network 20,000 of Adam.
        batch_size: Rows that each draw of the parameters is evaluated on; by default all.
        augment: A JAX function of `(key, batch)` that returns the batch, a dict of the per-row
            arguments, randomly changed.
        reparameterize: As for `FullRank`, but off, since the family is this method's point.
        marginalize: Likewise.

    Examples:
        >>> bq.fit(model, train, bq.MeanField()).diagnostics.verdict
        'ok'
        >>> far = train.assign(x=train["x"] + 10)  # now intercept and slope are correlated
        >>> bq.fit(model, far, bq.MeanField()).diagnostics.verdict
        'bad'
    """

    name = "mean_field"
    _is_corrected = False

    reparameterize: bool = False
    marginalize: bool = False

    def _compile_ahead(self, bound: BoundModel) -> None:
        is_plain = self.batch_size is None and self.augment is None
        if is_plain and not bound.treatment.train_stochastically and bound.dtype == np.float64:
            Densities(bound, Batching())

    def _approximate(self, bound: BoundModel, key: np.ndarray) -> Approximation:
        return fit_gaussian(bound, key, self, dense=False)
