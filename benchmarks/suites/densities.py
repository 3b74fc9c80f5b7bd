"""Microseconds for a gradient of each common family's regression, beside NumPyro's own."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.nn import sigmoid, softmax
from numpyro.infer.util import potential_energy

from benchmarks.harness import measure, timed

ROWS, GRADIENTS = 1000, 300
_CLASSES, _RING = np.arange(4) / 4, np.roll(np.eye(100), 1, axis=0)
# Each takes the linear predictor and a positive parameter.
FAMILIES = {
    "Normal": lambda eta, s: dist.Normal(eta, s),
    "StudentT": lambda eta, s: dist.StudentT(3 + s, eta, s),
    "Gamma": lambda eta, s: dist.Gamma(s, s / jnp.exp(eta)),
    "Beta": lambda eta, s: dist.BetaProportion(sigmoid(eta), 5 + s),
    "Weibull": lambda eta, s: dist.Weibull(jnp.exp(eta), s),
    "Bernoulli, logits": lambda eta, s: dist.Bernoulli(logits=eta),
    "Bernoulli, probs": lambda eta, s: dist.Bernoulli(sigmoid(eta)),
    "Binomial, logits": lambda eta, s: dist.Binomial(20, logits=eta),
    "Binomial, probs": lambda eta, s: dist.Binomial(20, sigmoid(eta)),
    "Categorical, logits": lambda eta, s: dist.Categorical(logits=eta[:, None] * _CLASSES),
    "Categorical, probs": lambda eta, s: dist.Categorical(softmax(eta[:, None] * _CLASSES)),
    "OrderedLogistic": lambda eta, s: dist.OrderedLogistic(eta, s * _CLASSES),
    "Poisson": lambda eta, s: dist.Poisson(jnp.exp(eta)),
    "NegativeBinomial2": lambda eta, s: dist.NegativeBinomial2(jnp.exp(eta), s),
    "ZeroInflatedNegativeBinomial2": lambda eta, s: dist.ZeroInflatedNegativeBinomial2(
        jnp.exp(eta), s, gate=0.3
    ),
    "BetaBinomial": lambda eta, s: dist.BetaBinomial(s * sigmoid(eta), s * sigmoid(-eta), 20),
}


def _regression(family, x, y=None):
    eta = x @ numpyro.sample("beta", dist.Normal().expand([x.shape[1]]))
    numpyro.sample("obs", FAMILIES[family](eta, numpyro.sample("s", dist.HalfNormal())), obs=y)


def _correlated(x, y):
    factor = numpyro.sample("factor", dist.LKJCholesky(3, 2.0))
    numpyro.sample("obs", dist.MultivariateNormal(x, scale_tril=factor), obs=y)


def _areas(x, y):
    field = numpyro.sample("field", dist.CAR(0.0, numpyro.sample("rho", dist.Beta(2, 2)), 1.0, x))
    numpyro.sample("obs", dist.Normal(field), obs=y)


def _problem(family: str) -> tuple:
    random = np.random.default_rng(0)
    if family == "LKJCholesky":
        return _correlated, {"x": np.zeros((30, 3)), "y": random.normal(size=(30, 3))}
    if family == "CAR":
        return _areas, {"x": _RING + _RING.T, "y": random.normal(size=100)}
    x = random.normal(size=(ROWS, 3))
    y = jax.jit(lambda eta: FAMILIES[family](eta, 2.0).sample(jax.random.key(0)))(x.mean(axis=1))
    return partial(_regression, family), {"x": x, "y": np.asarray(y)}


def _in_a_loop(density, start, data, prepare=lambda function, start: function) -> tuple:
    """Microseconds a gradient as a sampler takes them, and where the values and gradients led."""

    def loop(start, data):
        both = prepare(lambda at: jax.value_and_grad(density)(at, data), start)

        def step(_, at):
            value, gradient = both(at)
            return at + 1e-9 * (value + gradient)

        return jax.lax.fori_loop(0, GRADIENTS, step, start)

    compiled, times = jax.jit(loop).lower(start, data).compile(), []
    for _ in range(5):
        with timed() as spent:
            end = compiled(start, data).block_until_ready()
        times.append(spent["seconds"])
    return 1e6 * min(times) / GRADIENTS, end


def _numpyro_density(model, layout, position, data):
    sites = {name: position[at.start : at.stop].reshape(at.shape) for name, at in layout.items()}
    return -potential_energy(model, (), data, sites)


def gradients() -> dict:
    import bayesuq as bq
    from bayesuq._jaxpr.hoisting import hoisted

    numpyro.enable_x64()
    rows = []
    for family in [*FAMILIES, "LKJCholesky", "CAR"]:
        model, data = _problem(family)
        problem = bq.Problem(model, data)
        peer, start = partial(_numpyro_density, model, problem.layout), np.full(problem.size, 0.3)
        ours, value = _in_a_loop(problem.log_density, start, problem.data, hoisted)
        theirs, expected = _in_a_loop(peer, start, data)
        is_right = np.allclose(value, expected, rtol=0, atol=1e-9)
        rows.append({"family": family, "bayesuq": ours, "numpyro": theirs, "right": is_right})
    return {"rows": rows}


def run() -> Iterator[dict]:
    yield from measure(gradients)["rows"]


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    ratio = (table["numpyro"] / table["bayesuq"]).where(table["right"])
    yield table.assign(ratio=ratio).set_index("family").drop(columns="right")
