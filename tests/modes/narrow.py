"""One posterior with a wide and a narrow mode, in many spellings, and its exact answer."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from scipy import special, stats

PRIOR_SD = 3.0


def _stacked(theta, centres, widths, weights):
    return jnp.log(weights) + norm.logpdf(theta, centres, widths[:, None]).sum(axis=1)


def _of_two(function):
    return lambda *arguments: function(*_stacked(*arguments))


def _by_hand(*arguments):
    parts = _stacked(*arguments)
    return parts.max() + jnp.log(jnp.exp(parts - parts.max()).sum())


def _densities(theta, centres, widths):
    return norm.pdf(theta, centres, widths[:, None]).prod(axis=1)


def _in_a_loop(*arguments):
    def add(total, component):
        return jnp.logaddexp(total, _stacked(arguments[0], *(a[None] for a in component))[0]), None

    return jax.lax.scan(add, -1e30, arguments[1:])[0]


def _same_family(theta, centres, widths, weights):
    parts = dist.Normal(centres, widths[:, None]).to_event(1)
    return dist.MixtureSameFamily(dist.Categorical(weights), parts).log_prob(theta)


def _general(theta, centres, widths, weights):
    unit = jnp.eye(len(theta))
    parts = [dist.MultivariateNormal(c, w**2 * unit) for c, w in zip(centres, widths, strict=True)]
    return dist.MixtureGeneral(dist.Categorical(weights), parts).log_prob(theta)


SPELLINGS = {
    "logaddexp": _of_two(jnp.logaddexp),
    "base two": _of_two(lambda a, b: np.log(2) * jnp.logaddexp2(a / np.log(2), b / np.log(2))),
    "softplus": _of_two(lambda a, b: a + jax.nn.softplus(b - a)),
    "softplus, reversed": _of_two(lambda a, b: b + jax.nn.softplus(a - b)),
    "log sigmoid": _of_two(lambda a, b: a - jax.nn.log_sigmoid(a - b)),
    "log1p": _of_two(lambda a, b: a + jnp.log1p(jnp.exp(b - a))),
    "exponentials": _of_two(lambda a, b: jnp.log(jnp.exp(a) + jnp.exp(b) + 1e-300)),
    "maximum": _of_two(jnp.maximum),
    "least energy": _of_two(lambda a, b: -0.5 * jnp.minimum(-2 * a, -2 * b)),
    "where": _of_two(lambda a, b: jnp.where(a > b, a, b)),
    "logsumexp": lambda *arguments: logsumexp(_stacked(*arguments)),
    "weighted logsumexp": lambda t, c, s, w: logsumexp(_stacked(t, c, s, w**0), b=w),
    "reduce": lambda *arguments: jnp.logaddexp.reduce(_stacked(*arguments)),
    "checkpoint": jax.checkpoint(lambda *arguments: logsumexp(_stacked(*arguments))),
    "by hand": _by_hand,
    "densities": lambda t, c, s, w: jnp.log(jnp.sum(w * _densities(t, c, s))),
    "dot product": lambda t, c, s, w: jnp.log(w @ _densities(t, c, s)),
    "loop": _in_a_loop,
    "same family": _same_family,
    "general": _general,
}


def _theta(centres):
    return numpyro.sample("theta", dist.Normal(0, PRIOR_SD).expand(centres.shape[1:]).to_event())


def as_factor(spelling):
    def model(centres, widths, weights):
        numpyro.factor("parts", spelling(_theta(centres), centres, widths, weights))

    return model


def as_prior(centres, widths, weights):
    parts = dist.Normal(centres, widths[:, None]).to_event(1)
    theta = numpyro.sample("theta", dist.MixtureSameFamily(dist.Categorical(weights), parts))
    numpyro.sample("obs", dist.Normal(theta, PRIOR_SD), obs=jnp.zeros(theta.shape))


def as_likelihood(centres, widths, weights):
    parts = dist.Normal(_theta(centres) - centres, widths[:, None]).to_event(1)
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), parts)
    numpyro.sample("obs", mixture, obs=jnp.zeros(centres.shape[1]))


def as_discrete_latent(centres, widths, weights):
    theta, which = _theta(centres), numpyro.sample("which", dist.Categorical(weights))
    numpyro.factor("part", norm.logpdf(theta, centres[which], widths[which]).sum())


MODELS = {name: as_factor(spelling) for name, spelling in SPELLINGS.items()} | {
    "prior": as_prior,
    "likelihood": as_likelihood,
    "discrete latent": as_discrete_latent,
}


def two_modes(size, width, share, distance=2.0):
    """Data under which a mode of this width, at (2, -2, 2, ...), holds this share of the mass."""
    centres = np.outer([0, distance], (-1.0) ** np.arange(size))
    data = {"centres": centres, "widths": np.array([1, width]), "weights": np.ones(2)}
    weights = special.softmax(np.log([1 - share, share]) - log_masses(data))
    return data | {"weights": weights}


def log_masses(data):
    spread = np.hypot(PRIOR_SD, data["widths"])[:, None]
    return np.log(data["weights"]) + stats.norm(0, spread).logpdf(data["centres"]).sum(axis=1)


def exact_draws(data, shares, random, count=4000):
    """Draws, (count, size), from the modes in these proportions."""
    which = random.choice(len(shares), count, p=shares)
    pull = (PRIOR_SD**2 / (PRIOR_SD**2 + data["widths"] ** 2))[which, None]
    return random.normal(pull * data["centres"][which], np.sqrt(pull) * data["widths"][which, None])
