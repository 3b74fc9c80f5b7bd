"""Forecasts at given parameter values, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import linalg

import bayesuq as bq
from tests.series.fixed import fixed

slow = pytest.mark.slow
Y = 5 + np.random.default_rng(0).normal(size=20)
STEPS, PATHS = 5, 4000
WALK = np.minimum.outer(*[np.arange(1.0, STEPS + 1)] * 2)


def assert_gaussian(predictive, mean, covariance):
    """The marginals, and the covariance of sampled paths, within 4 standard errors."""
    sd = np.sqrt(np.diag(covariance))
    assert np.all(abs(predictive.mean - mean) < 4 * sd / 2**7)
    np.testing.assert_allclose(predictive.std, sd, rtol=0.03)
    paths = predictive.sample(PATHS)
    assert np.all(abs(paths.mean(axis=0) - mean) < 4 * sd / PATHS**0.5)
    assert np.all(abs(np.cov(paths.T) - covariance) < 4 * np.outer(sd, sd) * (2 / PATHS) ** 0.5)


def phi():
    return numpyro.sample("phi", dist.Normal(0, 1))


def reads_its_sample(y):
    slope = phi()

    def step(last, _):
        return numpyro.sample("obs", dist.Normal(slope * last, 1)), None

    with numpyro.handlers.condition(data={"obs": y[1:]}):
        scan(step, y[0], None, length=len(y) - 1)


def reads_its_argument(y):
    slope = phi()

    def step(last, value):
        numpyro.sample("obs", dist.Normal(slope * last, 1), obs=value)
        return value, None

    scan(step, 0.0, y)


def sliced(y):
    numpyro.sample("obs", dist.Normal(phi() * y[:-1], 1), obs=y[1:])


def means_by_scan(y):
    slope = phi()
    means = jax.lax.scan(lambda mean, value: (slope * value, mean), y.mean(), y)[1]
    with numpyro.plate("times", 20):
        numpyro.sample("obs", dist.Normal(means, 1), obs=y)


def imputed(y):
    slope = phi()

    def step(last, value):
        normal = dist.Normal(slope * last, 1)
        return numpyro.sample("obs", normal, obs=value, obs_mask=~jnp.isnan(value)), None

    scan(step, 0.0, y)


def autoregression(last, slope=0.8, steps=STEPS):
    weights = np.tril(linalg.toeplitz(slope ** np.arange(steps)))
    return last * slope ** np.arange(1, steps + 1), weights @ weights.T


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (reads_its_sample, Y),
        pytest.param(reads_its_argument, Y, marks=slow),
        pytest.param(sliced, Y.round().astype(int), marks=slow),
        pytest.param(means_by_scan, Y, marks=slow),
        pytest.param(imputed, np.append(np.nan, Y), marks=slow),
    ],
)
def test_every_spelling_of_an_autoregression(model, y):
    assert_gaussian(fixed(model, {"y": y}, phi=0.8).forecast(steps=STEPS), *autoregression(y[-1]))


@slow
def test_a_transformed_series_is_continued_in_its_sites_units():
    posterior = fixed(lambda y: sliced((jnp.log(y) - jnp.log(y).mean()) / 2), {"y": Y}, phi=0.8)
    future = {"y": np.arange(1.0, STEPS + 1)}
    assert_gaussian(
        posterior.forecast(future), *autoregression(np.log(Y[-1] / np.exp(np.log(Y).mean())) / 2)
    )
    expected = (np.log(future["y"]) - np.log(Y).mean()) / 2
    np.testing.assert_allclose(posterior.observed(future), expected)


@slow
def test_paths_run_on_across_chunks():
    paths = fixed(sliced, {"y": Y}, phi=1.0).forecast(steps=300).sample(200)
    assert np.diff(paths).std(axis=0).max() < 1.3


def walk(y, T=20):
    level = numpyro.sample("level", dist.GaussianRandomWalk(1.0, T))
    numpyro.sample("obs", dist.Normal(level, 0.5), obs=y)


def state_space(y):
    states = dist.GaussianStateSpace(len(y), jnp.eye(1), jnp.eye(1))
    numpyro.sample("obs", dist.Normal(numpyro.sample("level", states)[:, 0], 0.5), obs=y)


def summed(y):
    steps = numpyro.sample("steps", dist.Normal(0, 1).expand([len(y) - 1]))
    numpyro.sample("obs", dist.Normal(jnp.append(Y[0], steps).cumsum(), 0.5), obs=y)


def scanned_level(y):
    def step(last, value):
        level = numpyro.sample("level", dist.Normal(last, 1))
        numpyro.sample("obs", dist.Normal(level, 0.5), obs=value)
        return level, None

    scan(step, 0.0, y)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "extra", "values"),
    [
        (walk, {"T": 20}, {"level": Y}),
        pytest.param(state_space, {}, {"level": Y}, marks=slow),
        pytest.param(summed, {}, {"steps": np.diff(Y)}, marks=slow),
        pytest.param(scanned_level, {}, {"level": Y}, marks=slow),
    ],
)
def test_every_spelling_of_a_local_level(model, extra, values):
    posterior = fixed(model, {"y": np.append(np.nan, 0 * Y[1:]), **extra}, **values)
    assert_gaussian(posterior.forecast(steps=STEPS), Y[-1], WALK + 0.25 * np.eye(STEPS))
    np.testing.assert_allclose(posterior.predict().mean, Y)
    with pytest.raises(bq.UnsupportedModelError, match="forecast"):
        posterior.predict({"y": Y})


@slow
def test_an_observed_walk():
    def model(y):
        numpyro.sample("obs", dist.GaussianRandomWalk(jnp.exp(phi()), len(y)), obs=y)

    assert_gaussian(fixed(model, {"y": Y}).forecast(steps=STEPS), Y[-1], WALK)


@slow
def test_a_walk_grows_with_its_length():
    def looked_up(t, T, y=None):
        def step(last, _):
            return (numpyro.sample("level", dist.Normal(last, 1)),) * 2

        numpyro.sample("obs", dist.Normal(scan(step, 0.0, None, length=T)[1][t], 0.5), obs=y)

    posterior = fixed(looked_up, {"t": np.arange(20), "T": 20, "y": Y}, level=Y)
    np.testing.assert_allclose(
        posterior.predict({"t": [19, 23], "T": 25}).std, np.sqrt([0.25, 4.25]), rtol=0.06
    )
    whole = fixed(walk, {"T": 20, "y": Y}, level=Y).predict({"T": 24})
    np.testing.assert_allclose(whole.std[[0, 19, 23]], np.sqrt([0.25, 0.25, 4.25]), rtol=0.03)


@slow
def test_a_trend_by_position_keeps_its_training_scale():
    def trend(x, y=None):
        t = jnp.arange(len(y))
        numpyro.sample("obs", dist.Normal(phi() * (t - t.mean()) / len(y) + x, 1), obs=y)

    forecast = fixed(trend, {"x": Y, "y": Y}, phi=2.0).forecast({"x": [0.0, 10]})
    np.testing.assert_allclose(forecast.mean, 2 * (np.array([20, 21]) - 9.5) / 20 + [0, 10])


@slow
def test_garch_variances_follow_their_recursion():
    def garch(y):
        alpha = phi()

        def step(variance, value):
            numpyro.sample("obs", dist.Normal(0, jnp.sqrt(variance)), obs=value)
            return 0.1 + alpha * value**2 + 0.5 * variance, None

        scan(step, y.var(), y)

    variances = [Y.var()]
    for value in Y:
        variances.append(0.1 + 0.2 * value**2 + 0.5 * variances[-1])
    expected = 1 / 3 + (variances[-1] - 1 / 3) * 0.7 ** np.arange(STEPS)
    forecast = fixed(garch, {"y": Y}, phi=0.2).forecast(steps=STEPS)
    np.testing.assert_allclose(forecast.std**2, expected, rtol=0.03)


@slow
def test_a_hidden_markov_chain_goes_on_from_its_last_state():
    moves = np.array([[0.9, 0.1], [0.3, 0.7]])

    def chain(y):
        size = phi()

        def step(last, value):
            z = numpyro.sample("z", dist.Categorical(jnp.asarray(moves)[last]))
            numpyro.sample("obs", dist.Poisson(1 + size * z), obs=value)
            return z, None

        scan(step, 0, y)

    forecast = fixed(chain, {"y": np.append(Y[1:].round(), 30)}, phi=4.0).forecast(steps=STEPS)
    shares = [np.linalg.matrix_power(moves, h + 1)[1, 1] for h in range(STEPS)]
    np.testing.assert_allclose(forecast.mean, 1 + 4 * np.array(shares), atol=4 * 2 / 2**7)


@slow
def test_a_panel_of_counts_feeds_each_series_its_own_past():
    def panel(y):
        slope = phi()

        def step(last, value):
            with numpyro.plate("series", 2):
                return numpyro.sample("obs", dist.Poisson(1 + slope * last), obs=value), None

        scan(step, y[0], y[1:])

    forecast = fixed(panel, {"y": np.tile([0, 12], (20, 1))}, phi=0.5).forecast(steps=3)
    expected = 2 + np.outer(0.5 ** np.arange(1, 4), [-2, 10])
    np.testing.assert_allclose(forecast.mean, expected, atol=0.05)
    np.testing.assert_allclose(forecast.sample(PATHS).mean(axis=0), expected, atol=0.17)


def with_mean(mean):
    def model(y):
        z = numpyro.sample("z", dist.Normal(0, 1).expand([len(y)]))
        numpyro.sample("obs", dist.Normal(mean(y, z), 1), obs=y)

    return model


@slow
@pytest.mark.parametrize(
    "mean",
    [
        lambda y, z: z.cumsum() - z.cumsum().mean(),
        lambda y, z: z[::-1].cumsum()[::-1],
        lambda y, z: z + jnp.linspace(0, 1, len(y)),
        lambda y, z: z + y.cumsum(),
        lambda y, z: z.cumsum() + np.append(0, np.cumsum(np.asarray(y))[:-1]),
        lambda y, z: z + jnp.asarray(Y)[jnp.arange(len(y))],
    ],
)
def test_what_cannot_be_continued_is_refused(mean):
    with pytest.raises(
        (bq.UnsupportedModelError, bq.DataError), match=r"continue|element 20|written back"
    ):
        fixed(with_mean(mean), {"y": Y}).forecast(steps=3)


@pytest.mark.long
def test_gaps_in_an_autoregression_are_given_the_rows_on_both_sides():
    y = np.array([0.5, np.nan, 2.0, 1.0, np.nan, np.nan, -3.0])
    gaps, precision = np.isnan(y), np.linalg.inv(autoregression(0, steps=7)[1])
    covariance = np.linalg.inv(precision[gaps][:, gaps])
    mean = -covariance @ precision[gaps][:, ~gaps] @ y[~gaps]
    drawn = np.zeros((4000, 7))
    drawn[:, gaps] = np.random.default_rng(0).multivariate_normal(mean, covariance, 4000)
    posterior = fixed(imputed, {"y": y}, num_draws=4000, phi=0.8, obs_unobserved=drawn)
    predictive = posterior.predict()
    np.testing.assert_allclose(predictive.mean[gaps], mean, atol=0.04)
    np.testing.assert_allclose(predictive.std[gaps] ** 2, np.diag(covariance), rtol=0.04)
    np.testing.assert_allclose(np.cov(predictive.sample(4000)[:, gaps].T), covariance, atol=0.07)
    assert (predictive.mean[3], predictive.std[3]) == pytest.approx((0.8 * 2.0, 1))
