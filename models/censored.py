"""Exponential waiting times, some cut short. Masks send each row to one of two terms.

Scores cover the rows whose event was seen.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def model(treated, censored, time=None):
    a = numpyro.sample("a", dist.Normal(0, 2))
    b = numpyro.sample("b", dist.Normal(0, 2))
    rate = jnp.exp(a + b * treated)
    with numpyro.plate("patients", len(treated)):
        with numpyro.handlers.mask(mask=censored == 0):
            numpyro.sample("obs", dist.Exponential(rate), obs=time)
        if time is not None:
            numpyro.factor("survival", jnp.where(censored == 1, -rate * time, 0.0))
