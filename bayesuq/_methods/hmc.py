"""Hamiltonian Monte Carlo with trajectories of a fixed number of steps."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.sampling import hamiltonian
from bayesuq._methods.sampling.chains import Kernel, compile_chains
from bayesuq._methods.sampling.tempering import require_between
from bayesuq._methods.sampling.trajectories import fixed_length
from bayesuq._model.bound import BoundModel
from bayesuq._model.problem import Problem, bound_model


@dataclass(frozen=True, kw_only=True)
class HMC(Method):
    """Hamiltonian Monte Carlo (Duane et al. 1987; Neal 2011), tuned as `NUTS` is.

    The step size is drawn afresh for each trajectory, so that none keeps returning to its start.

    Attributes:
        num_draws: Draws kept from each chain.
        num_warmup: Transitions that each chain spends on tuning.
        num_chains: Chains, which start apart and run in parallel.
        num_steps: Leapfrog steps in each trajectory.
        target_accept: The mean acceptance rate for which the step size is tuned.
        temperature: Divides the whole log posterior of the constrained values, prior included.
    """

    name: ClassVar[str] = "hmc"

    num_draws: int = 1000
    num_warmup: int = 500
    num_chains: int = 4
    num_steps: int = 16
    target_accept: float = 0.85
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, "target_accept", 0, 1)
        require_between(self, "temperature", 0)

    @property
    def _kernel(self) -> Kernel:
        return Kernel(fixed_length, self.num_steps, jitter=0.7)

    def _compile_ahead(self, bound: BoundModel) -> None:
        compile_chains(bound, self._kernel)

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        return hamiltonian.sample(
            bound_model(problem),
            self._kernel,
            key,
            num_chains=self.num_chains,
            num_warmup=self.num_warmup,
            num_draws=self.num_draws,
            target_accept=self.target_accept,
            temperature=self.temperature,
        )
