"""Small models with known answers, shared so that their compiled code is too."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq

ROWS = 60


def regression_data(seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(ROWS, 3)) @ [[1, 0.6, 0], [0, 1, 0.3], [0, 0, 1]]
    return {"x": x, "y": x @ [1.0, -2.0, 0.0] + 0.5 * random.normal(size=ROWS)}


def known_noise(x, prior, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, prior).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Normal(x @ beta, 0.5), obs=y)


def known_noise_data(prior=1.0, seed=0):
    return {**regression_data(seed), "prior": np.full(3, prior)}


def exact_posterior(data, weights=1.0):
    weighted = data["x"].T * weights / 0.25
    covariance = np.linalg.inv(weighted @ data["x"] + np.diag(data["prior"] ** -2.0))
    return covariance @ weighted @ data["y"], covariance


def learnt_noise(x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 100).expand([x.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(10.0))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Normal(x @ beta, sigma), obs=y)


def logistic(x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Bernoulli(logits=x @ beta), obs=y)


def gamma():
    numpyro.sample("value", dist.Gamma(3.0, 1.0))


def funnel(y=None):
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("groups", 8):
        theta = numpyro.sample("theta", dist.Normal(0, tau))
        numpyro.sample("obs", dist.Normal(theta, 10.0), obs=y)


FUNNEL_DATA = {"y": np.array([9.0, 3, -3, 7, -1, 1, 8, -6])}


def turns_nan():
    value = numpyro.sample("value", dist.Normal(10.0, 1.0))
    numpyro.factor("broken", jnp.where(value > 4, jnp.nan, 0.0))


def network(x, y=None):
    def weights(name, *shape):
        return numpyro.sample(name, dist.Normal().expand(shape).to_event())

    hidden = jnp.tanh(x @ weights("w1", x.shape[1], 16) + weights("b1", 16))
    mean = hidden @ weights("w2", 16) + weights("b2")
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Normal(mean, sigma), obs=y)


NOISE = 0.3
# The log density per row that knowing the curve would give.
ORACLE = -np.log(NOISE) - (1 + np.log(2 * np.pi)) / 2


def curve_data(rows=120, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 4))
    return {"x": x, "y": np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + NOISE * random.normal(size=rows)}


def held_out_density(posterior):
    test = curve_data(500, seed=1)
    return posterior.predict(test).log_prob(test["y"]).mean()


def fit_bad(match, *arguments, **settings):
    with pytest.warns(bq.InferenceWarning, match=match):
        posterior = bq.fit(*arguments, **settings)
    assert posterior.diagnostics.verdict == "bad"
    return posterior
