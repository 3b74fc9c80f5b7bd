"""Noise that changes with the input, from one submodel used twice under `scope`."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.handlers import scope


def line(x):
    return numpyro.sample("a", dist.Normal(0, 2)) + numpyro.sample("b", dist.Normal(0, 2)) * x


def model(x, y=None):
    mean = scope(line, "mean")(x)
    log_noise = scope(line, "log_noise")(x)
    numpyro.sample("obs", dist.Normal(mean, jnp.exp(log_noise)), obs=y)
