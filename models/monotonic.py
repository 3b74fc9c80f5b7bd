"""An ordered predictor with a monotonic effect, by a simplex of steps, on a log-normal outcome."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def model(schooling, income=None):
    a = numpyro.sample("a", dist.Normal(10, 2))
    total = numpyro.sample("total", dist.Normal(0, 1))
    steps = numpyro.sample("steps", dist.Dirichlet(jnp.full(4, 2.0)))
    sigma = numpyro.sample("sigma", dist.Exponential(1.0))
    reached = jnp.concatenate([jnp.zeros(1), jnp.cumsum(steps)])
    numpyro.sample("obs", dist.LogNormal(a + total * reached[schooling], sigma), obs=income)
