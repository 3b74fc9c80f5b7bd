"""Radon in Minnesota homes, with an intercept for each of J counties (Gelman and Hill 2007).

`county` counts from 0. `model` is non-centred; `centred` is the same posterior written directly.
"""

import numpyro
import numpyro.distributions as dist


def model(county, floor, log_radon=None, J=85):
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0, 10))
    sigma_alpha = numpyro.sample("sigma_alpha", dist.HalfNormal(1))
    with numpyro.plate("counties", J):
        z = numpyro.sample("z", dist.Normal(0, 1))
        alpha = numpyro.deterministic("alpha", mu_alpha + sigma_alpha * z)
    _measure(alpha[county], floor, log_radon)


def centred(county, floor, log_radon=None, J=85):
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0, 10))
    sigma_alpha = numpyro.sample("sigma_alpha", dist.HalfNormal(1))
    with numpyro.plate("counties", J):
        alpha = numpyro.sample("alpha", dist.Normal(mu_alpha, sigma_alpha))
    _measure(alpha[county], floor, log_radon)


def _measure(intercept, floor, log_radon):
    beta = numpyro.sample("beta", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("homes", len(floor)):
        numpyro.sample("obs", dist.Normal(intercept + beta * floor, sigma), obs=log_radon)
