"""Sparse fields against the dense Hessian of the model as it was written."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayesuq as bq
from bayesuq._conditioning.precision import grouped_by
from bayesuq._conditioning.sparse import Pattern, second_derivatives
from bayesuq._model.bound import bind
from bayesuq._model.source import read_source
from bayesuq._rewriting.pipeline import rewritten

RNG = np.random.default_rng(0)
DATA = {
    "first": RNG.integers(30, size=90),
    "second": RNG.integers(8, size=90),
    "y": RNG.poisson(2, 90),
}


def crossed(first, second, y):
    a, b = (numpyro.sample(n, dist.Normal().expand([k])) for n, k in (("a", 30), ("b", 8)))
    numpyro.sample("obs", dist.Poisson(jnp.exp(a[first] + b[second])), obs=y)


def seasonal(y):
    def step(last, value):
        season = numpyro.sample("season", dist.Normal(-last.sum()))
        numpyro.sample("obs", dist.Normal(season), obs=value)
        return jnp.append(last[1:], season), None

    scan(step, jnp.zeros(3), y)


@pytest.mark.parametrize(("model", "is_crossed"), [(crossed, True), (seasonal, False)])
def test_each_factorisation_is_that_of_the_dense_hessian(model, is_crossed):
    bound = bind(read_source(model, DATA))
    pattern = Pattern.of(bound, grouped_by(bound.layout, {}, bound.layout))
    assert (pattern.apart is not None) == is_crossed

    def both(bound, point, data):
        def terms(point):
            return {name: site.log_prob for name, site in bound.sites(point, data).items()}

        derivatives = second_derivatives(terms, pattern.sites, point, pattern.directions)
        return derivatives, -jax.hessian(bound.log_density)(point, data)

    point = RNG.normal(0, 0.3, bound.size)
    derivatives, dense = bound.compile(both, point, bound.data, quick=True).numpy(point, bound.data)
    factor = pattern.factorise(pattern.entries(derivatives), 0.0)
    root = factor.correlate(np.eye(bound.size))
    np.testing.assert_allclose(root.T @ root @ dense, np.eye(bound.size), atol=1e-9)
    np.testing.assert_allclose(dense @ factor.solve(point), point, atol=1e-9)
    assert 2 * factor.half_log_determinant == pytest.approx(np.linalg.slogdet(dense)[1])
    assert pattern.factorise(-pattern.entries(derivatives), 0.0) is None


@pytest.mark.slow
def test_auto_integrates_over_large_crossed_factors_exactly():
    def model(first, second, y):
        sd = numpyro.sample("sd", dist.HalfNormal())
        a, b = (
            numpyro.sample(n, dist.Normal(0, sd).expand([k])) for n, k in (("a", 400), ("b", 350))
        )
        numpyro.sample("obs", dist.Normal(a[first] + b[second]), obs=y)

    random = np.random.default_rng(1)
    first, second, y = (
        random.integers(400, size=900),
        random.integers(350, size=900),
        random.normal(0, 1.3, 900),
    )
    posterior = bq.fit(model, {"first": first, "second": second, "y": y}, "auto")
    values, vectors = np.linalg.eigh((first[:, None] == first) * 1.0 + (second[:, None] == second))
    grid = np.linspace(0, 2, 2001)
    log_p = stats.norm.logpdf(y @ vectors, 0, np.sqrt(1 + grid[:, None] ** 2 * values)).sum(axis=1)
    weights = np.exp(log_p - log_p.max()) * stats.halfnorm.pdf(grid)
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert (posterior.info["method"], posterior.diagnostics.verdict) == ("nested_laplace", "ok")
    assert (posterior.draws["sd"].mean(), posterior.draws["sd"].std()) == pytest.approx(
        (mean, sd), abs=0.15 * sd
    )


def lagged(y):
    """Its weights and scales change each term's Hessian, and `mean` meets every state."""
    weights = numpyro.sample("weights", dist.Uniform(-1, 1).expand([3]))
    sds = numpyro.sample("sds", dist.HalfNormal().expand([2]))
    mean = numpyro.sample("mean", dist.Normal(0, 5))

    def step(last, value):
        state = numpyro.sample("state", dist.Normal(weights[0] * last[0] + last[2] / 4, sds[0]))
        numpyro.sample("obs", dist.Normal(mean + state, sds[1]), obs=value)
        return jnp.append(state, last[:2]), None

    scan(step, jnp.zeros(3), y)


@pytest.mark.long
def test_states_that_look_back_several_steps_are_integrated_out_exactly():
    y = np.random.default_rng(2).normal(size=110)
    pipeline = rewritten(bind(read_source(lagged, {"y": y})), {"latents"})
    assert list(pipeline.bound.layout) == ["weights", "sds"]

    def exact(position):
        weight, sds = np.tanh(position[0] / 2), np.exp(position[3:])
        root = np.linalg.inv(np.eye(110) - weight * np.eye(110, k=-1) - np.eye(110, k=-3) / 4)
        covariance = 25 + sds[0] ** 2 * root @ root.T + sds[1] ** 2 * np.eye(110)
        priors = stats.logistic.logpdf(position[:3]).sum() + stats.halfnorm.logpdf(sds).sum()
        return stats.multivariate_normal.logpdf(y, cov=covariance) + priors + position[3:].sum()

    point = np.array([0.7, 0.1, -0.2, -0.5, 0.3])
    value, gradient = pipeline.bound.value_and_grad(point)
    assert value == pytest.approx(exact(point))
    slopes = [(exact(point + h) - exact(point - h)) / 2e-5 for h in 1e-5 * np.eye(5)]
    np.testing.assert_allclose(gradient, slopes, atol=1e-5)


@pytest.mark.slow
def test_nested_laplace_finishes_what_its_weights_cannot():
    def model(y):
        sd = numpyro.sample("sd", dist.HalfNormal(2))
        effects = numpyro.sample("effects", dist.Normal(0, sd).expand([len(y)]))
        numpyro.sample("obs", dist.Binomial(3, logits=effects), obs=y)

    y = np.repeat(np.arange(4), [180, 70, 70, 180])
    nodes, shares = np.polynomial.hermite_e.hermegauss(100)
    grid = np.linspace(1, 5, 801)
    chances = stats.binom.pmf(
        np.arange(4)[:, None, None], 3, stats.logistic.cdf(np.outer(grid, nodes))
    )
    log_p = np.bincount(y) @ np.log(chances @ shares) + stats.halfnorm.logpdf(grid, 0, 2)
    weights = np.exp(log_p - log_p.max())
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    posterior = bq.fit(model, {"y": y}, "nested_laplace")
    assert posterior.diagnostics.verdict == "ok"
    assert "finish=False" in " ".join(posterior.diagnostics.notes)
    draws = posterior.draws["sd"]
    assert (draws.mean(), draws.std()) == pytest.approx((mean, sd), abs=0.15 * sd)
