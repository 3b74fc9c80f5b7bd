"""Small models whose posteriors are known, shared so that their compiled code is too."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

PRIOR_SD = 1e4


def linear(x, y=None):
    w = numpyro.sample("w", dist.Normal(0, PRIOR_SD).expand([x.shape[1]]).to_event(1))
    numpyro.sample("obs", dist.Normal(x @ w, 1.0), obs=y)


def linear_data(seed=0, spread=3.0):
    """Correlated columns whose scales lie up to 10 ** `spread` from one."""
    random = np.random.default_rng(seed)
    scales = 10 ** random.uniform(-spread, spread, 3)
    x = (random.normal(size=(200, 3)) + 3 * random.normal(size=(200, 1))) * scales
    return {"x": x, "y": x @ (random.normal(size=3) / scales) + random.normal(size=200)}


def exact(data, weights=1.0):
    """The posterior's mean, its standard deviations, and those of the best mean-field fit."""
    weighted = data["x"].T * weights
    precision = weighted @ data["x"] + np.eye(3) / PRIOR_SD**2
    covariance = np.linalg.inv(precision)
    return covariance @ weighted @ data["y"], np.diag(covariance) ** 0.5, np.diag(precision) ** -0.5


def assert_moments(draws, mean, sd, *, unit=None, tolerance=0.15):
    """1,000 draws give a mean to 0.03 sd and an sd to 2.2%."""
    assert np.all(np.abs(draws.mean(axis=0) - mean) < tolerance * (sd if unit is None else unit))
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=2 * tolerance / 3)


def two_modes():
    """Masses 0.3 and 0.7, around -1 and 1."""
    parts = dist.Normal(jnp.array([-1.0, 1.0]), 0.15)
    numpyro.sample("a", dist.MixtureSameFamily(dist.Categorical(jnp.array([0.3, 0.7])), parts))


def undefined_below_zero(y=None):
    a = numpyro.sample("a", dist.Normal(0, 1))
    numpyro.sample("obs", dist.Normal(jnp.sqrt(a), 1.0), obs=y)


def network(x, y=None):
    first = numpyro.sample("first", dist.Normal(0, 2).expand([1, 10]))
    bias = numpyro.sample("bias", dist.Normal(0, 2).expand([10]))
    second = numpyro.sample("second", dist.Normal(0, 1).expand([10]))
    numpyro.sample("obs", dist.Normal(jnp.tanh(x @ first + bias) @ second, 0.1), obs=y)


def wave(count=200, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(-2, 2, (count, 1))
    return {"x": x, "y": np.sin(2 * x[:, 0]) + 0.1 * random.normal(size=count)}


def check(posterior, name):
    (found,) = (check for check in posterior.diagnostics.checks if check.name == name)
    return found
