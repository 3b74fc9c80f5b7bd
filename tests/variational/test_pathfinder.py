import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq
from bayesuq._methods.variational.paths import PathGaussian
from tests.variational import shapes
from tests.variational.shapes import assert_moments, exact, linear, linear_data


def test_the_factored_covariance_is_the_bfgs_inverse_hessian():
    random = np.random.default_rng(0)
    root, scale = random.normal(size=(6, 6)), random.uniform(0.5, 2, 6)
    steps, gradient = random.normal(size=(4, 6)), random.normal(size=6)
    changes = steps @ root @ root.T
    inverse = np.diag(scale**2)
    for step, change in zip(steps, changes, strict=True):
        projection = np.eye(6) - np.outer(step, change) / (step @ change)
        inverse = projection @ inverse @ projection.T + np.outer(step, step) / (step @ change)

    component = PathGaussian(np.zeros(6), scale).updated(steps, changes, gradient)
    factor = component.spread(np.eye(6))
    np.testing.assert_allclose(factor.T @ factor, inverse, atol=1e-10)
    np.testing.assert_allclose(component.mean, -inverse @ gradient)
    expected = stats.multivariate_normal(component.mean, inverse).logpdf(steps)
    np.testing.assert_allclose(component.log_density(steps) - 3 * np.log(2 * np.pi), expected)


@pytest.mark.parametrize(("seed", "dtype"), [(0, "float64"), (1, "float64"), (2, "float32")])
def test_right_at_any_scale_and_in_float32(seed, dtype):
    data = linear_data(seed)
    posterior = bq.fit(linear, data, "pathfinder", seed=seed, dtype=dtype)
    assert_moments(posterior.draws["w"], *exact(data)[:2])
    assert posterior.diagnostics.verdict == "ok"


@pytest.mark.parametrize("seed", range(3))
def test_right_when_every_path_starts_at_the_mode(monkeypatch, seed):
    data = linear_data(seed)
    mean, sd, _ = exact(data)
    monkeypatch.setattr(bq.Problem, "initial_positions", lambda _, key, n: np.tile(mean, (n, 1)))
    assert_moments(bq.fit(linear, data, "pathfinder").draws["w"], mean, sd)


def test_modes_are_weighted_by_their_mass():
    posterior = bq.fit(shapes.two_modes, {}, bq.Pathfinder(num_paths=16))
    assert np.mean(posterior.draws["a"] > 0) == pytest.approx(0.7, abs=0.045)
    assert posterior.diagnostics.verdict == "ok"


@pytest.mark.slow
def test_a_funnel_is_bad():
    def funnel():
        log_scale = numpyro.sample("log_scale", dist.Normal(0, 1.5))
        numpyro.sample("a", dist.Normal(0, jnp.exp(log_scale)).expand([9]))

    with pytest.warns(bq.InferenceWarning):
        assert bq.fit(funnel, {}, "pathfinder").diagnostics.verdict == "bad"
