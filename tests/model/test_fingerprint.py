import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from bayesuq._jaxpr.fingerprint import fingerprint
from bayesuq._jaxpr.graph import trace
from bayesuq._runtime.programs import tracing

VARIANTS = [
    lambda a, b: a - b,
    lambda a, b: b - a,
    lambda a, b: a - a,
    lambda a, b: a * 0.5,
    lambda a, b: a * 0.5000001,
    lambda a, b: a**2,
    lambda a, b: a**3,
    lambda a, b: a.sum(0),
    lambda a, b: a.sum(1),
    lambda a, b: (a, b),
    lambda a, b: (b, a),
    lambda a, b: jax.nn.relu(a),
    lambda a, b: jax.nn.softplus(a),
    lambda a, b: jax.lax.scan(lambda total, row: (total + row, None), a[0], b)[0],
    lambda a, b: jax.lax.scan(lambda total, row: (total * row, None), a[0], b)[0],
    lambda a, b: jax.lax.scan(lambda total, row: (total * row, None), a[0], b, reverse=True)[0],
    lambda a, b: jax.lax.cond(a[0, 0] > 0, jnp.sin, jnp.cos, b),
    lambda a, b: jax.lax.cond(a[0, 0] > 0, jnp.cos, jnp.sin, b),
    lambda a, b: jnp.linalg.solve(a, b),
    lambda a, b: jax.checkpoint(jnp.sin, policy=lambda *_, **__: False)(a),
    lambda a, b: jax.checkpoint(jnp.cos, policy=lambda *_, **__: False)(a),
]


def text_of(function):
    with tracing(np.dtype("float64")):
        return fingerprint(trace(function, np.eye(2), np.eye(2))[0], None)


def test_programs_have_the_same_text_just_when_they_are_the_same():
    texts = [text_of(function) for function in VARIANTS]
    assert len(set(texts)) == len(VARIANTS)
    assert texts == [text_of(function) for function in VARIANTS]


def test_only_live_single_precision_counts():
    assert text_of(lambda a, b: a.astype(np.float32) + b).uses_float32
    assert not text_of(lambda a, b: (a.astype(np.float32), b)[1]).uses_float32


def test_analysing_a_model_again_lowers_nothing(monkeypatch):
    def model(x, y=None):
        rate = jax.nn.softplus(numpyro.sample("w", dist.StudentT(3).expand([2]))[x])
        numpyro.sample("obs", dist.Poisson(rate), obs=y)

    bq.Problem(model, {"x": [0, 1], "y": [1, 2]})
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda *_: pytest.fail("JAX would keep it"))
    assert bq.Problem(model, {"x": [1, 1], "y": [0, 5]}).size == 2
