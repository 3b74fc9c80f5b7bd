"""One list of spellings for every domain, against the non-zeros of derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import solve_triangular

import bayesuq as bq
from bayesuq._jaxpr import known_forms
from bayesuq._jaxpr.degrees import Degrees
from bayesuq._jaxpr.elements import DATA, FREE, follow_elements, tracked
from bayesuq._jaxpr.graph import pair, trace
from bayesuq._jaxpr.origins import Dataflow, Origin
from bayesuq._jaxpr.rows import Flow, RowFlow
from bayesuq._jaxpr.tags import tagged
from bayesuq._runtime.programs import tracing

X, W = np.random.default_rng(0).uniform(0.5, 1, (5, 2)), np.array([0.7, -0.4])
LOWER = np.array([[2.0, 0.0], [0.5, 1.0]])


def looped(x, w):
    return lax.scan(lambda carry, row: (carry + row @ w,) * 2, 0.0, x)[1]


def scattered(x, w):
    return jnp.zeros_like(x).at[jnp.arange(len(x)), jnp.zeros(len(x), int)].set(x @ w).sum(1)


SPELLINGS = {
    "product": lambda x, w: x @ w,
    "tile": lambda x, w: (jnp.tile(w, (len(x), 1)) * x).sum(1),
    "triangular solve": lambda x, w: x @ solve_triangular(LOWER, w, lower=True),
    "solve": lambda x, w: x @ jnp.linalg.solve(LOWER, w),
    "scatter": scattered,
    "where": lambda x, w: jnp.where(x[:, 0] > 0.7, w[0] * x[:, 0], w[1] * x[:, 1]),
    "map": lambda x, w: lax.map(lambda row: row @ w, x),
    "checkpoint": lambda x, w: jax.checkpoint(jnp.dot)(x, tagged(w, "w")),
    "square": lambda x, w: jax.jit(jnp.square)(x @ w),
    "branch": lambda x, w: lax.cond(w[0] > 0, jnp.sin, jnp.cos, x @ w),
    "softplus": lambda x, w: jax.nn.softplus(x @ w),
    "cumulative": lambda x, w: jnp.cumsum(x @ w),
    "scan": looped,
    "lag": lambda x, w: jnp.append(0.0, (x @ w)[:-1]),
    "centred": lambda x, w: (x - x.mean(0)) @ w,
}


@pytest.fixture(params=SPELLINGS)
def function(request):
    with tracing(np.dtype(float)):
        yield SPELLINGS[request.param]


def rows_read(function):
    """(outputs, rows) where the Jacobian is not zero."""
    return np.abs(jax.jit(jax.jacfwd(function))(X, W)).sum(axis=-1) > 0


def test_origins_name_just_the_inputs_that_are_read(function):
    graph = trace(lambda x, w, idle: function(x, w), X, W, W)[0]
    (found,) = Dataflow().through(graph, [frozenset({Origin("input", n)}) for n in "xwi"])
    assert {each.name for each in found if each.kind == "input"} == {"x", "w"}


def test_degrees_are_those_of_the_last_derivative_that_is_not_zero(function):
    def along(t):
        return function(X, W + t * W[::-1])

    second = jax.jacfwd(jax.jacfwd(along))
    higher = jax.jit(lambda t: (second(t), jax.jacfwd(second)(t)))(0.0)
    expected = np.inf if np.any(higher[1]) else 2 if np.any(higher[0]) else 1
    assert Degrees().through(trace(function, X, W)[0], [0.0, 1.0]) == [expected]


def test_elements_cover_the_jacobian_and_are_tight_on_its_diagonal(function):
    def spans(x, w):
        return follow_elements(
            function, tracked(x, [np.arange(5)[:, None]], DATA), tracked(w, [None], FREE)
        )

    span, read = np.asarray(jax.jit(spans)(X, W)), rows_read(function)
    covered = (-span[0][:, None] <= np.arange(5)) & (np.arange(5) <= span[1][:, None])
    assert not (read & ~covered).any()
    assert np.array_equal(covered, np.eye(5)) == np.array_equal(read, np.eye(5))


def test_rows_are_apart_just_where_the_jacobian_is_diagonal(function):
    short, long = (trace(function, np.ones((size, 2)), W)[0] for size in (11, 17))
    pair(short, long)
    own = frozenset({Origin("argument", "x")})
    (flow,) = RowFlow().through(short, [Flow(own), Flow()])
    assert (flow.spent == own) == np.array_equal(rows_read(function), np.eye(5))


def test_a_primitive_that_lost_its_name_is_refused(monkeypatch):
    monkeypatch.setattr(known_forms, "_EXPECTED", {*known_forms._EXPECTED, "renamed"})
    with pytest.raises(bq.UnsupportedModelError, match="no longer records renamed"):
        known_forms.require_known_forms()
