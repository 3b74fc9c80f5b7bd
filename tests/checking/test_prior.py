import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq
from tests.checking.exact import counts

X = np.linspace(-2, 2, 9)


def line(x, y=None, offset=None):
    bound = numpyro.sample("bound", dist.Exponential())
    numpyro.sample("below", dist.Uniform(0, bound))
    slope = numpyro.sample("slope", dist.Normal(1, 2))
    mean = slope * x + (0 if offset is None else offset)
    numpyro.sample("obs", dist.Normal(mean, 0.5), obs=None if y is None else jnp.log(y))


@pytest.mark.parametrize(
    ("target", "method"),
    [
        pytest.param({"y": np.full(9, 50.0)}, "prior", marks=pytest.mark.slow),
        ({}, "prior"),
        ({"y": None}, "nuts"),
    ],
)
def test_the_prior_is_exact_and_predicts(target, method):
    prior = bq.fit(line, {"x": X, **target}, method)
    draws = prior.draws
    assert (prior.method, prior.diagnostics.verdict) == ("prior", "ok")
    assert list(draws) == ["bound", "below", "slope"]
    assert stats.kstest(draws["slope"], stats.norm(1, 2).cdf).pvalue > 1e-3
    assert stats.kstest(draws["below"] / draws["bound"], "uniform").pvalue > 1e-3
    predictive = prior.predict({"x": [3.0]})
    assert predictive.std[0] == pytest.approx(np.hypot(6, 0.5), rel=0.05)


@pytest.mark.slow
def test_a_stand_in_is_never_shown_as_data(tmp_path):
    bq.fit(counts, {}, "prior").save(tmp_path / "prior.nc")
    prior = bq.load(tmp_path / "prior.nc", counts)
    tree = prior.to_arviz()
    assert not {"observed_data", "log_likelihood"} & set(tree)
    # A Poisson whose rate is exponential is geometric.
    assert (tree["prior_predictive"]["obs"] == 0).mean() == pytest.approx(1 / 11, abs=0.035)
    assert prior.predict({"y": [0, 0]}).cdf(0) == pytest.approx(1 / 11, abs=0.015)


@pytest.mark.slow
def test_a_discrete_latent_ignores_the_data():
    def model(y=None):
        gap = numpyro.sample("gap", dist.Normal(5, 0.1))
        with numpyro.plate("row", 9):
            high = numpyro.sample("high", dist.Bernoulli(0.2))
            numpyro.sample("obs", dist.Normal(gap * high), obs=y)

    for data in ({"y": np.full(9, 5.0)}, {}):
        assert bq.fit(model, data, "prior").draws["high"].mean() == pytest.approx(0.2, abs=0.01)


@pytest.mark.slow
def test_a_model_inside_a_handler_may_lack_its_target():
    prior = bq.fit(numpyro.handlers.scope(counts, "city"), {}, "prior")
    assert list(prior.draws) == ["city/rate"]


def flat():
    numpyro.sample("level", dist.ImproperUniform(dist.constraints.real, (), ()))


def masked():
    numpyro.sample("level", dist.Normal().mask(False))


def tempered():
    with numpyro.handlers.scale(scale=0.1):
        numpyro.sample("level", dist.Normal())


def penalised():
    numpyro.factor("level", -(numpyro.sample("free", dist.Normal()) ** 2))


@pytest.mark.parametrize("model", [flat, masked, tempered, penalised])
def test_a_prior_that_cannot_be_sampled_is_refused_by_name(model):
    with pytest.raises(bq.UnsupportedModelError, match="'level'"):
        bq.fit(model, {}, "prior")


@pytest.mark.slow
def test_a_vague_prior_may_round_to_zero():
    def vague():
        numpyro.sample("precision", dist.Gamma(0.001, 0.001))

    draws = bq.fit(vague, {}, "prior").draws["precision"]
    expected = stats.gamma(0.001, scale=1000).cdf(1e-100)
    assert np.mean(draws < 1e-100) == pytest.approx(expected, abs=0.03)
