"""A regression that imputes the missing values, NaN, of its input. New rows may have them too."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist


def model(x, y=None):
    centre = numpyro.sample("centre", dist.Normal(0, 2))
    spread = numpyro.sample("spread", dist.Exponential(1.0))
    gaps = np.flatnonzero(np.isnan(x))
    imputed = numpyro.sample("imputed", dist.Normal(centre, spread).expand([len(gaps)]).mask(False))
    x = jnp.asarray(x).at[gaps].set(imputed)
    numpyro.sample("x", dist.Normal(centre, spread), obs=x)
    a = numpyro.sample("a", dist.Normal(0, 2))
    b = numpyro.sample("b", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.Exponential(1.0))
    numpyro.sample("obs", dist.Normal(a + b * x, sigma), obs=y)
