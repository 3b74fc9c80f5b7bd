"""MCLMC against closed forms and reference draws. Networks are in test_mlp.py."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq
from bayesuq._methods.sampling import chains
from benchmarks.posteriors import against_reference, load

quiet = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(50), RNG.normal(2000, 10, 50), RNG.normal(0, 1e-3, 50)])
DATA = {"x": X, "y": X @ [5, 0.1, 300] + RNG.normal(size=50)}
SHORT = bq.MCLMC(num_chains=3, num_warmup=200, num_draws=20, num_steps=130)


def line(x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 1000).expand([3]))
    numpyro.sample("obs", dist.Normal(x @ beta, 1), obs=y)


def checks(posterior):
    return {check.name: check for check in posterior.diagnostics.checks}


@pytest.mark.long
@pytest.mark.parametrize("temperature", [1, 0.1])
def test_an_unscaled_regression_matches_its_closed_form(temperature):
    precision = X.T @ X + np.eye(3) / 1000**2
    mean = np.linalg.solve(precision, X.T @ DATA["y"])
    posterior = bq.fit(line, DATA, bq.MCLMC(temperature=temperature))
    white = (posterior.draws["beta"] - mean) @ np.linalg.cholesky(precision / temperature)
    assert posterior.diagnostics.verdict == "ok"
    # Four standard errors at an effective sample size of 2,000.
    np.testing.assert_allclose(white.mean(axis=0), 0, atol=0.09)
    np.testing.assert_allclose(np.cov(white.T), np.eye(3), atol=0.13)


@quiet
def test_counts_are_kept_and_the_clock_changes_no_draw(monkeypatch):
    posterior = bq.fit(line, DATA, SHORT)
    assert posterior.draws["beta"].shape == (60, 3)
    assert posterior.info["num_steps"] == 140
    monkeypatch.setattr(chains, "_CALL_SECONDS", 0)
    np.testing.assert_array_equal(bq.fit(line, DATA, SHORT).draws["beta"], posterior.draws["beta"])


@quiet
@pytest.mark.parametrize("num_warmup", [0, 1, 20])
def test_the_shortest_runs_work_and_are_not_trusted(num_warmup):
    method = bq.MCLMC(num_chains=1, num_warmup=num_warmup, num_draws=2, num_steps=1)
    posterior = bq.fit(line, DATA, method)
    assert np.isfinite(posterior.draws["beta"]).all()
    assert posterior.diagnostics.verdict == "bad"


def test_one_skewed_dimension():
    posterior = bq.fit(lambda: numpyro.sample("a", dist.Gamma(3, 1)), {}, "mclmc")
    assert posterior.diagnostics.verdict == "ok"
    assert stats.kstest(posterior.draws["a"], stats.gamma(3).cdf).statistic < 0.04


@pytest.mark.slow
@quiet
@pytest.mark.parametrize(
    ("method", "check"), [("mclmc", "energy_error"), ("sghmc", "worst_temperature_error")]
)
def test_being_called_a_network_loosens_no_check_of_chains_that_mix(method, check):
    data = {"x": RNG.normal(size=(50, 3)), "y": RNG.normal(size=50)}
    found = checks(bq.fit(line, data, method, network=True))
    assert found[check].threshold <= {"mclmc": 5e-4, "sghmc": 0.6}[method]


def test_steps_into_an_undefined_region_are_undone_and_reported():
    def walled():
        a = numpyro.sample("a", dist.Normal(0, 1))
        numpyro.factor("wall", 0 * jnp.sqrt(a + 0.5))

    with pytest.warns(bq.InferenceWarning, match="undefined density"):
        posterior = bq.fit(walled, {}, bq.MCLMC(num_draws=400, num_steps=4000))
    truth = stats.truncnorm(-0.5, np.inf)
    assert posterior.draws["a"].min() > -0.5
    assert stats.kstest(posterior.draws["a"], truth.cdf).statistic < 0.08


@quiet
def test_chains_find_separate_modes_and_say_so():
    def mirrored():
        a = numpyro.sample("a", dist.Normal(0, 3))
        numpyro.sample("obs", dist.Normal(a**2, 0.1), obs=4.0)

    posterior = bq.fit(mirrored, {}, bq.MCLMC(num_chains=12, num_warmup=200, num_draws=50))
    assert set(np.round(posterior.draws["a"])) == {-2, 2}
    assert not checks(posterior)["r_hat"].passed


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"num_steps": 0}, {"num_chains": 1.5}])
def test_bad_settings_are_named(settings):
    with pytest.raises(bq.DataError, match=next(iter(settings))):
        bq.MCLMC(**settings)


@pytest.mark.slow
@quiet
def test_a_model_without_a_finite_mode_is_sampled_from_scattered_starts():
    def hierarchy(x, y=None):
        spread = numpyro.sample("spread", dist.HalfNormal(100))
        effect = numpyro.sample("effect", dist.Normal(0, spread).expand([len(x)]))
        numpyro.sample("obs", dist.Normal(effect * x, 1), obs=y)

    x = np.geomspace(0.1, 1000, 520)
    y = x * np.random.default_rng(0).normal(0, 50, 520)
    posterior = bq.fit(hierarchy, {"x": x, "y": y}, "mclmc")
    precision = x**2 + posterior.draws["spread"].mean() ** -2
    white = (posterior.draws["effect"] - x * y / precision) * np.sqrt(precision)
    assert np.abs(white.mean(axis=0)).max() < 0.2
    np.testing.assert_allclose(white.std(axis=0), 1, atol=0.15)


@pytest.mark.slow
def test_wells_agrees_with_nuts(shared_data):
    model, data = load("wells")
    ours, theirs = (bq.fit(model, data, method) for method in ("mclmc", "nuts"))
    assert ours.diagnostics.verdict == "ok"
    for site, draws in theirs.draws.items():
        spread = draws.std(axis=0)
        assert np.all(np.abs(ours.draws[site].mean(axis=0) - draws.mean(axis=0)) < 0.15 * spread)
        np.testing.assert_allclose(ours.draws[site].std(axis=0), spread, rtol=0.12)


@pytest.mark.slow
@quiet
@pytest.mark.parametrize("name", ["eight_schools", "earnings", "kilpisjarvi", "gp_pois_regr"])
def test_reference_posteriors(name, shared_data):
    errors, ratios = against_reference(name, bq.fit(*load(name), "mclmc").draws)
    assert errors.max() < 0.15
    np.testing.assert_allclose(ratios, 1, atol=0.12)
