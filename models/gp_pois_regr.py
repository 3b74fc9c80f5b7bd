"""Poisson counts whose log rate is a Gaussian process, non-centred."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def model(x, k=None):
    rho = numpyro.sample("rho", dist.Gamma(25, 4))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([len(x)]).to_event(1))
    covariance = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
    f = numpyro.deterministic("f", jnp.linalg.cholesky(covariance + 1e-10 * jnp.eye(len(x))) @ z)
    numpyro.sample("obs", dist.Poisson(jnp.exp(f)), obs=k)
