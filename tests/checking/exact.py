"""Posteriors in closed form, as methods, so that the checks are tested and not a sampler."""

from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import bayesuq as bq
from bayesuq._methods.problem import bound_model

PRIOR_VARIANCE, SHAPE, RATE = 100.0, 2.0, 2.0


def regression(x, y=None):
    variance = numpyro.sample("variance", dist.InverseGamma(SHAPE, RATE))
    beta = numpyro.sample("beta", dist.Normal(0, (PRIOR_VARIANCE * variance) ** 0.5).expand([2]))
    numpyro.sample("obs", dist.Normal(beta[0] + beta[1] * x, variance**0.5), obs=y)


def conjugate(x, y):
    """The posterior of `regression`: the mean and scale matrix of beta, and the variance's law."""
    design = np.column_stack([np.ones_like(x), x])
    scale = np.linalg.inv(design.T @ design + np.eye(2) / PRIOR_VARIANCE)
    mean = scale @ design.T @ y
    return mean, scale, SHAPE + len(y) / 2, RATE + (y @ y - y @ design @ mean) / 2


def exact_loo(x, y):
    scores = []
    for row in range(len(y)):
        mean, scale, shape, rate = conjugate(np.delete(x, row), np.delete(y, row))
        point = np.array([1, x[row]])
        spread = np.sqrt(rate / shape * (1 + point @ scale @ point))
        scores.append(stats.t(2 * shape, point @ mean, spread).logpdf(y[row]))
    return np.array(scores)


@dataclass(frozen=True)
class Exact(bq.Method):
    """Vouches for the draws that `draw(rng, count, **arguments)` gives, (count, size)."""

    draw: object
    num_draws: int = 2000

    def run(self, problem, key):
        arguments = bound_model(problem).arguments.values
        positions = self.draw(np.random.default_rng(key), self.num_draws, **arguments)
        return bq.Approximation(positions[None], checks=(bq.Check("exact", 0, 0, True, "", True),))


def draw_regression(rng, count, x, y, **_):
    mean, scale, shape, rate = conjugate(x, y)
    variance = rate / rng.gamma(shape, size=(count, 1))
    beta = mean + np.sqrt(variance) * rng.multivariate_normal(np.zeros(2), scale, count)
    return np.hstack([np.log(variance), beta])


def counts(y=None):
    rate = numpyro.sample("rate", dist.Gamma(1, 0.1))
    numpyro.sample("obs", dist.Poisson(rate), obs=y)


def draw_counts(rng, count, y):
    return np.log(rng.gamma(1 + y.sum(), 1 / (0.1 + len(y)), (count, 1)))


@dataclass(frozen=True)
class Scattered(bq.Method):
    """Arbitrary draws, for tests that need a fit and no posterior."""

    def run(self, problem, key):
        positions = np.random.default_rng(key).normal(0, 0.3, (2, 150, problem.size))
        return bq.Approximation(positions, markov=True)
