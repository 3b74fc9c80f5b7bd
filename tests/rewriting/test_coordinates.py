"""Each rewriting against the model as written, by dense algebra and automatic differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from bayesuq._conditioning.precision import (
    Sparsity,
    correlate,
    factorise,
    gradient_and_precision,
    half_log_determinant,
    whiten,
)
from bayesuq._model.bound import bind
from bayesuq._model.source import read_source
from bayesuq._rewriting.centring import Learnt, centrable, non_centred
from bayesuq._rewriting.integrated import INTEGRATE
from bayesuq._rewriting.location_scale import PseudoData
from bayesuq._rewriting.pipeline import rewritten
from tests.rewriting import models

KEY = np.zeros(2, np.uint32)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def bound_to(model, data=models.DATA, **settings):
    return bind(read_source(model, data, **settings))


def run(bound, function, *inputs):
    return bound.compile(function, *inputs, bound.data, quick=True).numpy(*inputs, bound.data)


def _change_of_variables(moved, position, data):
    def to_model(position):
        return moved.coordinates.to_model(moved.source.function, position, KEY, data)

    slopes, claimed = jax.jacfwd(to_model, has_aux=True)(position)
    back = moved.coordinates.locate(moved.source.function, moved.sites(position, data), data)
    return jnp.linalg.slogdet(slopes)[1], claimed, back


@pytest.mark.parametrize(
    "model",
    [
        models.nested_and_heavy,
        models.walk,
        *slow(models.correlated, models.autoregression, models.process),
    ],
)
def test_any_centring_has_the_jacobian_that_it_claims_and_can_be_undone(model):
    bound, rng = bound_to(model), np.random.default_rng(1)
    names = centrable(bound)
    shapes = {name: bound.layout[name].shape for name in names}
    pseudo = {n: PseudoData(rng.exponential(3, s), rng.normal(size=s)) for n, s in shapes.items()}
    moved = non_centred(bound, names).with_state(Learnt(pseudo))
    position = rng.uniform(-1, 1, bound.size)
    actual, claimed, back = run(moved, _change_of_variables, position)
    assert "a" in names
    np.testing.assert_allclose(claimed, actual, rtol=1e-8)
    np.testing.assert_allclose(back, position, atol=1e-8)


def _derivatives(bound, position, data):
    value, gradient = jax.value_and_grad(bound.log_density)(position, data)
    return value, gradient, jax.hessian(bound.log_density)(position, data)


@pytest.mark.long
@pytest.mark.parametrize(
    "model", [models.intercepts, *slow(models.correlated, models.walk, models.autoregression)]
)
def test_integrating_out_gives_the_dense_gaussian_integral(model):
    bound = bound_to(model, weights=np.arange(40) % 3 if model is models.intercepts else None)
    moved = rewritten(bound, {"latents"}).bound
    assert "a" not in moved.layout
    effects = np.arange(bound.layout["a"].start, bound.layout["a"].stop)

    def integral(kept):
        position = np.insert(kept, effects[0], np.zeros(len(effects)))
        value, gradient, hessian = run(bound, _derivatives, position)
        precision, slope = -hessian[np.ix_(effects, effects)], gradient[effects]
        volume = -np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
        return value + slope @ np.linalg.solve(precision, slope) / 2 + volume

    kept = np.random.default_rng(2).uniform(-1, 1, moved.size)
    value, gradient = moved.value_and_grad(kept)
    slopes = [(integral(kept + h) - integral(kept - h)) / 2e-5 for h in 1e-5 * np.eye(len(kept))]
    np.testing.assert_allclose(value, integral(kept), rtol=1e-10)
    np.testing.assert_allclose(gradient, slopes, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("banded", [True, *slow(False)])
def test_a_sparse_precision_with_a_border_solves_as_the_dense_one_does(banded):
    sparsity = Sparsity((("a", (5, 2)),), (("b", (2,)),), banded, (0,))
    rng, group = np.random.default_rng(3), np.r_[np.tile(np.arange(5), 2), -1, -1]
    allowed = (np.abs(group[:, None] - group) <= banded) | (group < 0) | (group[:, None] < 0)
    noise, vector = rng.normal(size=(12, 12)), rng.normal(size=12)
    dense = allowed * (noise + noise.T) + 12 * np.eye(12)

    @jax.jit
    def solve(vector):
        _, precision = gradient_and_precision(lambda x: -x @ dense @ x / 2, vector, sparsity, 1)
        factor = factorise(precision)
        return correlate(factor, whiten(factor, vector)), half_log_determinant(factor)

    with jax.enable_x64():
        solution, half = jax.device_get(solve(vector))
    np.testing.assert_allclose(solution, np.linalg.solve(dense, vector), rtol=1e-10)
    np.testing.assert_allclose(2 * half, np.linalg.slogdet(dense)[1], rtol=1e-10)


def _effects_with(likelihood):
    def model(group, y=None):
        a = numpyro.sample("a", dist.Normal(0, models.scale()).expand([6]))
        numpyro.sample("obs", likelihood(a[group]), obs=y)

    return model


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda a: dist.StudentT(3, a, 1),
        lambda a: dist.Normal(jnp.minimum(a, 50), 1),
        lambda a: dist.Normal(a * a, 1),
        lambda a: dist.Normal(0, jnp.exp(a)),
    ],
)
def test_effects_that_are_not_shown_to_be_gaussian_are_not_integrated(likelihood):
    assert not INTEGRATE.is_likely(bound_to(_effects_with(likelihood)))
    assert INTEGRATE.is_likely(bound_to(_effects_with(lambda a: dist.Normal(2 * a - 1, 1))))


def test_a_wrong_guess_at_the_sparsity_is_dropped():
    bound = bound_to(_effects_with(lambda a: dist.Normal(a + 0.1 * a[0], 1)))
    assert INTEGRATE.is_likely(bound)
    assert not rewritten(bound, {"latents"}).applied


def regression(group, x, keep, y=None):
    a = numpyro.sample("a", dist.Normal(0, models.scale()).expand([100]))
    slope = numpyro.sample("slope", dist.StudentT(3, 0, 1))
    mean = 1e6 + a[group] + slope * x
    numpyro.sample("obs", dist.Normal(mean, models.scale("noise")).mask(keep), obs=y)


def votes(group, x, y=None):
    a = numpyro.sample("a", dist.Normal(0, models.scale()).expand([100]))
    numpyro.sample("obs", dist.Bernoulli(logits=a[group] + x), obs=y)


@pytest.mark.parametrize(("model", "note"), [(regression, "sufficient"), (votes, "merged")])
def test_compressed_rows_give_the_same_density(model, note):
    rng = np.random.default_rng(4)
    data = {"group": rng.integers(100, size=12000), "x": rng.integers(3, size=12000) - 1.0}
    data |= {"keep": rng.random(12000) < 0.9, "y": rng.integers(2, size=12000)}
    data["y"] = data["y"] + 1e6 * (model is regression)
    bound = bound_to(model, data, weights=rng.exponential(size=12000))
    compressed = rewritten(bound, {"rows"})
    position = rng.uniform(-1, 1, bound.size)
    fast, plain = (
        compressed.bound.value_and_grad(position),
        bound.value_and_grad(position),
    )
    assert note in compressed.notes[0]
    np.testing.assert_allclose(np.hstack(fast), np.hstack(plain), rtol=1e-7, atol=1e-6)
