"""A line with outliers: a mixture of two normals, with the discrete choice summed out."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def model(x, y=None):
    a = numpyro.sample("a", dist.Normal(0, 2))
    b = numpyro.sample("b", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    share = numpyro.sample("share", dist.Beta(2, 10))
    choice = dist.Categorical(jnp.stack([1 - share, share]))
    parts = [dist.Normal(a + b * x, sigma), dist.Normal(0.0, 8.0)]
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.MixtureGeneral(choice, parts), obs=y)
