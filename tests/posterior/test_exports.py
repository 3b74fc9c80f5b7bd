"""What `to_arviz` and `save` hold is what the fit found."""

from dataclasses import dataclass

import arviz_stats
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq

RNG = np.random.default_rng(0)
Y = RNG.normal(size=50)
SETTINGS = {"noise": 1.0}


@dataclass(frozen=True)
class Given(bq.Method):
    """Independent draws of one parameter, in two batches."""

    def run(self, problem, key):
        return bq.Approximation(np.random.default_rng(key).normal(0, 0.15, (2, 250, 1)))


def test_rows_keep_their_numbers_and_their_unscaled_likelihoods():
    def model(y, seen):
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.handlers.scale(scale=0.5):
            numpyro.sample("obs", dist.Normal(mean).mask(seen), obs=y)

    y = np.where(np.arange(50) == 40, 9.0, Y)
    posterior = bq.fit(model, {"y": y, "seen": np.arange(50) >= 10}, Given())
    tree = posterior.to_arviz()
    assert arviz_stats.loo(tree, pointwise=True).elpd_i.idxmin() == 40
    assert tree["observed_data"]["obs"].idxmax() == 40
    expected = stats.norm(posterior.draws["mean"][:, None]).logpdf(y[10:])
    np.testing.assert_allclose(tree["log_likelihood"]["obs"], expected[None])


@pytest.mark.slow
def test_a_censored_row_is_scored_by_its_tail():
    def model(y, over):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("obs", dist.RightCensoredDistribution(dist.Normal(mean), over), obs=y)

    posterior = bq.fit(model, {"y": Y.clip(max=0.5), "over": Y > 0.5}, Given())
    normal = stats.norm(posterior.draws["mean"][:, None])
    expected = np.where(Y > 0.5, normal.logsf(0.5), normal.logpdf(Y))
    np.testing.assert_allclose(posterior.to_arviz()["log_likelihood"]["obs"][0], expected)


@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_a_fit_outlives_a_change_in_a_global(dtype, tmp_path, monkeypatch):
    def model(y):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("obs", dist.Normal(mean, SETTINGS["noise"]), obs=y)

    posterior, path = bq.fit(model, {"y": Y}, Given(), dtype=dtype), tmp_path / "fit.nc"
    with monkeypatch.context() as patch:
        patch.setitem(SETTINGS, "noise", 3.0)
        with pytest.warns(bq.InferenceWarning, match="changed since the fit"):
            tree = posterior.to_arviz()
        with pytest.warns(bq.InferenceWarning, match="changed since the fit"):
            posterior.save(path)
        with pytest.raises(bq.DataError, match="not the model that was fitted"):
            bq.load(path, model)
    assert "log_likelihood" not in tree
    np.testing.assert_array_equal(tree["posterior"]["mean"][0], posterior.draws["mean"])
    restored = bq.load(path, model).to_arviz()["log_likelihood"]["obs"][0]
    expected = stats.norm(posterior.draws["mean"][:, None]).logpdf(Y)
    np.testing.assert_allclose(restored, expected, rtol=1e-5)


def test_every_log_likelihood_has_its_replicate(monkeypatch):
    def model(y):
        numpyro.sample("obs", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)

    posterior = bq.fit(model, {"y": Y}, Given())
    monkeypatch.setattr("bayesuq._posterior.arviz._MAX_SIMULATED", 100 * len(Y))
    # Each value is a share of 500 draws, so its standard error is at most 0.023.
    pit = arviz_stats.loo_pit(posterior.to_arviz())["obs"]
    np.testing.assert_allclose(pit, stats.norm.cdf(Y), atol=0.09)
    monkeypatch.setattr("bayesuq._posterior.arviz.MAX_VALUES", 400 * len(Y))
    tree = posterior.to_arviz()
    assert "log_likelihood" not in tree
    assert tree["posterior_predictive"].sizes["draw"] <= 100
