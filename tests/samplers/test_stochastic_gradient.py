import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from sklearn.datasets import load_digits

import bayesuq as bq
from bayesuq._methods.sampling import chains
from benchmarks.posteriors import load

SAMPLERS = [bq.SGLD, bq.SGHMC, bq.CyclicalSGHMC]
lenient = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")


def normal():
    numpyro.sample("x", dist.Normal())


def regression(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 100).expand([2]).to_event(1))
    numpyro.sample("obs", dist.Normal(x @ b, 1.0), obs=y)


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(10_000), rng.normal(100, 15, 10_000)])
    return {"x": x, "y": x @ [1, 2] + rng.normal(size=10_000)}


def whitened(posterior, x, y):
    """Draws of `regression` that are standard normal if they are right."""
    precision = x.T @ x + np.eye(2) / 100**2
    mean = np.linalg.solve(precision, x.T @ y)
    return (posterior.draws["b"] - mean) @ np.linalg.cholesky(precision)


def failed(posterior):
    return {check.name for check in posterior.diagnostics.checks if not check.passed}


@pytest.mark.slow
def test_every_sampler_matches_nuts_on_unscaled_wells(shared_data):
    def coefficients(method):
        posterior = bq.fit(*load("wells"), method)
        assert posterior.diagnostics.verdict == "ok", method
        return np.column_stack([posterior.draws["alpha"], posterior.draws["beta"]])

    reference = coefficients("nuts")
    for method in "hmc", "sgld", "sghmc", "cyclical_sghmc":
        draws = (coefficients(method) - reference.mean(axis=0)) / reference.std(axis=0)
        assert np.abs(draws.mean(axis=0)).max() < 0.35, method
        assert np.abs(draws.std(axis=0) - 1).max() < 0.25, method


@pytest.mark.parametrize("method", SAMPLERS)
@pytest.mark.parametrize("temperature", [1.0, 0.1])
def test_the_integrator_adds_no_variance(method, temperature):
    settings = method(step_size=0.1, precondition=False, temperature=temperature, num_draws=5000)
    posterior = bq.fit(normal, {}, settings)
    assert posterior.draws["x"].var() == pytest.approx(temperature, rel=0.07)
    assert posterior.info["step_size"] == pytest.approx(0.1)


def test_temperature_applies_to_the_constrained_values():
    def gamma():
        numpyro.sample("x", dist.Gamma(3.0, 1.0))

    posterior = bq.fit(gamma, {}, bq.SGHMC(temperature=0.5))
    assert stats.kstest(posterior.draws["x"], stats.gamma(5, scale=0.5).cdf).statistic < 0.04


@pytest.mark.parametrize("method", SAMPLERS)
def test_small_batches_of_many_rows_give_the_exact_posterior(method, rows):
    posterior = bq.fit(regression, rows, method(batch_size=32))
    draws = whitened(posterior, **rows)
    assert posterior.diagnostics.verdict == "ok"
    assert np.abs(draws.mean(axis=0)).max() < 0.12
    assert draws.std(axis=0) == pytest.approx(1, abs=0.08)


def test_draws_that_mix_but_are_too_wide_are_bad(rows):
    with pytest.warns(bq.InferenceWarning, match="too wide"):
        posterior = bq.fit(regression, rows, bq.SGHMC(batch_size=32, step_size=1.0, friction=0.1))
    variance = whitened(posterior, **rows).var(axis=0).mean()
    check = next(c for c in posterior.diagnostics.checks if c.name == "temperature_error")
    assert 1 + check.value == pytest.approx(variance, rel=0.15)
    assert not failed(posterior) & {"r_hat", "ess_bulk"}


def test_draws_that_are_too_narrow_are_bad():
    with pytest.warns(bq.InferenceWarning, match="too narrow"):
        bq.fit(normal, {}, bq.SGLD(step_size=1e-6))


def test_an_unstable_step_is_bad():
    with pytest.warns(bq.InferenceWarning, match="Lower step_size"):
        posterior = bq.fit(normal, {}, bq.SGHMC(step_size=5.0))
    assert "divergences" in failed(posterior)


def shift(key, batch):
    return {**batch, "y": batch["y"] + 0.03 + 0.03 * jax.random.normal(key, batch["y"].shape)}


@pytest.mark.long
def test_augmentation_reaches_the_gradients(rows):
    posterior = bq.fit(regression, rows, bq.SGHMC(augment=shift))
    draws = whitened(posterior, rows["x"], rows["y"] + 0.03)
    assert np.abs(draws.mean(axis=0)).max() < 0.2
    assert draws.std(axis=0) == pytest.approx(1, abs=0.15)


@pytest.mark.slow
def test_coupled_rows_are_used_whole_and_never_sliced():
    def centring(x, y):
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("obs", dist.Normal(b * (x - x.mean())), obs=y)

    x = np.linspace(0, 1, 300)
    posterior = bq.fit(centring, {"x": x, "y": x}, "sgld")
    assert "all rows" in posterior.diagnostics.notes[-1]
    assert posterior.draws["b"].std() == pytest.approx((1 + 300 * x.var()) ** -0.5, rel=0.07)
    for setting in {"batch_size": 32}, {"augment": shift}:
        with pytest.raises(bq.UnsupportedModelError, match=next(iter(setting))):
            bq.fit(centring, {"x": x, "y": x}, bq.SGLD(**setting))


@lenient
def test_draws_do_not_depend_on_timing(monkeypatch):
    method = bq.SGLD(num_draws=10, num_steps=40, num_warmup=40, num_chains=2, step_size=0.5)
    first = bq.fit(normal, {}, method).draws["x"]
    monkeypatch.setattr(chains, "_CALL_SECONDS", 0)
    assert np.array_equal(first, bq.fit(normal, {}, method).draws["x"])


@lenient
@pytest.mark.parametrize("method", SAMPLERS)
@pytest.mark.parametrize("counts", [(0, 1, 1), (3, 50, 7), (40, 9, 100)])
def test_any_counts_give_that_many_distinct_draws(method, counts):
    warmup, draws, steps = counts
    settings = method(num_warmup=warmup, num_draws=draws, num_steps=steps, num_chains=1)
    posterior = bq.fit(normal, {}, settings)
    assert len(np.unique(posterior.draws["x"])) == draws
    assert posterior.diagnostics.verdict == "bad"


@pytest.mark.slow
@lenient
def test_a_hierarchy_without_a_mode_is_sampled(shared_data):
    posterior = bq.fit(*load("radon_centred"), "sghmc")
    assert posterior.draws["sigma_alpha"].mean() == pytest.approx(0.33, abs=0.02)


def network(x, y=None):
    def weights(name, *shape):
        return numpyro.sample(name, dist.Normal(0, 0.5).expand(shape).to_event(len(shape)))

    hidden = jnp.maximum(x @ weights("w1", 64, 16) + weights("b1", 16), 0)
    numpyro.sample("obs", dist.Categorical(logits=hidden @ weights("w2", 16, 10)), obs=y)


@lenient
@pytest.mark.slow
@pytest.mark.parametrize("method", [method() for method in SAMPLERS])
def test_a_network_learns_digits_and_keeps_the_prior_where_there_are_no_data(method):
    x, y = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [1300])
    posterior = bq.fit(network, {"x": x[train] / 16, "y": y[train]}, method, dtype="float32")
    predictive = posterior.predict({"x": x[test] / 16})
    assert np.mean(predictive.probs.argmax(axis=1) == y[test]) > 0.93
    assert -predictive.log_prob(y[test]).mean() < 0.3
    # The first pixel is blank in every image.
    assert posterior.draws["w1"][:, 0].std() == pytest.approx(0.5, rel=0.25)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("step_size", 0),
        ("friction", -1),
        ("temperature", np.inf),
        ("augment", "flip"),
        ("precondition", "no"),
        ("num_cycles", 0),
        ("num_chains", None),
        ("batch_size", 1.5),
    ],
)
def test_bad_settings_are_refused(setting, value):
    with pytest.raises(bq.DataError, match=setting):
        bq.CyclicalSGHMC(**{setting: value})
