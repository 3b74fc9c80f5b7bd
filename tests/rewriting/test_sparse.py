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
