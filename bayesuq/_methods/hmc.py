"""Hamiltonian Monte Carlo with trajectories of a fixed number of steps."""

from dataclasses import dataclass
from typing import ClassVar

from bayesuq._methods.sampling.hamiltonian import HamiltonianSampler
from bayesuq._methods.sampling.trajectories import HamiltonianKernel, fixed_length


@dataclass(frozen=True, kw_only=True)
class HMC(HamiltonianSampler):
    """Hamiltonian Monte Carlo (Duane et al. 1987; Neal 2011), tuned as `NUTS` is.

    The step size is drawn afresh for each trajectory, so that none keeps returning to its start.
    It takes `num_draws`, `num_warmup`, `num_chains`, `target_accept` and `temperature` as `NUTS`
    does, and one more setting.

    Attributes:
        num_steps: Leapfrog steps in each trajectory.

    Examples:
        >>> bq.fit(model, train, bq.HMC(num_steps=8)).draws["slope"].shape
        (4000,)
    """

    name: ClassVar[str] = "hmc"

    num_steps: int = 16

    @property
    def _kernel(self) -> HamiltonianKernel:
        return HamiltonianKernel(fixed_length, self.num_steps, jitter=0.7)
