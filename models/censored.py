"""Exponential waiting times, some cut short. Predictions are of the true times."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def model(treated, censored, time=None):
    a = numpyro.sample("a", dist.Normal(0, 2))
    b = numpyro.sample("b", dist.Normal(0, 2))
    waiting = dist.Exponential(jnp.exp(a + b * treated))
    with numpyro.plate("patients", len(treated)):
        numpyro.sample("obs", dist.RightCensoredDistribution(waiting, censored == 1), obs=time)
