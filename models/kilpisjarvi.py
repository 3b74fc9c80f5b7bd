"""A trend in summer temperatures at Kilpisjarvi. Intercept and slope are all but collinear."""

import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints


def model(x, pmualpha, psalpha, pmubeta, psbeta, y=None):
    alpha = numpyro.sample("alpha", dist.Normal(pmualpha, psalpha))
    beta = numpyro.sample("beta", dist.Normal(pmubeta, psbeta))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    with numpyro.plate("years", len(x)):
        numpyro.sample("obs", dist.Normal(alpha + beta * x, sigma), obs=y)
