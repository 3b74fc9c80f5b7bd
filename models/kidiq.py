"""Children's test scores against their mothers' IQ (Gelman and Hill 2007), unscaled."""

import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints


def model(mom_iq, kid_score=None):
    beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real, (), (2,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    with numpyro.plate("children", len(mom_iq)):
        numpyro.sample("obs", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)
