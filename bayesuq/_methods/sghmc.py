"""Stochastic gradient Hamiltonian Monte Carlo."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesuq._methods.base import Approximation
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._methods.sampling.stochastic_gradient import StochasticGradientSampler
from bayesuq._methods.sampling.temperature import require_between


@dataclass(frozen=True, kw_only=True)
class SGHMC(StochasticGradientSampler):
    """Stochastic gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin 2014).

    A step moves by `step_size` times a velocity. The paper's Euler scheme inflates variances; the
    BAOAB splitting used here does not. It takes every setting of `SGLD`, and one more.

    Attributes:
        friction: A step keeps `exp(-friction * step_size)` of the velocity.

    Examples:
        >>> fitted = bq.fit(model, train, bq.SGHMC(batch_size=128))
        >>> print(fitted.draws["slope"].mean().round())
        2.0
    """

    name: ClassVar[str] = "sghmc"

    friction: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, "friction", 0)

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        return self._sample(bound_model(problem), key, self.friction)
