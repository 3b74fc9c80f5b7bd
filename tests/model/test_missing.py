"""Missing targets are left out, and missing inputs imputed."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayesuq as bq
from models import imputation
from tests.series.fixed import fixed

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
X = RNG.normal(size=30)
COUNTS = RNG.poisson(np.exp(1 + 0.5 * X)).astype(float)
GAP = np.arange(30) % 5 == 1
GAPPED = np.where(GAP, np.nan, COUNTS)


def counts(x, y=None, seen=None):
    rate = jnp.exp(1 + numpyro.sample("b", dist.Normal(0, 1)) * x)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Poisson(rate), obs=y, obs_mask=seen)


def scanned(x, y):
    b = numpyro.sample("b", dist.Normal(0, 1))

    def step(carry, row):
        numpyro.sample("obs", dist.Poisson(jnp.exp(1 + b * row[0])), obs=row[1])
        return carry, None

    scan(step, 0.0, (x, y))


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (counts, {"y": GAPPED}),
        (counts, {"y": COUNTS, "seen": ~GAP}),
        pytest.param(counts, {"y": GAPPED, "seen": ~GAP}, marks=slow),
        pytest.param(scanned, {"y": GAPPED}, marks=slow),
        (counts, {"y": np.where(np.arange(30) == 1, 9, GAPPED), "seen": np.arange(30) != 1}),
    ],
)
def test_missing_targets_add_nothing_to_the_density(model, data):
    value, gradient = bq.Problem(model, {"x": X, **data}).value_and_grad(np.array([0.4]))
    rate = np.exp(1 + 0.4 * X)
    expected = stats.poisson(rate).logpmf(COUNTS)[~GAP].sum() + stats.norm.logpdf(0.4)
    assert value == pytest.approx(expected)
    assert gradient == pytest.approx(((COUNTS - rate) * X)[~GAP].sum() - 0.4)


@slow
def test_missing_targets_are_noted_predicted_and_saved(tmp_path):
    data = {"x": X, "y": GAPPED}
    bq.fit(counts, data, "map").save(tmp_path / "fit.nc")
    posterior = bq.load(tmp_path / "fit.nc", counts)
    assert any("NaN in 6 of 30 rows" in note for note in posterior.diagnostics.notes)
    np.testing.assert_allclose(posterior.predict().mean, np.exp(1 + posterior.draws["b"] * X))
    np.testing.assert_array_equal(posterior.observed(data).mask, GAP)


@slow
@pytest.mark.parametrize("transform", [lambda y: 1.0 * (y > 2), lambda y: jnp.sqrt(y - 1) // 1])
def test_a_nan_that_is_lost_or_made_on_the_way_is_refused(transform):
    with pytest.raises(bq.DataError, match="'y' is nan in row 1"):
        bq.Problem(lambda x, y: counts(x, transform(y)), {"x": X, "y": GAPPED})


def test_new_targets_may_be_missing_where_none_were_in_training():
    posterior = fixed(counts, {"x": X, "y": COUNTS}, b=0.5)
    seen = posterior.observed({"x": X, "y": GAPPED})
    np.testing.assert_array_equal(seen.mask, GAP)
    expected = stats.poisson(np.exp(1 + 0.5 * X)).logpmf(COUNTS)[~GAP]
    np.testing.assert_allclose(posterior.predict({"x": X}).log_prob(seen).compressed(), expected)


@slow
@pytest.mark.parametrize(
    ("transform", "row"), [(lambda y: 1.0 * (y > 2), 1), (lambda y: jnp.sqrt(y) // 1, 0)]
)
def test_a_new_nan_that_is_lost_or_made_on_the_way_is_refused(transform, row):
    posterior = fixed(lambda x, y: counts(x, transform(y)), {"x": X, "y": COUNTS}, b=0.5)
    with pytest.raises(bq.DataError, match=f"'y' is nan in row {row}"):
        posterior.observed({"x": X[:2], "y": [-1.0, np.nan]})


def imputes(x, y=None):
    centre = numpyro.sample("centre", dist.Normal(0, 2))
    with numpyro.plate("rows", len(x)):
        x = numpyro.sample("x", dist.Normal(centre, 3), obs=x, obs_mask=~jnp.isnan(x))
        numpyro.sample("obs", dist.Normal(2 * x, 1), obs=y)


@slow
def test_obs_mask_imputes_an_input():
    x, y = np.where(GAP, np.nan, X), 2 * X
    posterior = bq.fit(imputes, {"x": x, "y": y}, "laplace", seed=0)
    # With the missing inputs integrated out, their rows have y ~ N(2 centre, 37).
    precision = 1 / 4 + (~GAP).sum() / 9 + GAP.sum() * 4 / 37
    mean = (X[~GAP].sum() / 9 + 2 * y[GAP].sum() / 37) / precision
    assert posterior.draws["centre"].mean() == pytest.approx(mean, abs=0.1 * precision**-0.5)
    assert posterior.draws["centre"].std() == pytest.approx(precision**-0.5, rel=0.08)
    np.testing.assert_allclose(posterior.draws["x"].mean(axis=0), X, atol=0.12)
    predictive = posterior.predict({"x": [1.0, np.nan]})
    np.testing.assert_allclose(predictive.std, [1, np.sqrt(37 + 4 / precision)], rtol=0.03)


@slow
def test_inputs_imputed_by_hand_predict_with_and_without_gaps():
    data = {"x": np.where(GAP, np.nan, X), "y": 2 * X}
    posterior = fixed(imputation.model, data, centre=1.0, spread=np.log(3), b=2.0)
    predictive = posterior.predict({"x": [np.nan, 4.0]})
    np.testing.assert_allclose(predictive.mean, [2, 8], atol=0.5)
    np.testing.assert_allclose(predictive.std, [np.sqrt(37), 1], rtol=0.06)
    np.testing.assert_allclose(posterior.predict({"x": [4.0]}).mean, 8)


@slow
def test_an_imputed_input_is_not_drawn_from_a_placeholder_prior():
    def model(x, y=None):
        gaps = np.flatnonzero(np.isnan(x))
        imputed = numpyro.sample("imputed", dist.Normal().expand([len(gaps)]).mask(False))
        x = numpyro.sample("x", dist.Normal(5, 3), obs=jnp.asarray(x).at[gaps].set(imputed))
        numpyro.sample("obs", dist.Normal(x, 1), obs=y)

    with pytest.raises(bq.UnsupportedModelError, match="site 'x' says"):
        fixed(model, {"x": np.where(GAP, np.nan, X), "y": X}).predict({"x": [np.nan]})
