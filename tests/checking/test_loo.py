from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import logsumexp

import bayesuq as bq
from bayesuq._checking.refits import _bridge
from tests.checking.exact import Exact, draw_regression, exact_loo, regression

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=40)
Y = 1 + 2 * X + RNG.normal(size=40)
OUTLYING = Y + 20 * (np.arange(40) == 7)
SCHOOLS = {
    "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
    "sigma": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
}


def test_weights_match_the_closed_form_and_own_up_to_an_outlier():
    scores = bq.fit(regression, {"x": X, "y": Y}, Exact(draw_regression)).loo(max_refits=0)
    assert scores.reliable.all()
    np.testing.assert_allclose(scores.pointwise, exact_loo(X, Y), atol=0.08)
    assert scores.elpd == pytest.approx(exact_loo(X, Y).sum(), abs=0.25)
    scores = bq.fit(regression, {"x": X, "y": OUTLYING}, Exact(draw_regression)).loo(max_refits=0)
    assert list(np.flatnonzero(~scores.reliable)) == [7]
    assert "row 7" in repr(scores)
    assert "max_refits=1" in repr(scores)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nuts", "laplace", "mean_field"])
def test_refits_match_the_closed_form_on_a_far_outlier(method, tmp_path):
    bq.fit(regression, {"x": X, "y": OUTLYING}, method).save(tmp_path / "fit.nc")
    scores = bq.load(tmp_path / "fit.nc", regression).loo()
    assert scores.reliable.all()
    np.testing.assert_allclose(scores.pointwise, exact_loo(X, OUTLYING), atol=0.25)


@pytest.mark.slow
def test_a_row_that_alone_decides_its_group_is_unreliable_whatever_its_pareto_k():
    def model(group, y=None):
        effect = numpyro.sample("effect", dist.Normal(0, 2).expand([4]))
        numpyro.sample("obs", dist.Normal(effect[group], 0.5), obs=y)

    def draw(rng, count, group, y):
        precision = 0.25 + 4 * np.bincount(group)
        return rng.normal(4 * np.bincount(group, y) / precision, precision**-0.5, (count, 4))

    group = np.repeat(np.arange(4), [1, 6, 6, 6])
    data = {"group": group, "y": group + 0.5 * np.sin(np.arange(19))}
    runs = [bq.fit(model, data, Exact(draw), seed=seed).loo(max_refits=0) for seed in range(20)]
    assert min(scores.pareto_k[0] for scores in runs) < 0.65
    assert all(list(np.flatnonzero(~scores.reliable)) == [0] for scores in runs)


def test_a_bridge_finds_a_ratio_of_evidences():
    """From N(0, 1) to exp(-(x - 3)^2 / 8), whose integral is twice as large."""

    def log_ratio(x):
        return x**2 / 2 - (x - 3) ** 2 / 8

    ratio, error = _bridge(log_ratio(RNG.normal(size=4000)), log_ratio(RNG.normal(3, 2, 4000)))
    assert error < 0.1
    assert ratio == pytest.approx(np.log(2), abs=3 * error)


def level(y, seen, noise=1.0):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    numpyro.sample("obs", dist.Normal(mean, noise).mask(seen), obs=y)


def exact_level(y, weights, variance=1.0):
    precision = 0.01 + (weights.sum() - weights) / variance
    mean = (weights @ y - weights * y) / variance / precision
    return stats.norm(mean, np.sqrt(variance + 1 / precision)).logpdf(y)


@dataclass(frozen=True)
class Gaussian(bq.Method):
    mean: float
    sd: float

    def run(self, problem, key):
        noise = np.random.default_rng(key).normal(size=(1, 4000, 1))
        return bq.Approximation(self.mean + self.sd * noise, log_q=-0.5 * noise[..., 0] ** 2)


@pytest.mark.slow
def test_an_approximation_is_corrected_with_masks_and_weights():
    y, seen, weights = Y[:12] / 3, np.arange(12) != 3, np.linspace(0.5, 2, 12)
    total = weights @ seen
    wide = Gaussian((weights * seen) @ y / total + 0.1, 2 * total**-0.5)
    scores = bq.fit(level, {"y": y, "seen": seen}, wide, weights=weights).loo(max_refits=0)
    assert scores.reliable.all()
    np.testing.assert_array_equal(scores.pointwise.mask, ~seen)
    np.testing.assert_allclose(
        scores.pointwise[seen], exact_level(y, weights * seen)[seen], atol=0.03
    )
    narrow = Gaussian(y[seen].mean(), 0.05)
    scores = bq.fit(level, {"y": y, "seen": seen}, narrow, weights=weights).loo(max_refits=0)
    assert not scores.reliable[seen].any()
    assert "cross_validate" in repr(scores)


@pytest.mark.slow
def test_a_latent_that_its_row_pins_down_is_integrated_out():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal(0, 10))
        with numpyro.plate("row", len(y)):
            size = numpyro.sample("size", dist.LogNormal(mean, 1))
            numpyro.sample("obs", dist.Normal(jnp.log(size), 0.03), obs=y)

    def draw(rng, count, y):
        precision = 0.01 + len(y) / 1.0009
        mean = rng.normal(y.sum() / 1.0009 / precision, precision**-0.5, (count, 1))
        own = 1 + 0.03**-2
        return np.hstack([mean, rng.normal((mean + y / 0.03**2) / own, own**-0.5)])

    y = Y[:20] / 2
    scores = bq.fit(model, {"y": y}, Exact(draw)).loo(max_refits=0)
    assert scores.reliable.all()
    np.testing.assert_allclose(scores.pointwise, exact_level(y, np.ones(20), 1.0009), atol=0.06)


def schools(sigma, y=None):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfCauchy(5))
    with numpyro.plate("school", len(sigma)):
        z = numpyro.sample("z", dist.Normal())
        numpyro.sample("obs", dist.Normal(mean + spread * z, sigma), obs=y)


@pytest.mark.slow
def test_eight_schools_match_quadrature():
    mean, spread = np.meshgrid(np.linspace(-30, 30, 241), np.linspace(0.025, 100, 2000))
    prior = stats.norm(0, 5).logpdf(mean) + stats.halfcauchy(0, 5).logpdf(spread)
    scale = np.hypot(spread[..., None], SCHOOLS["sigma"])
    terms = stats.norm(mean[..., None], scale).logpdf(SCHOOLS["y"])
    joint = prior + terms.sum(axis=-1)
    expected = logsumexp(joint) - logsumexp(joint[..., None] - terms, axis=(0, 1))
    posterior = bq.fit(schools, SCHOOLS)
    scores = posterior.loo(max_refits=0)
    assert scores.reliable.all()
    np.testing.assert_allclose(scores.pointwise, expected, atol=0.04)
    assert posterior.sensitivity().attrs["priors"] == ["mean", "spread"]


def truncated(x, y):
    mean = numpyro.sample("slope", dist.Normal()) * x
    numpyro.factor("kept", -jnp.log(dist.Normal().cdf(mean + 1)))
    numpyro.sample("obs", dist.Normal(mean), obs=y)


@dataclass(frozen=True)
class Guess(bq.Method):
    def run(self, problem, key):
        return bq.Approximation(np.random.default_rng(key).normal(size=(1, 500, problem.size)))


def test_where_weights_do_not_apply_cross_validate_is_named():
    with pytest.raises(bq.UnsupportedModelError, match=r"no density.*cross_validate"):
        bq.fit(regression, {"x": X, "y": Y}, Guess()).loo()


@pytest.mark.slow
def test_a_truncating_factor_counts_with_its_row():
    def by_distribution(x, y):
        mean = numpyro.sample("slope", dist.Normal()) * x
        numpyro.sample("obs", dist.TruncatedNormal(mean, low=-1.0), obs=y)

    data = {"x": X, "y": np.abs(Y)}
    found, expected = (bq.fit(model, data).loo() for model in (truncated, by_distribution))
    # An outlier's two bridges each have an error of up to 0.05.
    np.testing.assert_allclose(found.pointwise, expected.pointwise, atol=0.15)
    folds = bq.cross_validate(truncated, data, folds=3)
    assert folds.elpd == pytest.approx(expected.elpd, abs=2)
