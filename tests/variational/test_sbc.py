import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bayesuq as bq
from bayesuq._conditioning.prior import simulate
from bayesuq._runtime import programs as compiling
from bayesuq._seeds import derive_key
from bayesuq._workbench.sbc import _judge
from tests.binding import bind_model

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(30, 1)) + 0.2 * RANDOM.normal(size=(30, 2))
DATA = {"x": X, "y": np.zeros(30, int)}


def regression(x, y=None):
    w = numpyro.sample("layer/w", dist.Normal(0, 1).expand([2]))
    numpyro.sample("obs", dist.Normal(x @ w, 0.5), obs=y)


@dataclass(frozen=True, kw_only=True)
class ClosedForm(bq.Method):
    """The exact posterior, or that with a chosen fault."""

    spread: float = 1.0
    uses_data: bool = True
    fails_above: float = np.inf
    correlation: float = 0.0

    def run(self, problem, key):
        y = np.asarray(problem.data.arguments.arrays["y"])
        if y[0] > self.fails_above:
            raise bq.InferenceError("Too large.")
        x = X * self.uses_data
        covariance = np.linalg.inv(np.eye(2) + 4 * x.T @ x)
        noise = np.random.default_rng(key).normal(size=(1000 if self.correlation else 100, 2))
        for step in range(1, len(noise) * bool(self.correlation)):
            noise[step] *= np.sqrt(1 - self.correlation**2)
            noise[step] += self.correlation * noise[step - 1]
        draws = 4 * covariance @ x.T @ y + self.spread * noise @ np.linalg.cholesky(covariance).T
        return bq.Approximation(draws[None], markov=bool(self.correlation))


def failed(result):
    return {check.name for check in result.diagnostics.checks if not check.passed}


@pytest.mark.slow
def test_nuts_passes_and_mean_field_fails_on_a_correlated_regression():
    nuts = bq.NUTS(num_chains=2, num_warmup=150, num_draws=200)
    assert bq.sbc(regression, DATA, nuts, num_simulations=50).diagnostics.verdict == "ok"
    with pytest.warns(bq.InferenceWarning, match="too narrow"):
        result = bq.sbc(regression, DATA, "mean_field", num_simulations=50)
    assert failed(result) >= {"layer/w[0]", "layer/w[1]"}
    assert "mean_field: bad" in repr(result)

    figure = result.plot()
    titles = [ax.get_title().split(" (p")[0] for ax in figure.axes if ax.get_title()]
    assert titles == list(result.ranks)
    for ax in figure.axes[:3]:
        assert max(np.abs(line.get_ydata()).max() for line in ax.lines) < ax.get_ylim()[1]
    plt.close(figure)
    with pytest.raises(bq.DataError, match="quantities"):
        result.plot(["w"])


@pytest.mark.slow
def test_default_nuts_passes_with_unknown_noise():
    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, 1).expand([2]))
        numpyro.sample("obs", dist.Normal(x @ w, numpyro.sample("s", dist.HalfNormal(1))), obs=y)

    assert bq.sbc(model, DATA).diagnostics.verdict == "ok"


def test_returning_the_prior_is_caught_by_the_likelihood_alone():
    result = bq.sbc(regression, DATA, ClosedForm(uses_data=False), num_simulations=50)
    assert failed(result) == {"log likelihood"}


@pytest.mark.parametrize(("spread", "fault"), [(0.6, "too narrow"), (1.7, "too wide")])
def test_the_fault_is_named(spread, fault):
    result = bq.sbc(regression, DATA, ClosedForm(spread=spread), num_simulations=100)
    assert fault in result.diagnostics.reasons[0]


@pytest.mark.slow
def test_a_slow_chain_is_thinned():
    result = bq.sbc(regression, DATA, ClosedForm(correlation=0.95), num_simulations=100)
    assert result.diagnostics.verdict == "ok"


def test_false_alarms_are_as_rare_as_promised():
    tables = np.random.default_rng(1).random((300, 50, 2))
    verdicts = [_judge(pd.DataFrame(table), ("ok",) * 50, {}).verdict for table in tables]
    assert verdicts.count("bad") <= stats.binom.ppf(0.999, 300, 0.01)


def test_failed_fits_are_counted():
    result = bq.sbc(regression, DATA, ClosedForm(fails_above=0.0), num_simulations=30)
    assert failed(result) == {"failed_fits"}
    assert set(result.failures) == set(range(30)) - set(result.ranks.index)
    assert result.fit_verdicts.count("failed") == len(result.failures)
    with pytest.raises(bq.InferenceError, match=r"every simulation.*Too large"):
        bq.sbc(regression, DATA, ClosedForm(fails_above=-np.inf), num_simulations=3)


class Shipping(ThreadPoolExecutor):
    """Pickles each task, as a cluster does."""

    def submit(self, function, *arguments):
        return super().submit(pickle.loads(pickle.dumps(function)), *arguments)


def test_an_executor_changes_nothing_and_nothing_is_compiled_again():
    local = bq.sbc(regression, DATA, ClosedForm(), num_simulations=12)
    assert local.diagnostics.verdict == "unchecked"
    programs = set(compiling._programs)
    with Shipping(2) as executor:
        spread = bq.sbc(regression, DATA, ClosedForm(), num_simulations=12, executor=executor)
    pd.testing.assert_frame_equal(local.ranks, spread.ranks)
    assert set(compiling._programs) == programs


@pytest.mark.long
def test_every_observed_site_is_simulated():
    def model(counts, labels=None):
        rate = numpyro.sample("rate", dist.Gamma(3, 1))
        numpyro.sample("a", dist.Poisson(rate), obs=counts)
        numpyro.sample("b", dist.Categorical(jnp.array([rate, 1.0]) / (1 + rate)), obs=labels)

    problem = bind_model(model, {"counts": np.zeros(4000), "labels": np.zeros(4000, int)})
    position, simulated = simulate(problem, derive_key(0))
    rate, arrays = np.exp(position[0]), simulated.data.arguments.arrays
    assert np.mean(np.asarray(arrays["counts"])) == pytest.approx(
        rate, abs=4 * (rate / 4000) ** 0.5
    )
    assert np.mean(np.asarray(arrays["labels"])) == pytest.approx(1 / (1 + rate), abs=0.03)
    assert not np.asarray(problem.data.arguments.arrays["counts"]).any()


def flat(y):
    a = numpyro.sample("a", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("obs", dist.Normal(a), obs=y)


def penalised(y):
    a = numpyro.sample("a", dist.Normal())
    numpyro.factor("penalty", -(a**2))
    numpyro.sample("obs", dist.Normal(a), obs=y)


def logged(y):
    numpyro.sample("obs", dist.Normal(numpyro.sample("a", dist.Normal())), obs=jnp.log(y))


def peeking(y):
    numpyro.sample("obs", dist.Normal(numpyro.sample("a", dist.Normal(y.mean()))), obs=y)


def tempered(y):
    a = numpyro.sample("a", dist.Normal())
    with numpyro.handlers.scale(scale=0.5):
        numpyro.sample("obs", dist.Normal(a), obs=y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (flat, "prior of 'a'"),
        (penalised, "factor 'penalty'"),
        (logged, "function of 'y'"),
        (peeking, "'a' is computed from the observed 'y'"),
        (tempered, "'obs' is scaled"),
    ],
)
def test_models_that_do_not_generate_their_data_are_refused(model, message):
    with pytest.raises(bq.UnsupportedModelError, match=message):
        bq.sbc(model, {"y": np.ones(5)}, "mean_field")


@pytest.mark.parametrize("settings", [{"num_simulations": 0}, {"executor": 2}, {"seed": None}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(bq.DataError, match=next(iter(settings))):
        bq.sbc(regression, DATA, **settings)
