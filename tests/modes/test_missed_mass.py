"""A fit is not "ok" while the posterior has mass that its draws miss."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq
from tests.modes.multimodal import CASES, NOISE, hierarchy

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")


@dataclass(frozen=True, eq=False)
class Given(bq.Method):
    """Independent draws passed off as four chains, so that every other check passes."""

    draws: np.ndarray
    abandoned: np.ndarray | None = None

    def run(self, problem, key):
        positions = self.draws.reshape(4, -1, problem.size)
        return bq.Approximation(positions, markov=True, abandoned=self.abandoned)


def missed(posterior):
    return next(check for check in posterior.diagnostics.checks if check.name == "missed_mass")


def two_modes(weight, centre, width):
    """N(0, 1) in three coordinates, and a second mode along the last, hidden from the prior."""
    x = numpyro.sample("x", dist.Normal(0, 20).expand([3]))
    first = jnp.log1p(-weight) + dist.Normal().log_prob(x[2])
    second = jnp.log(weight) + dist.Normal(centre, width).log_prob(x[2])
    wanted = dist.Normal().log_prob(x[:2]).sum() + jnp.logaddexp(first, second)
    numpyro.factor("shape", wanted - dist.Normal(0, 20).log_prob(x).sum())


def fit_two_modes(weight, centre, width, drawn, abandoned=None, seed=0):
    random = np.random.default_rng(seed)
    draws = random.normal(size=(4000, 3))
    far = random.random(4000) < drawn
    draws[far, 2] = centre + width * draws[far, 2]
    data = {"weight": np.array(weight), "centre": np.array(centre), "width": np.array(width)}
    return bq.fit(two_modes, data, Given(draws, abandoned), seed=seed)


@pytest.mark.parametrize("seed", range(8))
def test_a_mode_with_no_draws_is_weighed_cautiously_whatever_its_width(seed):
    random = np.random.default_rng(seed)
    weight, width = random.uniform(0.1, 0.95), 10 ** random.uniform(-1.5, 0.4)
    centre = random.choice([-1, 1]) * random.uniform(15, 40)
    posterior = fit_two_modes(weight, centre, width, drawn=0, seed=seed)
    assert posterior.diagnostics.verdict == "bad"
    assert 0.75 * weight < missed(posterior).value <= weight
    assert "'x'" in posterior.diagnostics.reasons[0]
    assert fit_two_modes(weight, centre, width, weight, seed=seed).diagnostics.verdict == "ok"


@pytest.mark.parametrize(("weight", "drawn"), [(0.5, 0.25), (0.03, 0.4), (0.2, 0.8)])
def test_modes_that_the_draws_weigh_wrongly_are_bad(weight, drawn):
    assert not missed(fit_two_modes(weight, 20.0, 0.5, drawn)).passed


def test_a_light_mode_matters_only_if_it_would_change_the_spread():
    assert not missed(fit_two_modes(0.005, 40.0, 1.0, drawn=0)).passed  # The sd is 3, not 1.
    assert missed(fit_two_modes(0.005, 7.0, 1.0, drawn=0)).passed
    assert missed(fit_two_modes(1e-7, 40.0, 1.0, drawn=0)).passed


def test_a_place_that_the_method_abandoned_is_evidence():
    def model():
        """Half of the mass is in a well that nothing outside it betrays."""
        x = numpyro.sample("x", dist.Normal().expand([12]))
        depth = 12 * np.log(1e3) + 6 - jnp.sum((x - 1) ** 2) / 2e-6
        numpyro.factor("well", jnp.where(jnp.abs(x - 1).max() < 5e-3, depth, 0))

    draws = np.random.default_rng(0).normal(size=(4000, 12))
    assert missed(bq.fit(model, {}, Given(draws))).passed
    assert not missed(bq.fit(model, {}, Given(draws, np.full((1, 12), 1.001)))).passed


def test_a_hierarchy_with_no_finite_mode_is_weighed_too():
    y, random = 9 + 0.7 * NOISE[:30], np.random.default_rng(0)
    mu, tau = (
        a.ravel() for a in np.meshgrid(np.linspace(2.7, 3.3, 200), np.linspace(1e-3, 2, 400))
    )
    log_p = stats.norm(mu[:, None] ** 2, np.hypot(tau, 0.6)[:, None]).logpdf(y).sum(axis=1)
    p = np.exp(log_p - mu**2 / 50 - tau**2 / 8)
    chosen = random.choice(len(p), (4000, 1), p=p / p.sum())
    mu, tau = mu[chosen], tau[chosen]
    pull = tau**2 / (tau**2 + 0.36)
    theta = random.normal(mu**2 + pull * (y - mu**2), 0.6 * np.sqrt(pull))
    one_sign = np.hstack([mu, np.log(tau), theta])
    both = np.hstack([mu * random.choice([-1, 1], mu.shape), np.log(tau), theta])
    assert 0.3 < missed(bq.fit(hierarchy, {"y": y}, Given(one_sign))).value <= 0.5
    assert bq.fit(hierarchy, {"y": y}, Given(both)).diagnostics.verdict == "ok"


def is_right(posterior, mean, sd):
    draws = posterior.draws["mu"].reshape(len(posterior.draws["mu"]), -1)[:, 0]
    return abs(draws.mean() - mean) < sd / 2 and 1 / 1.5 < draws.std() / sd < 1.5


@pytest.mark.parametrize(
    ("case", "method"),
    [
        pytest.param(c, m, marks=[pytest.mark.slow] * ((c, m) != ("periodic", "laplace")))
        for c in CASES
        for m in ("laplace", "full_rank", "nuts")
    ],
)
def test_ok_implies_right(case, method):
    model, data, truth = CASES[case]
    for seed in range(3):
        posterior = bq.fit(model, data, method, seed=seed)
        assert posterior.diagnostics.verdict != "ok" or is_right(posterior, *truth)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_mixture_of_laplace_approximations_weighs_the_modes(case):
    model, data, truth = CASES[case]
    assert is_right(bq.fit(model, data, "laplace_mixture"), *truth)


def test_starts_cover_the_priors_that_the_data_allow_and_no_others():
    def model(x, y):
        numpyro.sample("far", dist.Normal(300, 10))
        numpyro.sample("period", dist.Gamma(20, 0.01))
        numpyro.sample("tail", dist.TruncatedNormal(500, 20, low=0))
        slope = numpyro.sample("slope", dist.Cauchy(0, 1000))
        numpyro.sample("obs", dist.Poisson(jnp.exp(slope * x)), obs=y)

    problem = bq.Problem(model, {"x": np.arange(-5.0, 6), "y": np.ones(11)})
    far, period, tail, slope = problem.initial_positions(np.zeros(2, np.uint32), 200).T
    priors = stats.norm(300, 10), stats.gamma(20, scale=100), stats.norm(500, 20)
    for values, prior in zip((far, np.exp(period), np.exp(tail)), priors, strict=True):
        assert np.quantile(prior.cdf(values), [0.1, 0.5, 0.9]) == pytest.approx(
            [0.1, 0.5, 0.9], abs=0.12
        )
    assert np.abs(slope).max() < 3
