"""Exponential smoothing with `scan`. Each step reads the last target, so rows are coupled.

`forecast` continues it. `ark.py` passes lagged values as inputs instead.
"""

import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan


def model(y):
    weight = numpyro.sample("weight", dist.Beta(2, 2))
    start = numpyro.sample("start", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))

    def step(level, value):
        seen = numpyro.sample("obs", dist.Normal(level, sigma), obs=value)
        return level + weight * (seen - level), None

    scan(step, start, y)
