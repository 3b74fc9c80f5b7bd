"""Catches with extra zeros, from parties that did not fish, and hours as the exposure."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def model(bait, hours, catch=None):
    idle = numpyro.sample("idle", dist.Beta(2, 2))
    a = numpyro.sample("a", dist.Normal(0, 1))
    b = numpyro.sample("b", dist.Normal(0, 1))
    numpyro.sample("obs", dist.ZeroInflatedPoisson(idle, hours * jnp.exp(a + b * bait)), obs=catch)
