"""Posteriors with several modes. Each case is a model, its data, and a site's true mean and sd."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

RNG = np.random.default_rng(0)
NOISE, T, X = RNG.normal(size=60), RNG.uniform(0, 100, 60), RNG.normal(size=60)


def on_grid(grid, log_density):
    weights = special.softmax(log_density)
    mean = weights @ grid
    return mean, np.sqrt(weights @ (grid - mean) ** 2)


def squared(y):
    mu = numpyro.sample("mu", dist.Normal(30, 10))
    numpyro.sample("obs", dist.Normal((mu - 30) ** 2, 1), obs=y)


def periodic(t, y):
    period = numpyro.sample("mu", dist.LogNormal(3, 1))
    numpyro.sample("obs", dist.Normal(jnp.sin(2 * jnp.pi * t / period), 0.5), obs=y)


def periodic_case(period):
    y, grid = np.sin(2 * np.pi * T / period) + NOISE / 2, np.linspace(1, 100, 40_000)
    fits = -2 * np.sum((np.sin(2 * np.pi * T / grid[:, None]) - y) ** 2, axis=1)
    return (
        periodic,
        {"t": T, "y": y},
        on_grid(grid, fits + stats.lognorm(1, 0, np.e**3).logpdf(grid)),
    )


def product(x, y):
    mu, other = numpyro.sample("mu", dist.Normal(0, 2)), numpyro.sample("b", dist.Normal(0, 3))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    numpyro.sample("obs", dist.Normal(other * jnp.tanh(mu * x), noise), obs=y)


def two_classes(y):
    mu = numpyro.sample("mu", dist.Normal(0, 10).expand([2]))
    sd = numpyro.sample("sd", dist.Gamma(2, 2).expand([2]))
    weights = numpyro.sample("weights", dist.Dirichlet(np.full(2, 2.0)))
    classes = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(mu, sd))
    numpyro.sample("obs", classes, obs=y)


def cauchy(y):
    mu = numpyro.sample("mu", dist.Normal(0, 100))
    numpyro.sample("obs", dist.Cauchy(mu, 0.2), obs=y)


def cauchy_case():
    y, grid = np.concatenate([NOISE[:12] / 5, 40 + NOISE[:12] / 5]), np.linspace(-5, 45, 20_000)
    fits = stats.cauchy(grid[:, None], 0.2).logpdf(y).sum(axis=1)
    return cauchy, {"y": y}, on_grid(grid, fits + stats.norm(0, 100).logpdf(grid))


def either(weight, centre, width):
    parts = dist.Normal(jnp.array([0.0, centre]), jnp.array([1.0, width]))
    return dist.MixtureSameFamily(dist.Categorical(jnp.array([1 - weight, weight])), parts)


def two_priors(y):
    mu = numpyro.sample("mu", either(0.5, 200.0, 0.1))
    numpyro.sample("obs", dist.Normal(mu, 1e4), obs=y)


def needle(y):
    """Nine coordinates that the data pin down, and one with a narrow second mode."""
    rest = numpyro.sample("rest", dist.Normal(0, 10).expand([9]))
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    numpyro.factor("two", either(0.75, 15.0, 0.02).log_prob(mu))
    numpyro.sample("obs", dist.Normal(rest, 0.1), obs=y)


def needle_case():
    grid = np.linspace(-8, 16, 20_000)
    two = np.logaddexp(stats.norm.logpdf(grid), np.log(3) + stats.norm(15, 0.02).logpdf(grid))
    return needle, {"y": NOISE[:9]}, on_grid(grid, two + stats.norm(0, 10).logpdf(grid))


def hierarchy(y):
    """Centred, so with no finite mode, and with a sign that the data cannot tell."""
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(2))
    theta = numpyro.sample("theta", dist.Normal(mu**2, tau).expand([30]))
    numpyro.sample("obs", dist.Normal(theta, 0.6), obs=y)


# Relabelled, the first component is the lower one.
LOWER_CLASS = NOISE[25:].mean() / 2, NOISE[25:].std() / 2 / np.sqrt(33)
# Where a symmetry makes the mean known, the sd is only a rough yardstick.
CASES = {
    "squared": (squared, {"y": 25 + NOISE[:10]}, (30, 5)),
    "periodic": periodic_case(24),
    "short period": periodic_case(3.1),
    "sign flip": (product, {"x": X, "y": 3 * np.tanh(1.5 * X) + NOISE / 5}, (0, 1.5)),
    "label switch": (two_classes, {"y": NOISE / 2 + 6 * (np.arange(60) < 25)}, LOWER_CLASS),
    "cauchy": cauchy_case(),
    "two priors": (two_priors, {"y": NOISE[:3]}, (100, 100)),
    "needle": needle_case(),
    "hierarchy": (hierarchy, {"y": 9 + 1.5 * NOISE[:30]}, (0, 3)),
}
