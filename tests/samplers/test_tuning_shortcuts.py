"""Work that is spared: data-only steps, the first windows of warm-up, and draws to learn from."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from bayesuq._jaxpr.hoisting import hoisted
from bayesuq._methods.sampling.curvature_directions import crossed_effects, with_curvature
from bayesuq._methods.sampling.whitening import Whitening
from bayesuq._model.bound import bind
from bayesuq._model.source import read_source


def test_what_reads_the_data_alone_leaves_the_loop():
    def density(rate, y):
        return dist.Poisson(jnp.exp(rate)).log_prob(y).sum()

    def both(rate, y):
        plain = jax.value_and_grad(lambda at: density(at, y))
        rest = hoisted(plain, rate)
        assert "lgamma" in str(jax.make_jaxpr(plain)(rate))
        assert "lgamma" not in str(jax.make_jaxpr(rest)(rate))
        return plain(rate), rest(rate)

    np.testing.assert_allclose(*jax.jit(both)(0.3, np.arange(5.0)), rtol=1e-6)


def line(x, y):
    b = numpyro.sample("b", dist.Normal(0, 1000).expand([2]))
    numpyro.sample("obs", dist.Normal(b[0] + b[1] * x), obs=y)


@pytest.mark.parametrize(("shift", "is_shortened"), [(0, True), (300, False)])
def test_an_earlier_fit_tunes_the_sampler_only_if_it_is_near(shift, is_shortened):
    x, y = 50 + np.arange(30.0), np.random.default_rng(0).normal(size=30)
    earlier = bq.fit(line, {"x": x[:-1], "y": y[:-1] + shift})
    posterior = bq.fit(line, {"x": x, "y": y}, start=earlier)
    assert ("shortened" in " ".join(posterior.diagnostics.notes)) == is_shortened
    design = np.c_[np.ones(30), x]
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 1e6)
    white = (posterior.draws["b"] - covariance @ design.T @ y) / np.sqrt(np.diag(covariance))
    np.testing.assert_allclose([white.mean(axis=0), white.std(axis=0) - 1], 0, atol=0.1)


def test_lanczos_finds_the_directions_in_which_nested_factors_trade():
    def nested(pupil, y):
        a, b = (numpyro.sample(n, dist.Normal().expand([k])) for n, k in (("a", 520), ("b", 5)))
        numpyro.sample("obs", dist.Normal(a[pupil] + b[school[pupil]], 0.5), obs=y)

    school = jnp.asarray(np.repeat(np.arange(5), [60, 80, 100, 120, 160]))
    bound = bind(read_source(nested, {"pupil": np.arange(520), "y": np.zeros(520)}))
    design = np.c_[np.eye(520), np.eye(5)[school]]
    precision = np.eye(525) + 4 * design.T @ design
    plain = Whitening.diagonal(np.diag(precision) ** -0.5)
    found = with_curvature(plain, bound, crossed_effects(bound), np.zeros(525))
    roots = (each.offsets(np.eye(525)) for each in (plain, found))
    before, after = (np.linalg.cond(root @ precision @ root.T) for root in roots)
    assert after < before / 5
