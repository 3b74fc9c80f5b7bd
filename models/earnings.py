"""Log earnings against height, sex and their interaction (Gelman and Hill 2007), unscaled."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints


def model(height, male, earn=None):
    beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real, (), (4,)))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    mean = beta[0] + beta[1] * height + beta[2] * male + beta[3] * height * male
    with numpyro.plate("people", len(height)):
        numpyro.sample("obs", dist.Normal(mean, sigma), obs=None if earn is None else jnp.log(earn))
