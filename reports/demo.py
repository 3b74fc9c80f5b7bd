"""What `make demo` runs: three approximations against NUTS, on a model of 1,003 parameters."""

import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesuq as bq


def stochastic_volatility(day, returns=None):
    """Heavy-tailed daily returns, whose log scale wanders."""
    level = numpyro.sample("level", dist.Normal(0, 2))
    step = numpyro.sample("step", dist.HalfNormal(0.2))
    nu = numpyro.sample("nu", dist.Gamma(2, 0.1))
    walk = numpyro.sample("walk", dist.GaussianRandomWalk(step, len(day)))
    numpyro.sample("obs", dist.StudentT(nu, 0, jnp.exp(level + walk)), obs=returns)


def main(path="report.html"):
    random, day = np.random.default_rng(0), np.arange(1050)
    scale = np.exp(-1 + np.cumsum(0.05 * random.normal(size=len(day))))
    returns = scale * random.standard_t(8, len(day))
    train, test = ({"day": days, "returns": returns[days]} for days in np.split(day, [1000]))
    methods = {
        "laplace": bq.Laplace(),
        "textbook_laplace": bq.Laplace(reparameterize=False, marginalize=False),
        "mean_field": bq.MeanField(),
    }
    result = bq.compare(stochastic_volatility, train, test, methods)
    result.save_report(path)
    print(*result.findings, f"Wrote {path}.", sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
