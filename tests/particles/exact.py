"""Models whose evidence is known, each with its data and the log of that evidence."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from scipy import special, stats

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 3)) @ [[1, 0.9, 0], [0, 0.3, 0], [0, 0, 20]]
Y = X @ [1, -1, 0.1] + RNG.normal(size=30)
GROUP = np.arange(30) % 10
COUNTS = RNG.poisson(np.exp(RNG.normal(1, 0.7, 10))[GROUP])
SCALES = (np.arange(400) + 0.5) / 80


def gaussian(covariance, y):
    return stats.multivariate_normal(np.zeros(len(y)), covariance).logpdf(y)


def over_half_normal(log_likelihood):
    terms = [log_likelihood(scale) for scale in SCALES] + stats.halfnorm.logpdf(SCALES)
    return special.logsumexp(terms) - np.log(80)


def regression(x, y):
    w = numpyro.sample("w", dist.Normal(0, 2).expand([3]))
    numpyro.sample("obs", dist.Normal(x @ w, 1), obs=y)


def regression_moments():
    covariance = np.linalg.inv(X.T @ X + np.eye(3) / 4)
    return covariance @ X.T @ Y, covariance


def shares(counts):
    p = numpyro.sample("p", dist.Dirichlet(jnp.full(3, 0.5)))
    numpyro.sample("obs", dist.Multinomial(9, p), obs=counts)


def hierarchy(group, y):
    mean, sd = numpyro.sample("mean", dist.Normal(0, 2)), numpyro.sample("sd", dist.HalfNormal())
    effects = numpyro.sample("effects", dist.Normal(mean, sd).expand([10]))
    numpyro.sample("obs", dist.Normal(effects[group], 2), obs=y)


def count_hierarchy(group, y):
    effects = dist.Normal(1, numpyro.sample("sd", dist.HalfNormal())).expand([10])
    numpyro.sample("obs", dist.Poisson(jnp.exp(numpyro.sample("effects", effects)[group])), obs=y)


def counts_given(scale):
    nodes = np.linspace(-7, 7, 561)
    terms = stats.poisson(np.exp(1 + scale * nodes)[:, None]).logpmf(COUNTS)
    groups = terms.reshape(-1, 3, 10).sum(axis=1) + stats.norm.logpdf(nodes)[:, None]
    return np.sum(special.logsumexp(groups, axis=0) + np.log(nodes[1] - nodes[0]))


def walk(y):
    sd = numpyro.sample("sd", dist.HalfNormal())

    def step(last, _):
        level = numpyro.sample("level", dist.Normal(last, sd))
        return level, level

    numpyro.sample("obs", dist.Normal(scan(step, 0.0, None, length=len(y))[1], 2), obs=y)


def classes(y):
    mean = numpyro.sample("mean", dist.Normal(0, 2))
    with numpyro.plate("rows", len(y)):
        is_shifted = numpyro.sample("is_shifted", dist.Bernoulli(0.3))
        numpyro.sample("obs", dist.Normal(mean * is_shifted, 2), obs=y)


def classes_evidence():
    grid = np.linspace(-12, 12, 2401)
    rows = 0.3 * stats.norm(grid[:, None], 2).pdf(Y) + 0.7 * stats.norm(0, 2).pdf(Y)
    return special.logsumexp(np.log(rows).sum(axis=1) + stats.norm(0, 2).logpdf(grid)) - np.log(100)


SAME_GROUP, STEPS = GROUP[:, None] == GROUP, np.minimum.outer(*[np.arange(1, 31)] * 2)
CASES = {
    "regression": (regression, {"x": X, "y": Y}, gaussian(4 * X @ X.T + np.eye(30), Y)),
    "gaps": (
        regression,
        {"x": X, "y": np.where(np.arange(30) < 25, Y, np.nan)},
        gaussian(4 * X[:25] @ X[:25].T + np.eye(25), Y[:25]),
    ),
    "simplex": (
        shares,
        {"counts": np.array([7, 2, 0])},
        stats.dirichlet_multinomial.logpmf([7, 2, 0], [0.5] * 3, 9),
    ),
    "hierarchy": (
        hierarchy,
        {"group": GROUP, "y": Y},
        over_half_normal(lambda sd: gaussian(4 + sd**2 * SAME_GROUP + 4 * np.eye(30), Y)),
    ),
    "counts": (count_hierarchy, {"group": GROUP, "y": COUNTS}, over_half_normal(counts_given)),
    "walk": (
        walk,
        {"y": Y},
        over_half_normal(lambda sd: gaussian(sd**2 * STEPS + 4 * np.eye(30), Y)),
    ),
    "classes": (classes, {"y": Y}, classes_evidence()),
}
