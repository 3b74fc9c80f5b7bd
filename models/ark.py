"""An autoregression of order K. Column k of `lags` holds the series k + 1 steps earlier."""

import numpyro
import numpyro.distributions as dist


def model(lags, y=None):
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([lags.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    with numpyro.plate("times", len(lags)):
        numpyro.sample("obs", dist.Normal(alpha + lags @ beta, sigma), obs=y)
