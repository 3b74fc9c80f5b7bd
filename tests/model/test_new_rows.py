"""New rows at given parameter values, where the right prediction has a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bayesuq as bq
from bayesuq._analysis.minibatches import row_coupling
from tests.binding import bind_model
from tests.series.fixed import Fixed, fixed

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
X, Y = RNG.normal(10, 2, (2, 32))
GROUP = np.arange(32) % 4


def line(x, y=None):
    numpyro.sample("obs", dist.Normal(numpyro.sample("b", dist.Normal(0, 1)) * x, 1), obs=y)


def through(function):
    return lambda x, y=None: line(function(x), y)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x - x.mean()) / x.std(), lambda x: (x - X.mean()) / X.std()),
        pytest.param(jax.nn.standardize, lambda x: (x - X.mean()) / X.std(), marks=slow),
        pytest.param(lambda x: x / x.max() / len(x), lambda x: x / X.max() / 32, marks=slow),
        pytest.param(lambda x: x - jnp.median(x), lambda x: x - np.median(X), marks=slow),
        pytest.param(
            lambda x: jnp.abs(x[:, None] - jnp.linspace(x.min(), x.max(), 5)).sum(1),
            lambda x: np.abs(x[:, None] - np.linspace(X.min(), X.max(), 5)).sum(1),
            marks=slow,
        ),
    ],
)
def test_statistics_keep_their_training_values(function, expected):
    posterior = fixed(through(function), {"x": X, "y": Y}, b=2.0)
    # Chunks hold 32 rows, as the training data does.
    new = np.array([-5.0, 10, 40])
    np.testing.assert_allclose(posterior.predict({"x": new}).mean, 2 * expected(new), rtol=1e-5)


@slow
def test_a_missing_input_gets_the_training_mean():
    filled = through(lambda x: jnp.where(jnp.isnan(x), jnp.nanmean(x), x))
    posterior = fixed(filled, {"x": np.append(np.nan, X[1:]), "y": Y}, b=1.0)
    np.testing.assert_allclose(posterior.predict({"x": [np.nan, 5]}).mean, [X[1:].mean(), 5])


@slow
def test_a_standardised_target_is_observed_in_the_training_units():
    posterior = fixed(lambda x, y: line(x, (y - y.mean()) / y.std()), {"x": X, "y": Y}, b=1.0)
    new = {"x": [1.0, 2.0], "y": [0.0, 30.0]}
    np.testing.assert_allclose(posterior.observed(new), (new["y"] - Y.mean()) / Y.std())
    np.testing.assert_allclose(posterior.predict(new).mean, new["x"])


def callback(function):
    return lambda x: jax.pure_callback(function, x, x)


@slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.where(np.asarray(x) > 99, x.mean(), x),
        lambda x: np.asarray(x) / np.max(x),
        lambda x: np.cumsum(np.asarray(x)),
        callback(lambda x: np.where(x > 99, np.mean(x), x)),
    ],
)
def test_untraced_code_is_checked_on_the_rows_at_hand(function):
    posterior = fixed(through(function), {"x": X, "y": Y}, b=1.0)
    with pytest.raises(bq.UnsupportedModelError, match="couples its rows"):
        posterior.predict({"x": [100.0, 5]})


@slow
@pytest.mark.parametrize("function", [np.sqrt, callback(np.sqrt)])
def test_untraced_code_predicts_more_rows_than_a_chunk_holds(function):
    new = np.linspace(1, 9, 300)
    predictive = fixed(through(function), {"x": X, "y": Y}, b=1.0).predict({"x": new})
    np.testing.assert_allclose(predictive.mean, np.sqrt(new))


@slow
def test_untraced_code_cannot_read_the_target():
    posterior = fixed(lambda x, y: line(x + np.asarray(y), y), {"x": X, "y": Y}, b=1.0)
    with pytest.raises(bq.UnsupportedModelError, match="couples its rows"):
        posterior.predict({"x": [1.0]})
    with pytest.raises(bq.UnsupportedModelError, match="its own outcome"):
        posterior.forecast({"x": [1.0]})


@slow
def test_a_branch_on_the_number_of_rows_is_found_by_trial():
    bound = bind_model(through(lambda x: x if len(x) > 9 else 2 * x), {"x": X, "y": Y})
    assert "scores a row differently" in row_coupling(bound).reason


def grouped(group, J, u, scale=1, y=None):
    with numpyro.plate("groups", J):
        a = numpyro.sample("a", dist.Normal(0, scale))
    numpyro.sample("obs", dist.Normal(a[group] + u[group], 1), obs=y)


def test_settings_and_group_covariates_are_not_taken_for_rows():
    u = np.arange(4.0)
    posterior = fixed(grouped, {"group": GROUP, "J": 4, "u": u, "scale": 32, "y": Y}, a=u)
    new = posterior.predict({"group": [4], "J": 5, "u": np.arange(5.0)})
    assert new.std == pytest.approx(32, rel=0.06)
    with pytest.raises(bq.DataError, match=r"'u'.*rows="):
        posterior.predict({"group": [3, 2, 1, 0], "u": u[::-1]})


@slow
def test_as_many_groups_as_rows_may_still_grow():
    data = {"group": np.arange(4)[::-1], "J": 4, "u": np.zeros(4), "y": Y[:4]}
    new = fixed(grouped, data, a=X[:4]).predict({"group": np.arange(5), "J": 5, "u": np.zeros(5)})
    np.testing.assert_allclose(new.mean, [*X[:4], 0], atol=0.1)


@slow
def test_a_linearised_prediction_keeps_the_statistics_too():
    def model(x, y=None):
        b = numpyro.sample("b", dist.Normal(0, 1))
        numpyro.sample("obs", dist.Normal(b**2 * (x - x.mean()), 1), obs=y)

    linearised = Fixed([3.0], anchors=np.ones((1, 1)))
    predictive = bq.fit(model, {"x": X, "y": Y}, linearised).predict({"x": [0.0]})
    assert predictive.mean == pytest.approx(-5 * X.mean())


@slow
def test_a_count_that_is_also_a_value_must_be_declared():
    def model(x, N, y=None):
        line(x / N, y)

    data, new = {"x": X, "N": 32, "y": Y}, {"x": [64.0, 0], "N": 2}
    with pytest.raises(bq.DataError, match=r"'N'.*rows="):
        fixed(model, data, b=1.0).predict(new)
    for rows, mean in ((["x", "N"], 2), (["x"], 32)):
        np.testing.assert_allclose(fixed(model, data, rows, b=1.0).predict(new).mean, [mean, 0])


@slow
def test_a_statistic_by_group_serves_known_groups_only():
    def within(group, J, x, y=None):
        totals = jax.ops.segment_sum(x, group, J)
        a = numpyro.sample("a", dist.Normal(0, 1).expand([J]))
        numpyro.sample("obs", dist.Normal(a[group] + x - totals[group], 1), obs=y)

    posterior = fixed(within, {"group": GROUP, "J": 4, "x": X, "y": Y}, a=np.zeros(4))
    assert posterior.predict({"group": [1], "x": [0.0]}).mean == pytest.approx(-X[1::4].sum())
    with pytest.raises(bq.UnsupportedModelError, match="no training rows"):
        posterior.predict({"group": [4], "J": 5, "x": [0.0]})


@pytest.mark.parametrize("fit", [{"exposure": 1}, pytest.param({}, marks=slow)])
def test_a_number_may_become_one_per_row(fit):
    def counts(x, y=None, exposure=1):
        b = numpyro.sample("b", dist.Normal(0, 1))
        numpyro.sample("obs", dist.Poisson(exposure * jnp.exp(b * x)), obs=y)

    posterior = fixed(counts, {"x": X / 10, "y": GROUP, **fit}, b=1.0)
    predictive = posterior.predict({"x": [0, 1], "exposure": [0.5, 10]})
    np.testing.assert_allclose(predictive.mean, [0.5, 10 * np.e])


def measured_by_factor(x, y=None):
    z = numpyro.sample("z", dist.Normal(0, 1).expand([len(x)]))
    numpyro.factor("measured", dist.Normal(z, 0.3).log_prob(x).sum())
    numpyro.sample("obs", dist.Normal(z, 0.3), obs=y)


def truncated(x, y=None):
    normal = dist.Normal(numpyro.sample("b", dist.Normal(0, 1)), 1)
    numpyro.factor("truncation", -len(x) * jnp.log1p(-normal.cdf(0)))
    numpyro.sample("obs", normal, obs=y)


@pytest.mark.parametrize("model", [measured_by_factor, truncated])
def test_a_factor_of_the_rows_is_not_ignored(model):
    with pytest.raises(bq.UnsupportedModelError, match="TruncatedNormal"):
        fixed(model, {"x": X, "y": Y}).predict({"x": [1.0]})


@slow
def test_factors_for_priors_and_censoring_leave_predictions_alone():
    def model(censored, y=None):
        rate = numpyro.sample("rate", dist.Exponential(1))
        numpyro.factor("prior", -(rate**2))
        numpyro.sample("obs", dist.Exponential(rate).mask(censored == 0), obs=y)
        numpyro.factor("survival", -rate * (censored * y).sum())

    posterior = fixed(model, {"censored": GROUP // 3, "y": Y}, rate=np.log(0.5))
    np.testing.assert_allclose(posterior.predict({"censored": [0, 1]}).mean, 2)


@slow
def test_a_measurement_of_a_new_group_is_not_ignored():
    def model(group, measured, other, y=None):
        z = numpyro.sample("z", dist.Normal(0, 1).expand([len(measured)]))
        numpyro.sample("measurement", dist.Normal(z, 0.2).mask(~jnp.isnan(measured)), obs=measured)
        numpyro.sample("survey", dist.Normal(z[:3], 1), obs=other)
        numpyro.sample("obs", dist.Normal(2 * z[group], 0.5), obs=y)

    posterior = fixed(model, {"group": GROUP, "measured": [*X[:3], np.nan], "other": X[:3], "y": Y})
    with pytest.raises(bq.UnsupportedModelError, match="'measurement'"):
        posterior.predict({"group": [4], "measured": [*X[:3], np.nan, 2]})
    with pytest.raises(bq.DataError, match="'measured'"):
        posterior.predict({"group": [0], "measured": X[4:8]})
    unmeasured = posterior.predict({"group": [4], "measured": [*X[:3], np.nan, np.nan]})
    assert unmeasured.cdf(1.0) == pytest.approx(stats.norm(0, np.hypot(2, 0.5)).cdf(1), abs=0.03)


@slow
@pytest.mark.parametrize(
    "family", [dist.NegativeBinomial2, lambda m, c: dist.GammaPoisson(c, c / m)]
)
def test_a_row_with_no_exposure_is_named(family):
    def counts(exposure, y=None):
        rate = numpyro.sample("rate", dist.Exponential(1))
        numpyro.sample("obs", family(exposure * rate, 2.0), obs=y)

    with pytest.raises(bq.DataError, match="in row 2"):
        bq.Problem(counts, {"exposure": [1.0, 2, 0, 1], "y": [1, 3, 0, 0]})


@slow
@pytest.mark.parametrize("kind", [int, float])
def test_counts_too_large_for_float32_blame_the_precision(kind):
    def shares(total, y=None):
        numpyro.sample("obs", dist.Binomial(total, numpyro.sample("p", dist.Uniform())), obs=y)

    data = {"total": np.full(3, 3e9).astype(kind), "y": np.full(3, 1e9).astype(kind)}
    with pytest.raises(bq.DataError, match="precision of float32"):
        bq.Problem(shares, data, dtype="float32")


@slow
def test_a_table_that_is_read_by_column():
    def model(table):
        a = numpyro.sample("a", dist.Normal(0, 1).expand([4]))
        x = jnp.asarray(table["x"].to_numpy())
        mean = a[table["group"].to_numpy()] + a[table["kind"].cat.codes.to_numpy()] + x - x.mean()
        numpyro.sample("obs", dist.Normal(mean, 1), obs=np.log(table["y"].to_numpy()))

    kinds = pd.Categorical(["u", "v"] * 16)
    train = pd.DataFrame({"note": "text", "x": X, "group": GROUP, "kind": kinds, "y": Y})
    posterior = fixed(model, {"table": train}, a=np.arange(4.0))
    new = pd.DataFrame({"x": [0.0, 1], "group": [3, 0], "kind": ["v", "v"], "y": [1.0, np.e]})
    for table in (new, new.drop(columns="y")):
        np.testing.assert_allclose(posterior.predict({"table": table}).mean, [4, 2] - X.mean())
    np.testing.assert_allclose(posterior.observed({"table": new}), [0, 1])
    with pytest.raises(bq.UnsupportedModelError, match="'kind'"):
        posterior.predict({"table": new.assign(kind="w")})
    with pytest.raises(bq.DataError, match="is 4 in row 0"):
        posterior.predict({"table": new.assign(group=4)})
