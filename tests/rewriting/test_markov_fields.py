"""Maps in the basis of their prior, where each spelling must give standard normal coordinates."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from bayesuq._model.bound import bind
from bayesuq._model.source import read_source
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
