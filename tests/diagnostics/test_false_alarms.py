"""A fit is condemned only once more draws, or exact ones, have failed to clear it."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from bayesuq._methods.problem import bound_model
from bayesuq._methods.second_opinion import second_opinion

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
HIGH_K = bq.Check("pareto_k", 0.9, 0.7, passed=False, certifies=True)


def ridge(correlation, bend):
    first = numpyro.sample("first", dist.Normal())
    centre = correlation * first + bend * (first**2 - 1)
    numpyro.sample("second", dist.Normal(centre, jnp.sqrt(1 - correlation**2 - 2 * bend**2)))


def opinion(draws, checks=(HIGH_K,), correlation=0.0, bend=0.0):
    data = {"correlation": np.array(correlation), "bend": np.array(bend)}
    return second_opinion(bound_model(bq.Problem(ridge, data)), draws, checks, np.zeros(2, "u4"))


DRAWS = np.random.default_rng(0).normal(size=(2000, 2))


def test_accurate_draws_are_cleared_and_the_weights_are_still_reported():
    checks, notes = opinion(DRAWS)
    assert bq.Diagnostics(checks).verdict == "ok"
    assert "pareto_k 0.9" in notes[0]


@pytest.mark.parametrize(
    ("draws", "settings", "fault"),
    [
        (DRAWS + 0.4, {}, "exact_mean_shift"),
        (DRAWS * 0.7, {}, "exact_sd_factor"),
        (DRAWS, {"correlation": 0.8}, "exact_sd_factor"),
        (DRAWS, {"bend": 0.65}, "exact_shape"),
    ],
    ids=["shifted", "narrow", "right marginals", "right covariance"],
)
def test_wrong_draws_are_not(draws, settings, fault):
    failed = {check.name for check in opinion(draws, **settings)[0] if not check.passed}
    assert {"pareto_k", fault} <= failed


def test_other_failures_are_never_overruled():
    checks = HIGH_K, bq.Check("converged", 0, 1, passed=False)
    assert opinion(DRAWS, checks) == (checks, ())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nuts", "mclmc"])
def test_chains_that_seldom_cross_a_valley_run_for_longer(method):
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        wells = dist.Normal(jnp.array([-2.6, 2.6])).log_prob(x[0])
        numpyro.factor("wells", jnp.logaddexp(*wells) - x[1] ** 2 / 2)

    fits = [bq.fit(model, {}, method, seed=seed) for seed in range(3)]
    assert any("mixed slowly" in " ".join(each.diagnostics.notes) for each in fits)
    assert sum(each.diagnostics.verdict == "ok" for each in fits) >= 2
    for posterior in fits:
        assert posterior.draws["x"].shape == (4000, 2)
        assert (posterior.draws["x"][:, 0] > 0).mean() == pytest.approx(0.5, abs=0.1)
