"""Ordinary models in spellings that once decided whether they worked, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.experimental.ode import odeint
from numpyro import handlers
from scipy import stats
from scipy.special import logsumexp

import bayesuq as bq
from tests.series.fixed import fixed

RNG = np.random.default_rng(0)
X, NEW, Y, W = RNG.normal(size=(12, 2)), RNG.normal(size=(3, 2)), RNG.normal(size=12), [1.0, -2.0]


def normal(name, *shape):
    return numpyro.sample(name, dist.Normal().expand(shape))


def root(value):
    def solve(f, start):
        return jax.lax.fori_loop(0, 5, lambda _, z: z - f(z) / 2, start)

    return jax.lax.custom_root(lambda z: 2 * z - value, value, solve, lambda g, y: y / g(1.0))


@pytest.mark.parametrize(
    "mean",
    [
        lambda x, w: (jnp.tile(w, (len(x), 1)) * x).sum(1),
        lambda x, w: jax.lax.map(lambda row: row @ w, x, batch_size=5),
        lambda x, w: jnp.diag(x @ jnp.outer(w, jnp.ones(2)) @ jnp.ones_like(x).T) / 2,
        lambda x, w: 2 * jax.vmap(root)(x @ w),
    ],
    ids=["tile", "map", "diag", "root"],
)
def test_rows_that_only_seem_to_meet_are_predicted(mean):
    def model(x, y=None):
        numpyro.sample("obs", dist.Normal(mean(x, normal("w", 2)), 1), obs=y)

    predictive = fixed(model, {"x": X, "y": Y}, w=W).predict({"x": NEW})
    np.testing.assert_allclose(predictive.mean, NEW @ W)


@pytest.mark.long
def test_rows_split_between_two_sites_keep_their_order():
    def model(x, treated, y=None):
        mean = x @ normal("w", 2)
        numpyro.sample("a", dist.Normal(mean[treated], 2), obs=y[treated])
        numpyro.sample("b", dist.Normal(mean[~treated], 1), obs=y[~treated])

    treated = X[:, 0] > 0
    posterior = fixed(model, {"x": X, "treated": treated, "y": Y}, w=W)
    predictive = posterior.predict({"x": NEW, "treated": np.array([False, True, False])})
    np.testing.assert_allclose([predictive.mean, predictive.std], [NEW @ W, [1, 2, 1]])
    expected = stats.norm.logpdf(Y, X @ W, 1 + treated)
    np.testing.assert_allclose(posterior.predict().log_prob(posterior.observed()), expected)


def test_a_one_hot_that_is_scattered_is_summed_out():
    def model(y):
        means = normal("means", 2)
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", dist.Categorical(jnp.array([0.3, 0.7])))
            hot = jnp.zeros((len(y), 2)).at[jnp.arange(len(y)), z].set(1)
            numpyro.sample("obs", dist.Normal(hot @ means), obs=y)

    y = RNG.normal(size=40)
    rows = logsumexp(stats.norm.logpdf(y[:, None], W), axis=1, b=[0.3, 0.7])
    value = bq.Problem(model, {"y": y}).value_and_grad(W)[0]
    assert value == pytest.approx(rows.sum() + stats.norm.logpdf(W).sum())


@pytest.mark.long
def test_a_solver_is_predicted_at_another_dose_and_on_a_finer_grid():
    def model(t, dose, y=None):
        rate = jnp.exp(normal("log_rate"))
        amount = odeint(lambda z, _: -rate * z, dose * 1.0, t, rtol=1e-9, atol=1e-9)
        numpyro.sample("obs", dist.Normal(amount), obs=y)

    posterior = fixed(model, {"t": np.arange(12) / 4, "dose": 2.0, "y": Y})
    times = np.linspace(0, 4, 30)
    np.testing.assert_allclose(posterior.predict({"t": times}).mean, 2 * np.exp(-times), 1e-5)
    expected = 5 * np.exp(-np.arange(12) / 4)
    np.testing.assert_allclose(posterior.predict({"dose": 5.0}).mean, expected, 1e-5)


def _ring_by_factor(count):
    field = numpyro.sample("field", dist.ImproperUniform(dist.constraints.real, (count,), ()))
    numpyro.factor("smooth", -jnp.sum((field - jnp.roll(field, 1)) ** 2) - field.sum() ** 2)
    return field


def _ring_by_car(count):
    ring = np.roll(np.eye(12), 1, 0) + np.roll(np.eye(12), -1, 0)
    return numpyro.sample("field", dist.CAR(0.0, 0.5, 1.0, ring))


@pytest.mark.parametrize("prior", [_ring_by_factor, _ring_by_car])
def test_a_field_keeps_its_fitted_areas_under_new_inputs(prior):
    def model(x, y=None):
        numpyro.sample("obs", dist.Normal((x - x.mean(0)) @ normal("w", 2) + prior(len(x))), obs=y)

    posterior = fixed(model, {"x": X, "y": Y}, w=W, field=Y)
    np.testing.assert_allclose(posterior.predict({"x": 2 * X}).mean, (2 * X - X.mean(0)) @ W + Y)
    for refused in (posterior.predict, posterior.forecast):
        with pytest.raises(bq.BayesuqError, match="fit with them included") as caught:
            refused({"x": NEW})
        assert "use forecast" not in str(caught.value)


@pytest.mark.long
def test_a_new_label_is_a_new_group_where_the_model_counts_them():
    def model(g, y=None):
        numpyro.sample("obs", dist.Normal(normal("a", len(np.unique(g)))[g]), obs=y)

    posterior = fixed(model, {"g": list("bd") * 6, "y": Y}, a=[3.0, 4.0])
    predictive = posterior.predict({"g": ["d", "c"]})
    np.testing.assert_allclose([predictive.mean, predictive.std], [[4, 0], [1, 2**0.5]], atol=0.07)


def test_lags_from_a_column_are_fed_back():
    def model(table):
        y = table["y"].to_numpy()
        numpyro.sample("obs", dist.Normal(normal("a") * y[:-1]), obs=y[1:])

    forecast = fixed(model, {"table": pd.DataFrame({"y": Y})}, a=0.5).forecast(steps=2)
    np.testing.assert_allclose(forecast.mean, Y[-1] * np.array([0.5, 0.25]), atol=0.02)
    np.testing.assert_allclose(forecast.std, [1, 1.25**0.5], atol=0.02)


def kernel(x):
    return jnp.exp(-0.5 * (x[:, None] - x) ** 2) + 1e-4 * jnp.eye(len(x))


@pytest.mark.long
def test_a_process_by_its_eigenvectors_is_conditioned():
    def model(x, y=None):
        values, vectors = jnp.linalg.eigh(kernel(x))
        f = numpyro.deterministic("f", vectors @ (jnp.sqrt(values) * normal("z", len(x))))
        numpyro.sample("obs", dist.Normal(f, 0.1), obs=y)

    x, new = np.arange(12.0), np.array([2.5, 12.0])
    posterior = fixed(model, {"x": x, "y": Y}, z=Y)
    with jax.enable_x64():
        whole = np.asarray(kernel(np.append(x, new)))
    weights = np.linalg.solve(whole[:12, :12], whole[:12, 12:])
    variances = np.diag(whole[12:, 12:] - whole[12:, :12] @ weights) + 0.01
    predictive = posterior.predict({"x": new})
    np.testing.assert_allclose(predictive.mean, posterior.draws["f"][0] @ weights, atol=0.06)
    np.testing.assert_allclose(predictive.std, np.sqrt(variances), rtol=0.07)


@pytest.mark.long
def test_samples_of_a_process_are_joint_over_all_new_points():
    def model(x, y=None):
        covariance = kernel(x / 3) + 0.01 * jnp.eye(len(x))
        numpyro.sample("obs", dist.MultivariateNormal(normal("a"), covariance), obs=y)

    new = np.linspace(100, 102, 300)
    posterior = fixed(model, {"x": X[:, 0], "y": Y})
    sd = np.sqrt(np.exp(-((new[:, None] - new) ** 2) / 18).mean())
    assert posterior.predict({"x": new}).sample(250).mean(axis=1).std() == pytest.approx(sd, 0.12)


def test_a_vector_with_gaps_is_scored_by_its_margin():
    def model(y):
        family = dist.MultivariateNormal(normal("w", 2), jnp.array([[1, 0.8], [0.8, 1]]))
        numpyro.sample("obs", family, obs=y)

    y = np.array([[0.5, np.nan], [np.nan, 1.0], [0.2, 0.1]])
    expected = [
        *stats.norm.logpdf([0.5, 1], W),
        stats.multivariate_normal.logpdf(y[2], W, [[1, 0.8], [0.8, 1]]),
    ]
    posterior = fixed(model, {"y": y}, w=W)
    scores = posterior.predict({"y": y}).log_prob(posterior.observed({"y": y}))
    np.testing.assert_allclose(scores, expected)


def test_a_statistic_beside_a_constant_deterministic_is_held():
    def model(x, y=None):
        numpyro.deterministic("two", 2.0)
        numpyro.sample("obs", dist.Normal((x - jnp.mean(x)) @ normal("w", 2)), obs=y)

    posterior = fixed(model, {"x": X, "y": Y}, w=W)
    np.testing.assert_allclose(posterior.predict({"x": NEW}).mean, (NEW - X.mean()) @ W)
    np.testing.assert_allclose(posterior.predict({"x": X + 1}).mean, (X + 1 - X.mean()) @ W)


def test_a_substituted_latent_is_held_fixed():
    def model(y=None):
        numpyro.sample("obs", dist.Normal(normal("a") + normal("b")), obs=y)

    posterior = fixed(handlers.substitute(model, {"b": 3.0}), {"y": Y}, a=1.0)
    assert list(posterior.draws) == ["a"]
    assert posterior.predict().mean[0] == 4


def test_scales_with_normal_priors_find_a_start_beside_imputed_values():
    def model(x, y=None):
        scales = numpyro.sample("scales", dist.Normal(1, 0.1).expand([12]))
        x = jnp.where(jnp.isnan(x), normal("imputed"), x)
        numpyro.sample("obs", dist.Normal(x, scales), obs=y)

    problem = bq.Problem(model, {"x": np.append(Y[1:], np.nan), "y": Y})
    assert np.isfinite(
        problem.value_and_grad(problem.initial_positions(np.zeros(2, "uint32"), 4)[3])[0]
    )


def test_a_huge_kernel_is_refused_before_it_is_made():
    def model(x, y=None):
        numpyro.sample("obs", dist.MultivariateNormal(normal("a"), kernel(x)), obs=y)

    with pytest.raises(bq.UnsupportedModelError, match="Hilbert space"):
        bq.fit(model, {"x": np.arange(6e4), "y": np.zeros(60_000)})
