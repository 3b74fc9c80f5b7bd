"""The models and rows behind `files/v1-<name>.nc`, saved by commit 1726fd3. They must never change.

`files/v1-answers.json` holds what that commit answered to each of `QUESTIONS`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

import bayesuq as bq


def hierarchy(town, count, x, y=None):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    with numpyro.plate("towns", count):
        effect = numpyro.sample("effect", dist.Normal(mean, spread))
    numpyro.sample("obs", dist.Normal(effect[town] + slope * x, 0.5), obs=y)


def series(y):
    shock = numpyro.sample("shock", dist.LogNormal(-1, 0.3))

    def step(last, value):
        level = numpyro.sample("level", dist.Normal(last, shock))
        numpyro.sample("obs", dist.Normal(level, 0.5), obs=value)
        return level, None

    scan(step, 0.0, y)


def gaps(y):
    slope = numpyro.sample("slope", dist.Normal(0.5, 0.3))

    def step(last, value):
        normal = dist.Normal(slope * last, 0.5)
        return numpyro.sample("obs", normal, obs=value, obs_mask=~jnp.isnan(value)), None

    scan(step, 0.0, y)


def discrete(x, y=None):
    share = numpyro.sample("share", dist.Beta(2, 2))
    jump = numpyro.sample("jump", dist.Normal(3, 0.5))
    with numpyro.plate("rows", len(x)):
        high = numpyro.sample("high", dist.Bernoulli(share))
        numpyro.sample("obs", dist.Normal(x + jump * high, 0.5), obs=y)


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(4)(x))
        return nn.Dense(3)(nn.tanh(x))


def network():
    """The architecture alone: the trained weights and running statistics come from the file."""
    shapes = jax.eval_shape(Classifier().init, jax.random.key(0), np.zeros((1, 2), np.float32))
    variables = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.5, leaf.dtype), shapes)
    return bq.Network(Classifier(), variables, layers="last")


MODELS = {
    "hierarchy": lambda: hierarchy,
    "series": lambda: series,
    "gaps": lambda: gaps,
    "discrete": lambda: discrete,
    "network": network,
    "mlp": lambda: bq.MLP(hidden_sizes=(4,)),
}
POINTS = np.array([[-1.0, 0.5], [0.0, 0.0], [2.0, -1.0]])
# For each file and question: how to ask it, and whether the answer draws latents afresh.
QUESTIONS = {
    "hierarchy": {
        "known towns": (lambda p: p.predict({"town": ["York", "Bath"], "x": [0.0, 1.0]}), False),
        "new town": (lambda p: p.predict({"town": ["Ayr"], "x": [0.0], "count": 5}), True),
    },
    "series": {
        "fitted": (lambda p: p.predict(), False),
        "forecast": (lambda p: p.forecast(steps=3), True),
    },
    "gaps": {
        "fitted": (lambda p: p.predict(), True),
        "forecast": (lambda p: p.forecast(steps=3), True),
    },
    "discrete": {
        "fitted": (lambda p: p.predict(), True),
        "new rows": (lambda p: p.predict({"x": [-1.0, 2.0]}), True),
    },
    "network": {"new rows": (lambda p: p.predict({"x": POINTS}), False)},
    "mlp": {"new rows": (lambda p: p.predict({"x": POINTS}), False)},
}
