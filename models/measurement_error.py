"""A line whose outcome is measured with a known error in each row."""

import numpyro
import numpyro.distributions as dist


def model(age, error, rate=None):
    a = numpyro.sample("a", dist.Normal(0, 2))
    b = numpyro.sample("b", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.Exponential(1.0))
    with numpyro.plate("states", len(age)):
        true_rate = numpyro.sample("true_rate", dist.Normal(a + b * age, sigma))
        numpyro.sample("obs", dist.Normal(true_rate, error), obs=rate)
