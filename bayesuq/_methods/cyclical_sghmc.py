"""Stochastic gradient Hamiltonian Monte Carlo with a cyclical step size."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesuq._methods.sampling.stochastic_gradient import StepSchedule
from bayesuq._methods.sghmc import SGHMC


@dataclass(frozen=True, kw_only=True)
class CyclicalSGHMC(SGHMC):
    """SGHMC with a cyclical step size (Zhang et al. 2020).

    In each cycle the step falls along a cosine from twice `step_size` to zero. The first quarter
    explores without injected noise, the second warms up again, and the second half is sampled. It
    takes every setting of `SGHMC`, and one more.

    Attributes:
        num_cycles: Cycles in each chain, which share its `num_steps`.

    Examples:
        >>> fitted = bq.fit(model, train, bq.CyclicalSGHMC(num_cycles=5))
        >>> print(fitted.draws["slope"].mean().round())
        2.0
    """

    name: ClassVar[str] = "cyclical_sghmc"

    num_cycles: int = 4

    def _schedule(self, num_steps: int, num_draws: int) -> StepSchedule:
        half = -(-max(num_steps, 2 * num_draws) // (2 * self.num_cycles))
        phase = np.tile(np.arange(2 * half) / (2 * half), self.num_cycles)
        factors, counted = 1 + np.cos(np.pi * phase), phase >= 0.5
        # Draws are evenly spaced in time, since the last steps of a cycle hardly move.
        elapsed, order = np.cumsum(factors[counted]), np.arange(num_draws)
        chosen = np.searchsorted(elapsed, (order + 0.5) / num_draws * elapsed[-1])
        distinct = np.minimum(np.maximum.accumulate(chosen - order), len(elapsed) - num_draws)
        return StepSchedule(
            factors, phase >= 0.25, counted, np.flatnonzero(counted)[distinct + order]
        )
