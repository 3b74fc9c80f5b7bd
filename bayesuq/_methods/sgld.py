"""Stochastic gradient Langevin dynamics."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesuq._methods.base import Approximation
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._methods.sampling.stochastic_gradient import StochasticGradientSampler


@dataclass(frozen=True, kw_only=True)
class SGLD(StochasticGradientSampler):
    """Stochastic gradient Langevin dynamics (Welling and Teh 2011).

    A step adds `step_size / 2` times a minibatch gradient, and noise of variance `step_size` that
    is averaged over neighbouring steps (Leimkuhler and Matthews 2013). Except on networks, control
    variates cancel most of the minibatches' noise. Nothing is accepted or rejected, so a check on
    the draws' configurational temperature guards against bias.

    Attributes:
        num_draws: Draws kept from each chain: 1,000, or 250 for a network.
        num_steps: Steps of each chain after warm-up; by default 20 for each draw.
        num_warmup: Steps that each chain spends on tuning.
        num_chains: Chains, which each find a start of their own and run in parallel.
        batch_size: Rows for each gradient. By default 128, or all rows if they cannot be separated.
        step_size: In preconditioned units. By default it is chosen from the curvature and the
            gradients' noise.
        precondition: Whether to learn the posterior's scales. Unscaled data need it.
        temperature: Divides the whole log posterior of the constrained values, prior included.
        augment: A JAX function of `(key, batch)` that returns a changed batch, which is a dict of
            the per-row arguments.

    Examples:
        >>> fitted = bq.fit(model, train, bq.SGLD(batch_size=128))
        >>> print(fitted.draws["slope"].mean().round())
        2.0
    """

    name: ClassVar[str] = "sgld"

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        return self._sample(bound_model(problem), key, friction=np.inf)
