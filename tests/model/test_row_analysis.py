"""What the traces of a model show of its rows. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax

from bayesuq._analysis.analysis import rows_of
from bayesuq._model.bound import bind
from bayesuq._model.source import read_source

# As many columns as rows, so that no size tells the axes apart.
N = 4
X = np.random.default_rng(0).normal(size=(N, N))


def analyse(model, data, **settings):
    return rows_of(bind(read_source(model, data, **settings)))


def with_mean(mean):
    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, 1).expand([N]))
        numpyro.sample("obs", dist.Normal(mean(x, w), 1), obs=y)

    return model


def rows(x):
    return jnp.arange(len(x))


def matrices(x):
    return x[:, :, None] * x[:, None, :] + jnp.eye(N)


def recur(xs):
    return lax.scan(lambda carry, x: (0.5 * carry + x,) * 2, jnp.zeros(xs.shape[1:]), xs)[1]


def convolved(x, w):
    return lax.conv(x[:, None, :], w[None, None, :2], (1,), "VALID")


def halved(x):
    return lax.while_loop(lambda value: jnp.abs(value).max() > 1, lambda value: value / 2, x)


APART = {
    "product": lambda x, w: jax.nn.relu(x @ jnp.outer(w, w)) @ w,
    "einsum": lambda x, w: jnp.einsum("ni,nj,j->n", x, x, w),
    "transposed": lambda x, w: w @ jnp.concatenate([x.T[1:], jnp.ones((1, len(x)))]),
    "flattened": lambda x, w: jnp.tanh(x.reshape(-1, 2) @ w[:2]).reshape(len(x), 2).sum(1),
    "along columns": lambda x, w: jnp.sort(jax.nn.softmax(x * w).cumsum(1)[:, ::-1])[:, 1],
    "own position": lambda x, w: (x * w)[rows(x), x.argmax(1)],
    "own element set": lambda x, w: x.at[rows(x), x.argmin(1)].set(0).at[:, 0].add(1) @ w,
    "looked up": lambda x, w: jnp.interp(x[:, 0], jnp.arange(N), w) + w[x.argmax(1)],
    "convolution": lambda x, w: convolved(x, w).max((1, 2)),
    "scan over columns": lambda x, w: w @ recur(x.T),
    "map over rows": lambda x, w: lax.map(lambda row: row @ w, x),
    "loop in each row": lambda x, w: jax.vmap(halved)(x) @ w,
    "branch": lambda x, w: lax.cond(w[0] > 0, jnp.sin, jnp.cos, x @ w),
    "solve": lambda x, w: jnp.linalg.solve(matrices(x), (x * w)[..., None]).sum((1, 2)),
    "cholesky": lambda x, w: jnp.linalg.cholesky(matrices(x))[:, -1] @ w,
    "constant column": lambda x, w: x @ w + np.ones(len(x)),
}
COUPLED = {
    "rare mean": ("statistic", lambda x, w: jnp.where(x > 99, x.mean(), x) @ w),
    "first row": ("statistic", lambda x, w: (x - x[0]) @ w),
    "count": ("statistic", lambda x, w: x @ w / len(x)),
    "einsum": ("statistic", lambda x, w: jnp.einsum("ni,mj,j->n", x, x, w)),
    "softmax": ("statistic", lambda x, w: jax.nn.softmax(x @ w)),
    "branch on all": ("statistic", lambda x, w: lax.cond(x.max() > 9, jnp.sin, jnp.cos, x @ w)),
    "loop on all": ("mixing", lambda x, w: halved(x) @ w),
    "cumulative": ("mixing", lambda x, w: (x @ w).cumsum()),
    "sorted": ("mixing", lambda x, w: jnp.sort(x @ w)),
    "reversed": ("mixing", lambda x, w: (x @ w)[::-1]),
    "lagged": ("mixing", lambda x, w: jnp.append(0, (x @ w)[:-1])),
    "attention": ("mixing", lambda x, w: jax.nn.softmax(x @ x.T) @ (x @ w)),
    "one row set": ("opaque", lambda x, w: x.at[2].set(0) @ w),
    "neighbour": ("mixing", lambda x, w: (x @ w)[x.argmax(1)]),
    "shifted position": ("mixing", lambda x, w: (x @ w)[rows(x) - 1]),
    "position in flat": ("mixing", lambda x, w: (x * w).ravel()[rows(x)]),
    "reshaped": ("mixing", lambda x, w: w @ x.reshape(N, -1)),
    "smoothed": ("mixing", lambda x, w: jnp.convolve(x @ w, w[:3], "same")),
    "scan over rows": ("recursion", lambda x, w: recur(x) @ w),
    "position": ("position", lambda x, w: x @ w + rows(x)),
    "position by NumPy": ("position", lambda x, w: x @ w + np.sin(np.arange(len(x)))),
    "exponent": ("opaque", lambda x, w: (x @ w) ** len(x)),
    "callback": ("opaque", lambda x, w: jax.pure_callback(np.cumsum, x[:, 0], x[:, 0]) * w[0]),
}


@pytest.mark.parametrize("name", APART)
def test_independent_rows_are_shown(name):
    analysis = analyse(with_mean(APART[name]), {"x": X, "y": X[0]})
    assert (analysis.arguments.arrays, analysis.reads) == (("x", "y"), frozenset())


@pytest.mark.parametrize("name", COUPLED)
def test_couplings_are_found_however_few_rows_they_touch(name):
    kind, mean = COUPLED[name]
    assert kind in analyse(with_mean(mean), {"x": X, "y": X[0]}).reads


def test_equal_sizes_are_not_taken_for_meaning():
    def model(group, u, J, scale, count, y=None):
        with numpyro.plate("groups", J):
            a = numpyro.sample("a", dist.Normal(0, 1))
        with numpyro.plate("rows", count):
            z = numpyro.sample("z", dist.Normal(0, 1))
            numpyro.sample("obs", dist.Normal(scale * a[group] + u[group] + z, 1), obs=y)

    data = {"group": np.arange(N), "u": X[0], "J": N, "scale": N, "count": N, "y": X[1]}
    analysis = analyse(model, data)
    assert (analysis.arguments.arrays, analysis.arguments.counts) == (("group", "y"), ("count",))
    assert (analysis.latents, analysis.reads) == ((("z", 0),), frozenset())


def test_rows_on_the_second_axis_of_a_square_input_are_refused():
    assert "rows=" in analyse(with_mean(lambda x, w: w @ x), {"x": X, "y": X[0]}).finding.reason
