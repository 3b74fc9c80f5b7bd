"""Every row counts, in its place and under its label."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bayesuq as bq
from tests.series.fixed import Fixed, fixed

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 12))
CAP = 100.0


def line(x, y=None):
    numpyro.sample("obs", dist.Normal(numpyro.sample("b", dist.Normal(0, 5)) * x), obs=y)


def grouped(g, y=None):
    with numpyro.plate("groups", 3):
        b = numpyro.sample("b", dist.Normal())
    numpyro.sample("obs", dist.Normal(b[g]), obs=y)


def test_pandas_objects_with_other_indexes_are_refused_and_the_remedy_works():
    x, y = pd.Series(X), pd.Series(Y).sort_values()
    posterior = fixed(line, {"x": x, "y": y.reindex(x.index)}, b=1.0)
    np.testing.assert_allclose(posterior.observed(), Y)
    for attempt in (
        lambda: bq.fit(line, {"x": x, "y": y}),
        lambda: posterior.observed({"x": x, "y": y}),
        lambda: bq.fit(line, pd.DataFrame({"x": X, "y": Y}), weights=y.abs()),
        lambda: bq.cross_validate(line, pd.DataFrame({"x": X, "y": Y}), groups=y > 0),
    ):
        with pytest.raises(bq.DataError, match="different pandas indexes"):
            attempt()


def test_numbers_are_not_taken_for_the_codes_of_labels_that_look_like_numbers():
    posterior = fixed(grouped, {"g": list("123") * 4, "y": Y}, b=[1.0, 2.0, 3.0])
    np.testing.assert_allclose(posterior.predict({"g": ["1", "2"]}).mean, [1, 2])
    with pytest.raises(bq.DataError, match="labels or their codes"):
        posterior.predict({"g": [1, 2]})


@pytest.mark.parametrize(
    "g",
    [
        pd.cut(np.arange(12) % 3, [-1, 0, 1, 2]),
        pd.Categorical([0.5, 1.5, 2.5] * 4),
        pd.Categorical(np.array([5, 6, 7] * 4, np.uint8)),
    ],
)
def test_any_categorical_labels_its_groups(g):
    posterior = fixed(grouped, {"g": g, "y": Y}, b=[1.0, 2.0, 3.0])
    np.testing.assert_allclose(posterior.predict({"g": g[[2, 1]]}).mean, [3, 2])


@pytest.mark.long
@pytest.mark.parametrize("minimum", [jnp.minimum, np.minimum])
def test_an_edit_that_no_training_row_shows_is_refused(minimum, monkeypatch, tmp_path):
    def capped(x, y=None):
        line(minimum(x, CAP), y)

    posterior = fixed(capped, {"x": X, "y": Y}, b=2.0)
    posterior.save(tmp_path / "fit.nc")
    assert bq.load(tmp_path / "fit.nc", capped).predict({"x": [20.0]}).mean == 40
    monkeypatch.setitem(capped.__globals__, "CAP", 6.0)
    with pytest.raises(bq.DataError, match="changed since the fit"):
        posterior.predict({"x": [20.0]})
    with pytest.raises(bq.DataError, match="not the model that was fitted"):
        bq.load(tmp_path / "fit.nc", capped)


@pytest.mark.long
def test_a_panel_keeps_the_series_that_it_has():
    y = RNG.normal(size=(16, 3)) * np.arange(16)[:, None]
    y[9:15, 0] = np.nan

    def masked(y):
        a = numpyro.sample("a", dist.Normal())
        numpyro.sample("obs", dist.Normal(a + 0 * jnp.arange(len(y))[:, None]), obs=y)

    table = bq.backtest(masked, {"y": y}, Fixed(), start=8).table
    assert table.loc[1, "origins"] == 8
    assert table.loc[1, "rmse"] == pytest.approx(np.sqrt(np.nanmean(y[8:] ** 2)))
    assert table.loc[1, "nll"] == pytest.approx(-np.nansum(stats.norm.logpdf(y[8:])) / 8)


@pytest.mark.long
@pytest.mark.parametrize("arange", [jnp.arange, np.arange])
def test_a_window_keeps_its_clock(arange):
    def model(y):
        weekend = numpyro.sample("weekend", dist.Normal(0, 1e3))
        numpyro.sample("obs", dist.Normal(weekend * (arange(len(y)) % 7 >= 5)), obs=y)

    is_weekend = np.arange(30) % 7 >= 5
    y = is_weekend * np.arange(30.0)
    result = bq.backtest(model, {"y": y}, "map", start=24, window=7)
    expected = [abs(y[t] - is_weekend[t] * y[t - 7 : t].sum() / 2) for t in range(24, 30)]
    np.testing.assert_allclose(result.forecasts["rmse"], expected, atol=1e-3)


def test_a_weight_reaches_its_rows_factor():
    def censored(event, y=None, total=jnp.asarray):
        rate = jnp.exp(numpyro.sample("log_rate", dist.Normal()))
        numpyro.sample("obs", dist.Exponential(rate).mask(event), obs=y)
        numpyro.factor("survived", total(jnp.where(event, 0, -rate * y)))

    data, weights = {"event": X > 0, "y": np.abs(Y)}, np.arange(12) % 3
    value = bq.Problem(censored, data, weights=weights).value_and_grad([1.0])[0]
    assert value == pytest.approx(stats.norm.logpdf(1) + weights @ ((X > 0) - np.e * np.abs(Y)))
    with pytest.raises(bq.UnsupportedModelError, match="'survived'"):
        bq.Problem(censored, data | {"total": jnp.sum}, weights=weights)


def test_a_new_group_is_not_lost_in_a_one_hot():
    def model(g, count, y=None):
        b = numpyro.sample("b", dist.Normal(5).expand([count]))
        numpyro.sample("obs", dist.Normal(jax.nn.one_hot(g, count) @ b), obs=y)

    posterior = fixed(model, {"g": np.arange(12) % 3, "count": 3, "y": Y})
    with pytest.raises(bq.DataError, match="turns into zeros"):
        posterior.predict({"g": [3]})
    assert posterior.predict({"g": [3], "count": 4}).mean == pytest.approx(5, abs=0.1)
