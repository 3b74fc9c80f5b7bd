"""Waiting times in cafes, with correlated intercepts and slopes under an LKJ prior.

The target has no default, and the model takes its arguments in any order: they go by name.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def model(wait, cafe, afternoon, num_cafes):
    mean = numpyro.sample("mean", dist.Normal(jnp.array([5.0, -1.0]), 2.0).to_event(1))
    spread = numpyro.sample("spread", dist.Exponential(1.0).expand([2]).to_event(1))
    correlation = numpyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    with numpyro.plate("cafes", num_cafes):
        effect = numpyro.sample(
            "effect", dist.MultivariateNormal(mean, scale_tril=spread[:, None] * correlation)
        )
    sigma = numpyro.sample("sigma", dist.Exponential(1.0))
    numpyro.sample(
        "obs", dist.Normal(effect[cafe, 0] + effect[cafe, 1] * afternoon, sigma), obs=wait
    )
