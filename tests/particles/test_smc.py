"""`smc` reaches the exact posterior from the prior or from any fit, and weighs modes."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bayesuq as bq
from bayesuq._diagnostics.bridge import Normal
from bayesuq._methods.particles.agreement import agreement_checks
from bayesuq._methods.particles.mixture import Mixture
from bayesuq._methods.particles.moves import Mover
from bayesuq._methods.particles.path import Path
from bayesuq._methods.particles.tempering import Run
from bayesuq._methods.problem import bound_model
from tests.modes import multimodal, narrow
from tests.modes.test_missed_mass import is_right
from tests.particles.exact import CASES, regression_moments

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
MODEL, DATA, LOG_EVIDENCE = CASES["regression"]


def assert_exact(draws):
    mean, covariance = regression_moments()
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    assert np.abs(white.mean(axis=1)).max() < 4 / np.sqrt(len(draws) / 2)
    assert np.abs(np.cov(white) - np.eye(3)).max() < 4 * np.sqrt(4 / len(draws))


@pytest.mark.long
@pytest.mark.parametrize(
    "method", [None, "map", pytest.param("mean_field", marks=pytest.mark.slow)]
)
def test_any_start_is_carried_to_the_exact_posterior(method):
    start = method and bq.fit(MODEL, DATA, method)
    posterior = bq.fit(MODEL, DATA, "smc", start=start)
    assert posterior.diagnostics.verdict == "ok"
    assert_exact(posterior.draws["w"])
    assert posterior.info["log_evidence"] == pytest.approx(LOG_EVIDENCE, abs=0.03)


def test_a_fit_to_other_data_saves_stages():
    earlier = bq.fit(MODEL, DATA | {"y": DATA["y"] + 0.5}, "auto")
    posterior = bq.fit(MODEL, DATA, "smc", start=earlier)
    assert_exact(posterior.draws["w"])
    assert posterior.info["num_stages"] < bq.fit(MODEL, DATA, "smc").info["num_stages"] / 2


def test_other_methods_start_at_the_earlier_draws():
    class Stay(bq.Method):
        def run(self, problem, key):
            return bq.Approximation(problem.initial_positions(key, 4)[None])

    earlier = bq.fit(MODEL, DATA, "auto")
    assert np.isin(bq.fit(MODEL, DATA, Stay(), start=earlier).draws["w"], earlier.draws["w"]).all()
    assert not np.isin(bq.fit(MODEL, DATA, Stay()).draws["w"], earlier.draws["w"]).any()
    assert_exact(bq.fit(MODEL, DATA, start=earlier).draws["w"])


def test_a_start_that_does_not_suit_is_refused():
    earlier = bq.fit(MODEL, DATA, "auto")
    with pytest.raises(bq.DataError, match=r"'p' .* no such site"):
        bq.fit(*CASES["simplex"][:2], "smc", start=earlier)
    with pytest.raises(bq.DataError, match="start must be a posterior"):
        bq.fit(MODEL, DATA, "smc", start=earlier.draws)


@pytest.mark.long
@pytest.mark.parametrize("size", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_a_mode_that_no_particle_meets_is_found_and_weighed(size):
    data = narrow.two_modes(size, 0.03, 0.375)
    posterior = bq.fit(narrow.MODELS["logaddexp"], data, "auto")
    assert (posterior.diagnostics.verdict, posterior.info["method"]) == ("ok", "smc")
    is_narrow = np.abs(posterior.draws["theta"] - data["centres"][1]).max(axis=1) < 0.2
    assert is_narrow.mean() == pytest.approx(0.375, abs=0.04)
    exact = special.logsumexp(narrow.log_masses(data))
    assert posterior.evidence().log_evidence == pytest.approx(exact, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("case", multimodal.CASES)
def test_modes_are_weighed(case):
    model, data, truth = multimodal.CASES[case]
    posterior = bq.fit(model, data, "smc")
    assert posterior.diagnostics.verdict == "ok"
    assert is_right(posterior, *truth)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_flat_prior_has_no_evidence_and_a_flat_posterior_is_bad(size):
    def model():
        parts = numpyro.sample("parts", dist.ImproperUniform(dist.constraints.real, (), (size,)))
        numpyro.sample("obs", dist.Normal(parts.sum()), obs=50.0)

    posterior = bq.fit(model, {}, "smc")
    assert posterior.info["log_evidence"] is None
    assert posterior.diagnostics.verdict == ("ok" if size == 1 else "bad")
    assert posterior.draws["parts"].sum(axis=1).mean() == pytest.approx(50, abs=0.1)


def test_trajectories_keep_a_density_whatever_the_mixture_that_whitens_them():
    def model():
        numpyro.sample("x", dist.Gumbel(jnp.zeros(2)))

    random = np.random.default_rng(0)
    mover = Mover(Path(bound_model(bq.Problem(model)), None), random)
    root = np.array([[2, 0], [1, 1.0]])
    guide = Mixture.of([Normal(np.zeros(2), np.full(2, 0.3)), Normal(np.ones(2), root)])
    particles = start = mover.path.at(random.gumbel(size=(4000, 2)), 1)
    for _ in range(15):
        particles = mover._glide(particles, 1, [(np.arange(4000), guide)])
    assert np.corrcoef(start.positions[:, 0], particles.positions[:, 0])[0, 1] < 0.2
    assert stats.kstest(particles.positions.ravel(), stats.gumbel_r.cdf).pvalue > 0.001


def test_a_mixture_has_the_density_of_its_ts_and_finds_clusters():
    random = np.random.default_rng(0)
    draws = np.vstack([random.normal(size=(900, 2)), 8 + 0.01 * random.normal(size=(100, 2))])
    mixture = Mixture.fitted(draws)
    np.testing.assert_allclose(sorted(mixture.shares), [0.1, 0.9])
    ts = [stats.multivariate_t(c.mean, c.root @ c.root.T, 8) for c in mixture.components]
    value, gradient = mixture.value_and_grad(draws)
    np.testing.assert_allclose(np.exp(value), mixture.shares @ [t.pdf(draws) for t in ts])
    slope = (mixture.log_density(draws + np.array([1e-8, 0])) - value) / 1e-8
    np.testing.assert_allclose(gradient[:, 0], slope, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("fault", "failed"), [("", []), ("shift", ["runs_agree"]), ("evidence", ["evidences_agree"])]
)
def test_one_run_that_differs_fails_a_check(fault, failed):
    positions = np.random.default_rng(0).normal(size=(4, 1000, 5))
    positions[0, :, 3] += 0.4 * (fault == "shift")
    evidences = [3.0 * (fault == "evidence"), 0, 0, 0]
    runs = [Run(own, each, 0, 1) for own, each in zip(positions, evidences, strict=True)]
    assert [c.name for c in agreement_checks(runs, 4000, str) if not c.passed] == failed


def test_one_run_earns_no_ok():
    assert bq.fit(MODEL, DATA, bq.SMC(num_runs=1)).diagnostics.verdict == "unchecked"
