"""`loo` in each of its schemes, on exact draws, against Gaussian algebra or a conjugate form."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp

import bayesuq as bq

RNG = np.random.default_rng(0)
N = 14
X, Y, OTHER = RNG.normal(size=(3, N))


class Exact(bq.Method):
    """Independent draws of a Gaussian posterior, passed off as chains."""

    def run(self, problem, key):
        slope = problem.value_and_grad(np.zeros(problem.size))[1]
        precision = np.array([slope - problem.value_and_grad(e)[1] for e in np.eye(problem.size)])
        covariance = np.linalg.inv(precision)
        draws = np.random.default_rng(0).multivariate_normal(
            covariance @ slope, covariance, (4, 500)
        )
        return bq.Approximation(draws, markov=True)


def each_given_others(y, covariance, blocks=None):
    def log_density(rows):
        return stats.multivariate_normal.logpdf(y[rows], cov=covariance[np.ix_(rows, rows)])

    every = np.arange(len(y))
    return [log_density(every) - log_density(np.delete(every, b)) for b in blocks or every]


def mean():
    return numpyro.sample("mean", dist.Normal())


def assert_scores(scores, expected, scheme):
    assert scores.scheme == scheme
    assert scores.reliable.all()
    np.testing.assert_allclose(scores.pointwise, expected, atol=0.06)


@pytest.mark.long
def test_an_effect_for_each_row_is_integrated_out_through_its_index():
    def model(unit, y=None):
        centre = mean()
        with numpyro.plate("units", len(unit)):
            effect = numpyro.sample("effect", dist.Normal(centre))
        numpyro.sample("obs", dist.Normal(effect[unit], 0.3), obs=y)

    posterior = bq.fit(model, {"unit": np.arange(N), "y": Y}, Exact())
    assert_scores(posterior.loo(), each_given_others(Y, 1 + 1.09 * np.eye(N)), "leave-one-out")
    predictive = posterior.predict({"unit": np.arange(3)})
    np.testing.assert_allclose(predictive.std**2, 1.09 + 1 / (1 + N / 1.09), rtol=0.05)


def test_statistics_in_a_prior_keep_their_values():
    def model(y):
        centre = numpyro.sample("mean", dist.Normal(y.mean(), 2 * y.std()))
        numpyro.sample("obs", dist.Normal(centre), obs=y)

    expected = each_given_others(Y - Y.mean(), 4 * Y.var() + np.eye(N))
    assert_scores(bq.fit(model, {"y": Y}, Exact()).loo(), expected, "leave-one-out")


def test_a_joint_normal_is_scored_by_element():
    def model(x, y=None):
        kernel = jnp.exp(-((x[:, None] - x) ** 2)) + jnp.eye(len(x))
        numpyro.sample("obs", dist.MultivariateNormal(mean(), kernel), obs=y)

    expected = each_given_others(Y, 1 + np.exp(-((X[:, None] - X) ** 2)) + np.eye(N))
    scores = bq.fit(model, {"x": X, "y": Y}, Exact()).loo()
    assert_scores(scores, expected, "leave-one-out, by element")


def by_scan(y):
    drift = mean()

    def step(last, value):
        return numpyro.sample("obs", dist.Normal(0.5 * last + drift), obs=value), None

    scan(step, y[0], y[1:])


def by_slices(y):
    numpyro.sample("obs", dist.Normal(0.5 * y[:-1] + mean()), obs=y[1:])


@pytest.mark.parametrize("model", [by_scan, by_slices])
def test_a_series_is_scored_one_step_ahead(model):
    posterior = bq.fit(model, {"y": Y}, Exact())
    expected = each_given_others(Y[1:] - 0.5 * Y[:-1], 1 + np.eye(N - 1))
    assert_scores(posterior.loo(), expected, "one step ahead")
    checks = posterior.check_predictions()
    assert "one step ahead" in checks.attrs["notes"][-1]
    assert not checks["flagged"].any()


@pytest.mark.long
def test_gaussian_states_are_filtered():
    def model(y):
        offset = mean()

        def step(last, value):
            level = numpyro.sample("level", dist.Normal(0.5 * last))
            numpyro.sample("obs", dist.Normal(level + offset, 0.3), obs=value)
            return level, None

        scan(step, 0.0, y)

    lower = np.tril(0.5 ** np.subtract.outer(np.arange(N), np.arange(N)))
    factor = np.linalg.cholesky(lower @ lower.T + 0.09 * np.eye(N))
    white, ones = np.linalg.solve(factor, np.stack([Y, np.ones(N)], 1)).T
    expected = each_given_others(white, np.outer(ones, ones) + np.eye(N)) - np.log(np.diag(factor))
    assert_scores(bq.fit(model, {"y": Y}, Exact()).loo(), expected, "one step ahead")


def two_outcomes(first, second):
    centre = mean()
    numpyro.sample("a", dist.Normal(centre), obs=first)
    numpyro.sample("b", dist.Normal(centre), obs=second)


@pytest.mark.long
def test_outcomes_of_the_same_rows_are_scored_jointly_or_by_name():
    posterior = bq.fit(two_outcomes, {"first": Y, "second": OTHER}, Exact())
    y, covariance = np.append(Y, OTHER), 1 + np.eye(2 * N)
    pairs = each_given_others(y, covariance, [[row, row + N] for row in range(N)])
    assert_scores(posterior.loo(), pairs, "leave-one-out, jointly by row")
    assert_scores(posterior.loo(target="b"), each_given_others(y, covariance)[N:], "leave-one-out")
    assert {"a: mean", "b: mean"} <= set(posterior.check_predictions().index)
    assert posterior.predict(target="b").mean.shape == (N,)


def test_outcomes_of_different_lengths_are_scored_by_site():
    scores = bq.fit(two_outcomes, {"first": Y, "second": OTHER[:5]}, Exact()).loo()
    expected = each_given_others(np.append(Y, OTHER[:5]), 1 + np.eye(N + 5))
    assert_scores(scores, expected, "leave-one-out, by site")


def test_rows_split_between_sites_are_scored_in_their_order():
    def model(high, y):
        two_outcomes(y[high], y[~high])

    scores = bq.fit(model, {"high": X > 0, "y": Y}, Exact()).loo()
    assert_scores(scores, each_given_others(Y, 1 + np.eye(N)), "leave-one-out")
    np.testing.assert_array_equal(scores.observed, Y)


@pytest.mark.long
@pytest.mark.parametrize("total", [jnp.asarray, jnp.sum], ids=["by row", "summed"])
def test_censoring_by_a_mask_and_a_factor_is_scored_with_its_row(total):
    def model(event, y=None):
        rate = numpyro.sample("rate", dist.Gamma(2, 2))
        numpyro.sample("obs", dist.Exponential(rate).mask(event), obs=y)
        numpyro.factor("survived", total(jnp.where(event, 0, -rate * y)))

    times = np.random.default_rng(1).exponential(size=60)
    data = {"event": times < 0.7, "y": np.minimum(times, 0.7)}
    event, y = data.values()
    shape, rate = 2 + event.sum() - event, 2 + y.sum() - y
    expected = shape * np.log(rate / (rate + y)) + event * np.log(shape / (rate + y))
    posterior = bq.fit(model, data, "laplace")
    np.testing.assert_allclose(posterior.loo().pointwise, expected, atol=0.02)
    exported = posterior.to_arviz()["log_likelihood"]["obs"].values[0]
    np.testing.assert_allclose(
        exported[0], stats.expon.logpdf(0) + event * np.log(r := posterior.draws["rate"][0]) - r * y
    )
    fitted = posterior.predict(data).log_prob(posterior.observed(data))
    np.testing.assert_allclose(fitted, logsumexp(exported, axis=0) - np.log(len(exported)))
    folds = bq.cross_validate(model, data, "laplace", folds=5)
    assert np.ma.count(folds.pointwise) == 60
    assert folds.elpd == pytest.approx(expected.sum(), abs=1.5)
    assert not posterior.check_predictions()["flagged"].any()


def test_a_scale_of_zero_is_a_mask():
    def model(is_first, y):
        centre = mean()
        for name, rows, sd in (("a", is_first, 1), ("b", ~is_first, 2)):
            with numpyro.handlers.scale(scale=rows * 1.0):
                numpyro.sample(name, dist.Normal(centre, sd), obs=y)

    scores = bq.fit(model, {"is_first": X > 0, "y": Y}, Exact()).loo()
    expected = each_given_others(Y, 1 + np.diag(np.where(X > 0, 1, 4)))
    assert_scores(scores, expected, "leave-one-out, jointly by row")


@pytest.mark.long
def test_cross_validation_reaches_an_outlier_by_refitting():
    def model(x, y=None):
        numpyro.sample("obs", dist.Normal(x * numpyro.sample("b", dist.Normal(0, 5))), obs=y)

    x, y = np.append(X, 7), np.append(X + Y, -5)
    scores = bq.cross_validate(model, {"x": x, "y": y}, Exact(), folds=N + 1)
    expected = each_given_others(y, 25 * np.outer(x, x) + np.eye(N + 1))
    assert scores.reliable.all()
    np.testing.assert_allclose(scores.pointwise, expected, atol=0.2)


@pytest.mark.long
def test_a_field_is_cross_validated_in_place():
    ring = np.roll(np.eye(N), 1, 0) + np.roll(np.eye(N), -1, 0)

    def model(y):
        numpyro.sample(
            "obs", dist.Normal(numpyro.sample("a", dist.CAR(0.0, 0.9, 2.0, ring))), obs=y
        )

    expected = each_given_others(Y, np.linalg.inv(2 * (2 * np.eye(N) - 0.9 * ring)) + np.eye(N))
    scores = bq.cross_validate(model, {"y": Y}, Exact(), folds=N)
    np.testing.assert_allclose(scores.pointwise, expected, atol=0.1)


def test_a_fixed_prior_on_groups_is_one_that_matters():
    def model(g, y=None):
        a = numpyro.sample("a", dist.Normal(0, 100))
        with numpyro.plate("groups", 3):
            b = numpyro.sample("b", dist.Normal())
        numpyro.sample("obs", dist.Normal(a + b[g], 3), obs=y)

    g = np.arange(18) % 3
    table = bq.fit(model, {"g": g, "y": np.array([10, -8, 12.0])[g]}, Exact()).sensitivity()
    assert table.loc[["b[0]", "b[1]", "b[2]"], "flagged"].all()
