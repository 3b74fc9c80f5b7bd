"""A smooth curve from Gaussian bumps at fixed knots. `knots` is an array, but not one per row."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def model(x, knots, y=None):
    width = knots[1] - knots[0]
    basis = jnp.exp(-0.5 * ((x[:, None] - knots) / width) ** 2)
    level = numpyro.sample("level", dist.Normal(0, 2))
    weights = numpyro.sample("weights", dist.Normal(0, 1), sample_shape=knots.shape)
    sigma = numpyro.sample("sigma", dist.Exponential(1.0))
    mean = numpyro.deterministic("mean", level + basis @ weights)
    numpyro.sample("obs", dist.Normal(mean, sigma), obs=y)
