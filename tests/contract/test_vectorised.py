"""The path that a GPU takes, run on the CPU."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq
from bayesuq._methods.sampling import chains
from bayesuq._model.source import Batch
from bayesuq._runtime import programs as compiling
from bayesuq._runtime import threads

X = np.linspace(-2, 2, 60)
DATA = {"x": X, "y": np.sin(2 * X) + 0.1 * np.random.default_rng(0).normal(size=60)}


def line(x, y=None):
    numpyro.sample("obs", dist.Normal(numpyro.sample("b", dist.Normal()) * x, 1), obs=y)


def network(x, y=None):
    w1, b1, w2 = (
        numpyro.sample(name, dist.Normal(0, 2).expand([8])) for name in ("w1", "b1", "w2")
    )
    numpyro.sample("obs", dist.Normal(jnp.tanh(x[:, None] * w1 + b1) @ w2, 0.1), obs=y)


@pytest.fixture
def widths(monkeypatch):
    """Switches the path on, and collects how many members each vectorised call had."""
    seen, call = [], compiling.Program.map

    def spy(program, *arguments, **options):
        results = call(program, *arguments, **options)
        first = jax.tree.leaves(results)[0]
        assert isinstance(first, jax.Array) == threads.is_vectorising()
        seen.append(len(first))
        return results

    monkeypatch.setenv("BAYESUQ_VECTORISE", "1")
    monkeypatch.setattr(compiling.Program, "map", spy)
    return seen


def fit(model, method, **options):
    with warnings.catch_warnings(action="ignore", category=bq.InferenceWarning):
        return bq.fit(model, DATA, method, **options)


@pytest.mark.long
@pytest.mark.parametrize(
    "method",
    ["nuts", *(pytest.param(m, marks=pytest.mark.slow) for m in ("hmc", "mclmc", "sghmc"))],
)
def test_vectorised_chains_give_the_exact_posterior(widths, method):
    posterior = fit(line, method)
    precision = 1 + X @ X
    exact = stats.norm(X @ DATA["y"] / precision, precision**-0.5)
    assert set(widths) == {4}
    assert posterior.draws["b"].dtype == np.float64
    assert posterior.diagnostics.verdict == "ok"
    assert stats.kstest(posterior.draws["b"], exact.cdf).statistic < 0.05


@pytest.mark.long
def test_vectorised_members_are_those_trained_on_threads(widths, monkeypatch):
    method = bq.DeepEnsemble(num_members=3, num_steps=200)
    together = fit(network, method).draws["w2"]
    assert set(widths) == {3}
    assert together.dtype == np.float32
    monkeypatch.setenv("BAYESUQ_VECTORISE", "0")
    assert together == pytest.approx(fit(network, method, dtype="float32").draws["w2"], abs=0.01)


@pytest.mark.slow
def test_vectorised_network_chains_predict_well_and_ignore_the_clock(widths, monkeypatch):
    method = bq.MCLMC(num_chains=3, num_warmup=1000, num_draws=20)
    first = fit(network, method)
    assert np.abs(first.predict(DATA).mean - np.sin(2 * X)).mean() < 0.1
    monkeypatch.setattr(chains, "_CALL_SECONDS", 0)
    assert np.array_equal(first.draws["w2"], fit(network, method).draws["w2"])


@pytest.mark.parametrize("vectorise", ["0", "1"])
def test_a_program_maps_over_members_with_shared_data(monkeypatch, vectorise):
    def scale(member, data):
        return {"scaled": member["gain"] * data.weights}

    monkeypatch.setenv("BAYESUQ_VECTORISE", vectorise)
    data, gains = Batch(None, np.arange(3.0)), np.arange(5.0)
    program = compiling.compile_cached(scale, scale, ({"gain": gains[0]}, data), gains.dtype)
    assert np.array_equal(program.map({"gain": gains}, data)["scaled"], np.outer(gains, range(3)))
