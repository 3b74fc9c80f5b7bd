"""Maps in the basis of their prior, where each spelling must give standard normal coordinates."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from bayesuq._model.bound import bind
from bayesuq._model.source import read_source
from bayesuq._rewriting import markov_fields
from bayesuq._rewriting.pipeline import rewritten

SIZE = 12
RING = np.roll(np.eye(SIZE), 1, 0) + np.roll(np.eye(SIZE), -1, 0)
RING[0, 5] = RING[5, 0] = 1
FREE = dist.ImproperUniform(dist.constraints.real, (), (SIZE,))


def proper(adjacency):
    sd, rho = numpyro.sample("sd", dist.LogNormal()), numpyro.sample("rho", dist.Uniform())
    numpyro.sample("a", dist.CAR(3.0, rho, sd**-2, adjacency))


def by_factor(adjacency):
    sd, a = numpyro.sample("sd", dist.LogNormal()), numpyro.sample("a", FREE)
    first, second = np.nonzero(np.triu(RING))
    numpyro.factor("map", -jnp.sum((a[first] - a[second]) ** 2) / 2 / sd**2 - 11 * jnp.log(sd))
    numpyro.sample("level", dist.Normal(a.sum(), 0.1), obs=0.0)


def robust(adjacency):
    a = numpyro.sample("a", FREE)
    numpyro.factor("map", dist.Cauchy().log_prob(a @ adjacency).sum())


def centred(model):
    return rewritten(bind(read_source(model, {"adjacency": RING})), {"coordinates"})


@pytest.mark.parametrize("model", [proper, by_factor])
def test_a_map_s_prior_is_white_whatever_its_scale(model):
    bound = centred(model).bound
    point = np.random.default_rng(0).normal(size=bound.size)
    value, gradient = bound.value_and_grad(point)
    np.testing.assert_allclose(gradient[-SIZE:], -point[-SIZE:], atol=0.01)
    if model is proper:
        normal = stats.norm.logpdf(np.delete(point, 1)).sum()
        assert value == pytest.approx(normal + stats.logistic.logpdf(point[1]), abs=0.01)


def test_a_prior_that_is_not_gaussian_is_left_alone():
    assert not centred(robust).applied


def lattice(side):
    line = np.eye(side, k=1) + np.eye(side, k=-1)
    return np.kron(line, np.eye(side)) + 2 * np.kron(np.eye(side), line)


def test_a_large_map_s_neighbours_give_numpyros_density_and_gradient():
    bound = bind(read_source(proper, {"adjacency": lattice(15)}))
    pipeline = rewritten(bound, {"rows"})
    assert "lists of neighbours" in pipeline.notes[0]
    point = 8 * np.random.default_rng(0).normal(size=bound.size)
    for found, expected in zip(
        pipeline.bound.value_and_grad(point), bound.value_and_grad(point), strict=True
    ):
        np.testing.assert_allclose(found, expected, 1e-9)


def test_an_adjacency_that_a_latent_moves_is_not_listed():
    def learnt(adjacency):
        proper(adjacency ** numpyro.sample("power", dist.LogNormal()))

    assert not rewritten(bind(read_source(learnt, {"adjacency": lattice(15)})), {"rows"}).applied


def test_a_map_too_large_for_a_basis_is_still_scaled_by_its_prior(monkeypatch):
    monkeypatch.setattr(markov_fields, "_MOST", SIZE - 1)
    bound = centred(by_factor).bound
    point = np.random.default_rng(0).normal(size=bound.size)
    point[-SIZE:] -= point[-SIZE:].mean()
    narrow, narrower = (bound.value_and_grad([scale, *point[1:]])[1][1:] for scale in (-8, -12))
    np.testing.assert_allclose(narrow, narrower, rtol=0.01, atol=0.01)
