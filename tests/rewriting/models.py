"""Small centred models of each kind that is rewritten, and their data."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

RNG = np.random.default_rng(0)
GROUP = RNG.integers(6, size=40)
X = RNG.normal(size=40)
Y = RNG.normal(size=6)[GROUP] + 0.5 * X + 0.7 * RNG.normal(size=40)
DATA = {"group": GROUP, "x": X, "y": Y}


def scale(name="sd"):
    return numpyro.sample(name, dist.HalfNormal(1))


def intercepts(group, y=None):
    mean, sd = numpyro.sample("mean", dist.Normal(0, 2)), scale()
    with numpyro.plate("groups", 6):
        a = numpyro.sample("a", dist.Normal(mean, sd))
    numpyro.sample("obs", dist.Normal(a[group], scale("noise")), obs=y)


def correlated(group, x, y=None):
    sd = numpyro.sample("sd", dist.HalfNormal(1).expand([2]).to_event(1))
    factor = sd[:, None] * numpyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    mean = numpyro.sample("mean", dist.Normal(0, 2).expand([2]).to_event(1))
    with numpyro.plate("groups", 6):
        a = numpyro.sample("a", dist.MultivariateNormal(mean, scale_tril=factor))
    numpyro.sample("obs", dist.Normal(a[group, 0] + a[group, 1] * x, 0.7), obs=y)


def walk(y=None):
    level = numpyro.sample("a", dist.GaussianRandomWalk(scale(), len(y)))
    numpyro.sample("obs", dist.Normal(level, scale("noise")), obs=y)


def autoregression(y=None):
    sd, memory = scale(), numpyro.sample("memory", dist.Uniform(-1, 1))

    def step(last, _):
        with numpyro.plate("series", 2):
            state = numpyro.sample("a", dist.Normal(memory * last, sd))
        return state, state

    states = scan(step, jnp.zeros(2), None, length=len(y) // 2)[1]
    numpyro.sample("obs", dist.Normal(states.ravel(), 0.7), obs=y)


def nested_and_heavy(group, y=None):
    """Every other family, each under the one before."""
    shrinkage = numpyro.sample("shrinkage", dist.HalfCauchy(scale()).expand([2]))
    sd = numpyro.sample("within", dist.LogNormal(0, shrinkage[0]))
    top = numpyro.sample("top", dist.ZeroSumNormal(shrinkage[1], (3,)))
    a = numpyro.sample("a", dist.StudentT(4, jnp.repeat(top, 2), sd))
    numpyro.sample("obs", dist.Normal(a[group], 0.7), obs=y)


def process(x, y=None):
    kernel = scale() ** 2 * jnp.exp(-jnp.abs(x[:10, None] - x[:10])) + 0.01 * jnp.eye(10)
    a = numpyro.sample("a", dist.MultivariateNormal(jnp.zeros(10), kernel))
    numpyro.sample("obs", dist.Normal(a, 0.7), obs=y[:10])


def exact_intercepts(data=DATA):
    """The means and sds of `intercepts`, and its log evidence, on a grid of its two scales."""
    logs = np.linspace(-9, 2, 220), np.linspace(-1.3, 0.9, 60)
    sd, noise = (np.exp(axis).ravel() for axis in np.meshgrid(*logs))
    design, y = np.eye(6)[data["group"]], data["y"]
    prior = 4 + sd[:, None, None] ** 2 * np.eye(6)
    covariance = design @ prior @ design.T + noise[:, None, None] ** 2 * np.eye(len(y))
    gain = prior @ design.T @ np.linalg.inv(covariance)
    log_p = -(np.linalg.solve(covariance, y) @ y + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    log_p += np.log(2 / np.pi * sd * noise) - (sd**2 + noise**2) / 2
    weights = np.exp(log_p) / np.exp(log_p).sum()
    within = np.diagonal(prior - gain @ design @ prior, axis1=1, axis2=2)
    moments = {}
    for name, mean, variance in ("a", gain @ y, within), ("sd", sd, 0), ("noise", noise, 0):
        centre = weights @ mean
        moments[name] = centre, np.sqrt(weights @ (variance + (mean - centre) ** 2))
    cell = np.prod([axis[1] - axis[0] for axis in logs])
    return moments, np.log(np.exp(log_p).sum() * cell)
