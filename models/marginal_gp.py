"""A Gaussian process with its function integrated out: all rows are one observation.

`predict` conditions new points on the training rows.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def model(x, y):
    amplitude = numpyro.sample("amplitude", dist.LogNormal(0, 1))
    length = numpyro.sample("length", dist.LogNormal(0, 0.5))
    noise = numpyro.sample("noise", dist.LogNormal(-1, 1))
    kernel = amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    numpyro.sample("obs", dist.MultivariateNormal(0.0, kernel + noise**2 * jnp.eye(len(x))), obs=y)
