"""Gaussian processes against the closed form."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.spatial.distance import cdist

import bayesuq as bq
from tests.series.fixed import fixed
from tests.series.test_forecasts import assert_gaussian

slow = pytest.mark.slow
X = np.random.default_rng(0).uniform(0, 10, 15)
Y, NEW = np.sin(X), np.array([12.0, 3.3, 11.5, X[0]])


def kernel(first, second, length=1.0):
    return jnp.exp(-0.5 * ((first[:, None] - second) / length) ** 2)


def conditional(new, noise):
    whole = np.exp(-0.5 * np.subtract.outer(*[np.append(X, new)] * 2) ** 2)
    whole += noise * np.eye(len(whole))
    weights = np.linalg.solve(whole[:15, :15], whole[:15, 15:]).T
    return weights @ Y, whole[15:, 15:] - weights @ whole[:15, 15:]


def length():
    return numpyro.sample("length", dist.LogNormal(0, 1))


def marginal(x, y=None):
    covariance = kernel(x, x, length()) + 0.04 * jnp.eye(len(x))
    numpyro.sample("obs", dist.MultivariateNormal(0.0, covariance), obs=y)


def centred_inputs(x, y=None):
    x = x - x.mean()
    covariance = kernel(x, x, length()).at[jnp.diag_indices(len(x))].add(0.04)
    numpyro.sample("obs", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


def by_scipy(x, y=None):
    covariance = jnp.exp(-0.5 * (cdist(x[:, None], x[:, None]) / length()) ** 2)
    factor = jnp.linalg.cholesky(covariance + jnp.diag(jnp.full(len(x), 0.04)))
    numpyro.sample("obs", dist.MultivariateNormal(0.0, scale_tril=factor), obs=y)


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [marginal, pytest.param(centred_inputs, marks=slow), pytest.param(by_scipy, marks=slow)],
)
def test_an_observed_process_is_conditioned_exactly(model):
    posterior = fixed(model, {"x": X, "y": Y})
    predictive, (mean, covariance) = posterior.predict({"x": NEW}), conditional(NEW, 0.04)
    np.testing.assert_allclose(predictive.mean, mean, atol=1e-9)
    np.testing.assert_allclose(predictive.std**2, np.diag(covariance))
    assert_gaussian(predictive, mean, covariance)
    np.testing.assert_array_equal(posterior.observed({"x": NEW, "y": 2 * NEW}), 2 * NEW)


@slow
def test_blocks_of_new_points_and_the_fitted_rows():
    posterior, new = fixed(marginal, {"x": X, "y": Y}), np.linspace(-2, 12, 600)
    np.testing.assert_allclose(
        posterior.predict({"x": new}).mean, conditional(new, 0.04)[0], atol=1e-9
    )
    with pytest.raises(bq.UnsupportedModelError, match="up to 4,096"):
        posterior.predict({"x": np.linspace(-2, 12, 5000)}).sample(2)
    np.testing.assert_allclose(posterior.predict().mean, conditional(X, 0.04)[0], atol=1e-9)


def centred(x, y=None):
    f = numpyro.sample("f", dist.MultivariateNormal(0.0, kernel(x, x) + 1e-6 * jnp.eye(len(x))))
    numpyro.sample("obs", dist.Normal(f, 0.3), obs=y)


def whitened(x, y=None):
    z = numpyro.sample("z", dist.Normal(0, 1).expand([len(x)]))
    f = jnp.linalg.cholesky(kernel(x, x) + 1e-6 * np.eye(len(x))) @ z
    numpyro.sample("obs", dist.Normal(f, 0.3), obs=y)


@slow
@pytest.mark.parametrize("model", [centred, whitened])
def test_a_latent_process_is_drawn_given_its_fitted_values(model):
    prior = np.exp(-0.5 * np.subtract.outer(X, X) ** 2) + 1e-6 * np.eye(15)
    values = {"f": Y} if model is centred else {"z": np.linalg.solve(np.linalg.cholesky(prior), Y)}
    posterior = fixed(model, {"x": X, "y": 0 * Y}, num_draws=2**14, **values)
    mean, covariance = conditional(NEW, 1e-6)
    assert_gaussian(posterior.predict({"x": NEW}), mean, covariance + 0.09 * np.eye(4))


@slow
def test_the_kernel_of_very_many_new_points_is_made_in_blocks():
    sizes = []

    def watched(x, y=None):
        sizes.append(len(x))
        marginal(x, y)

    new = np.linspace(-2, 12, 5000)
    mean = fixed(watched, {"x": X, "y": Y}).predict({"x": new}).mean
    assert max(sizes) <= len(X) + 256
    np.testing.assert_allclose(mean[::50], conditional(new[::50], 0.04)[0], atol=1e-9)
