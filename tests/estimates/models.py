"""Small models with closed forms, and posteriors of chosen draws."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from tests.series.fixed import fixed

RANDOM = np.random.default_rng(0)
N = 40
TABLE = pd.DataFrame(
    {
        "age": RANDOM.integers(20, 60, N),
        "x": RANDOM.normal(size=N),
        "treated": RANDOM.integers(0, 2, N),
        "town": RANDOM.choice(["York", "Hull", "Leeds"], N),
        "w": RANDOM.uniform(size=N),
        "m": RANDOM.normal(size=N),
        "y": RANDOM.integers(0, 2, N),
    },
    index=RANDOM.permutation(N),
)


def chosen(model, data, draws=8, **means):
    """Draws scattered round these unconstrained values."""
    random = np.random.default_rng(1)
    sites = {n: v + 0.1 * random.normal(size=(draws, *np.shape(v))) for n, v in means.items()}
    return fixed(model, data, num_draws=draws, **sites)


def coefficients(count):
    return numpyro.sample("b", dist.Normal(0, 10).expand([count]))


def trial(age, treated, town, y=None):
    b, tau = coefficients(3), numpyro.sample("tau", dist.HalfNormal())
    with numpyro.plate("towns", 3):
        z = numpyro.sample("z", dist.Normal())
    scaled = (age - age.mean()) / age.std()
    logits = numpyro.deterministic("eta", b[0] + b[1] * scaled + b[2] * treated + tau * z[town])
    numpyro.sample("obs", dist.Bernoulli(logits=logits), obs=y)


def mediation(treated, m=None, y=None):
    b = coefficients(3)
    numpyro.sample("mediator", dist.Normal(b[0] * treated, 1), obs=m)
    numpyro.sample("obs", dist.Normal(b[1] * treated + b[2] * (m - m.mean()), 0.5), obs=y)


def overdispersed(x, y=None):
    b = coefficients(2)
    with numpyro.plate("rows", len(x)):
        eta = numpyro.sample("eta", dist.Normal(b[0] + b[1] * x, 0.5))
        numpyro.sample("obs", dist.Poisson(jnp.exp(eta)), obs=y)
