"""What every method promises. A method joins this suite by being in the registry."""

import dataclasses
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from bayesuq._methods.registry import METHODS, resolve_method

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2))


def regression(x, y=None):
    w = numpyro.sample("layer/w", dist.Normal(0, 3).expand([2]).to_event(1))
    upper = numpyro.sample("upper", dist.Gamma(8, 2))
    noise = numpyro.sample("noise", dist.Uniform(0, upper))
    numpyro.sample("obs", dist.Normal(numpyro.deterministic("mean", x @ w), noise), obs=y)


def classification(x, y=None):
    w = numpyro.sample("layer/w", dist.Normal(0, 1).expand([2, 3]))
    share = numpyro.sample("share", dist.Dirichlet(jnp.full(3, 5.0)))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Categorical(logits=x @ w + jnp.log(share)), obs=y)


def counts(x, y=None):
    w = numpyro.sample("layer/w", dist.Normal(0, 1).expand([2]))
    numpyro.sample("obs", dist.Poisson(jnp.exp(1 + x @ w)), obs=y)


CLASSES = np.argmax(X @ [[1, -1, 0], [0, 0, 1]] + RNG.gumbel(size=(60, 3)), axis=1)
MODELS = {
    "continuous": (regression, {"x": X, "y": X @ [1, -2] + 0.5 * RNG.normal(size=60)}, "float64"),
    "categorical": (classification, {"x": X, "y": CLASSES}, "float32"),
    "count": (counts, {"x": X, "y": RNG.poisson(np.exp(1 + X @ [0.5, 0]))}, "float64"),
}
CASES = [
    pytest.param(
        (name, kind), id=f"{name}-{kind}", marks=[pytest.mark.slow] * (kind != "continuous")
    )
    for name in METHODS
    for kind in MODELS
    if name not in ("prior", "swag", "mc_dropout")  # tests/networks has those for networks only.
]


def global_settings():
    return (
        dict(jax.config.values),
        jnp.zeros(()).dtype,
        dict.copy(matplotlib.rcParams),
        np.geterr(),
        np.random.get_state()[1].tobytes(),  # noqa: NPY002
        dist.Distribution._validate_args,
    )


def run(name, kind, seed=0):
    model, data, dtype = MODELS[kind]
    method = resolve_method(name)
    small = {"num_draws": 100, "num_members": 8}
    fields = {field.name for field in dataclasses.fields(method)}
    method = dataclasses.replace(method, **{k: v for k, v in small.items() if k in fields})
    return bq.fit(model, data, method, seed=seed, dtype=dtype)


@pytest.mark.parametrize("case", CASES)
def test_contract(case, tmp_path):
    name, kind = case
    model, data, _ = MODELS[kind]
    settings = global_settings()
    posterior = run(name, kind)
    draws, predictive = posterior.draws, posterior.predict(data)

    (count,) = {len(values) for values in draws.values()}
    assert all(
        type(values) is np.ndarray and np.isfinite(values).all() for values in draws.values()
    )
    assert draws["layer/w"].shape == ((count, 2, 3) if kind == "categorical" else (count, 2))
    assert predictive.kind == kind
    assert predictive.sample(3).shape == (3, 60)
    log_prob = predictive.log_prob(posterior.observed(data))
    scores = posterior.to_arviz()["log_likelihood"]["obs"].values.reshape(count, 60)
    assert np.isfinite(log_prob).all()
    np.testing.assert_allclose(np.log(np.exp(scores).mean(axis=0)), log_prob, atol=1e-4)
    assert predictive.region(0.9).contains(data["y"]).mean() > 0.75
    if kind == "continuous":
        assert ((draws["noise"] > 0) & (draws["noise"] <= draws["upper"])).all()
        np.testing.assert_allclose(draws["mean"], draws["layer/w"] @ X.T, atol=1e-12)
        np.testing.assert_allclose(draws["layer/w"].mean(axis=0), [1, -2], atol=0.3)
    if kind == "categorical":
        np.testing.assert_allclose(draws["share"].sum(axis=1), 1, rtol=1e-5)

    diagnostics = posterior.diagnostics
    assert bool(diagnostics.reasons) == (diagnostics.verdict != "ok")
    assert not any(check.passed and np.isnan(check.value) for check in diagnostics.checks)

    np.testing.assert_equal(run(name, kind).draws, draws)
    if count > 1:
        assert not np.array_equal(run(name, kind, seed=1).draws["layer/w"], draws["layer/w"])

    posterior.save(tmp_path / "fit.nc")
    for copy in (bq.load(tmp_path / "fit.nc", model), pickle.loads(pickle.dumps(posterior))):
        np.testing.assert_equal(copy.draws, draws)
        np.testing.assert_equal(copy.info, posterior.info)
        assert repr(copy.diagnostics) == repr(diagnostics)
        np.testing.assert_array_equal(copy.predict(data).sample(3), predictive.sample(3))
    assert global_settings() == settings


@pytest.mark.parametrize("name", METHODS)
def test_settings_are_frozen_keyword_only_dataclasses(name):
    method = resolve_method(name)
    assert method.name == name
    assert type(method) is getattr(bq, METHODS[name])
    assert all(field.kw_only for field in dataclasses.fields(method))
    assert method.__dataclass_params__.frozen


def test_importing_changes_no_setting_and_starts_no_backend():
    program = """
import jax, matplotlib, numpyro
from jax._src import xla_bridge
before = dict(jax.config.values), dict.copy(matplotlib.rcParams)
from bayesuq import compare, fit
assert not xla_bridge.backends_are_initialized()
from bayesuq import *
assert all(jax.config.values[name] == value for name, value in before[0].items())
assert dict.copy(matplotlib.rcParams) == before[1]
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
