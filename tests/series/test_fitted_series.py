"""Whole fits, against statsmodels' Kalman filter and the closed form of a Gaussian process."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import signal

import bayesuq as bq

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")]
METHODS = ["laplace", bq.NUTS(num_chains=2, num_warmup=300, num_draws=1000)]
NOISE = np.random.default_rng(0).normal(size=(2, 60))


def assert_close(predictive, mean, sd):
    """Within four standard errors of 1,000 effective draws."""
    assert np.all(abs(predictive.mean - mean) < 4 * sd / 1000**0.5)
    np.testing.assert_allclose(predictive.std, sd, rtol=4 / 2000**0.5)


def local_level(y):
    level = numpyro.sample("level", dist.GaussianRandomWalk(0.5, len(y)))
    numpyro.sample("obs", dist.Normal(level, 1), obs=y)


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_local_level_matches_the_kalman_filter(method, tmp_path):
    structural = pytest.importorskip("statsmodels.tsa.statespace.structural")
    y = 0.5 * NOISE[0].cumsum() + NOISE[1]
    y[20:24] = np.nan
    kalman = structural.UnobservedComponents(y, "llevel")
    kalman.initialize_known(np.zeros(1), np.full((1, 1), 0.25))
    smoothed = kalman.smooth([1, 0.25])
    bq.fit(local_level, {"y": y}, method).save(tmp_path / "fit.nc")
    posterior, expected = bq.load(tmp_path / "fit.nc", local_level), smoothed.get_forecast(6)
    assert_close(posterior.forecast(steps=6), expected.predicted_mean, expected.se_mean)
    sd = np.sqrt(smoothed.smoothed_state_cov[0, 0] + 1)
    assert_close(posterior.predict(), smoothed.smoothed_state[0], sd)


def second_order(y):
    a = numpyro.sample("a", dist.Normal(0, 1).expand([2]))

    def step(last, value):
        seen = numpyro.sample("obs", dist.Normal(a[0] * last[0] + a[1] * last[1], 1), obs=value)
        return (seen, last[0]), None

    scan(step, (y[1], y[0]), y[2:])


@pytest.mark.parametrize("method", METHODS)
def test_an_autoregression_matches_the_kalman_filter_averaged_over_draws(method):
    sarimax = pytest.importorskip("statsmodels.tsa.statespace.sarimax")
    y = signal.lfilter([1], [1, -0.9, 0.4], NOISE[0])
    posterior = bq.fit(second_order, {"y": y}, method)
    kalman = sarimax.SARIMAX(y, order=(2, 0, 0), enforce_stationarity=False)
    draws = posterior.draws["a"][:: len(posterior.draws["a"]) // 200]
    each = [kalman.filter([*a, 1]).get_forecast(6) for a in draws]
    means = np.array([forecast.predicted_mean for forecast in each])
    variance = means.var(axis=0) + np.mean([forecast.var_pred_mean for forecast in each], axis=0)
    assert_close(posterior.forecast(steps=6), means.mean(axis=0), np.sqrt(variance))


@pytest.mark.parametrize("method", METHODS)
def test_a_latent_process_matches_the_closed_form(method):
    def process(x, y=None):
        kernel = jnp.exp(-0.5 * (x[:, None] - x) ** 2) + 1e-8 * jnp.eye(len(x))
        z = numpyro.sample("z", dist.Normal(0, 1).expand([len(x)]))
        numpyro.sample("obs", dist.Normal(jnp.linalg.cholesky(kernel) @ z, 0.5), obs=y)

    x, y, new = 2 * NOISE[0, :20], NOISE[1, :20], np.array([0.0, 4, 9])
    cross = np.exp(-0.5 * np.subtract.outer(x, new) ** 2)
    weights = np.linalg.solve(np.exp(-0.5 * np.subtract.outer(x, x) ** 2) + np.eye(20) / 4, cross)
    predictive = bq.fit(process, {"x": x, "y": y}, method).predict({"x": new})
    assert_close(predictive, y @ weights, np.sqrt(1.25 - (weights * cross).sum(axis=0)))


def test_as_many_rows_as_the_fits_must_say_whose_they_are():
    def players(tries, y=None):
        skill = numpyro.sample("skill", dist.Normal(0, 1).expand([len(tries)]))
        numpyro.sample("obs", dist.Binomial(tries, logits=skill), obs=y)

    posterior = bq.fit(players, {"tries": [45] * 3, "y": [5, 20, 40]}, "map")
    with pytest.raises(bq.DataError, match="units='same'"):
        posterior.predict({"tries": [45] * 3})
    expected = 45 / (1 + np.exp(-posterior.draws["skill"][0]))
    np.testing.assert_allclose(posterior.predict().mean, expected)
    more = posterior.predict({"tries": [90] * 3}, units="same")
    np.testing.assert_allclose(more.mean, 2 * expected)
