"""Rows left out of models whose discrete latents they share, against sums over every value."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import bayesuq as bq
from bayesuq._checking.row_likelihoods import row_likelihoods
from bayesuq._checking.schemes import scheme_of
from bayesuq._model.bound import bind
from bayesuq._model.source import read_source
from bayesuq._seeds import derive_key
from tests.rewriting.test_discrete import GROUP, Y, change_point, panel_of_chains, shift

slow = pytest.mark.slow
SEEN = np.array([1, 0, 0, 0, 1])


def visits(site, y):
    detection, z = jax.nn.sigmoid(shift()), numpyro.sample("z", dist.Bernoulli(0.6).expand([3]))
    numpyro.sample("obs", dist.Bernoulli(z[site] * detection), obs=y)


def chain(y):
    def step(last, _):
        z = numpyro.sample("z", dist.Bernoulli(jnp.where(last, 0.8, 0.3)))
        return z, z

    numpyro.sample("obs", dist.Normal(shift() * scan(step, 0, None, length=len(y))[1], 1), obs=y)


@pytest.mark.parametrize(
    ("model", "data", "shape", "values"),
    [
        (visits, {"site": np.array([0, 0, 1, 2, 2]), "y": SEEN}, (3,), range(2)),
        pytest.param(change_point, {"y": Y}, (), range(1, 5), marks=slow),
        pytest.param(chain, {"y": Y}, (5,), range(2), marks=slow),
    ],
)
def test_a_row_is_scored_given_the_others_with_the_classes_summed_out(model, data, shape, values):
    def terms(z):
        trace = handlers.trace(handlers.substitute(model, {"z": z, "shift": 0.9})).get_trace(**data)
        prior, rows = (trace[name]["fn"].log_prob(trace[name]["value"]) for name in ("z", "obs"))
        return prior.sum(), rows

    every = np.reshape(list(itertools.product(values, repeat=int(np.prod(shape)))), (-1, *shape))
    with jax.enable_x64():
        prior, rows = map(np.asarray, jax.jit(jax.vmap(terms))(every))
    without = [special.logsumexp(prior + np.delete(rows, row, 1).sum(1)) for row in range(5)]
    expected = special.logsumexp(prior + rows.sum(1)) - without

    bound = bind(read_source(model, data))
    position = np.ones((1, bound.size))
    position[:, bound.layout["shift"].start] = 0.9
    found = np.array(list(row_likelihoods(scheme_of(bound, position), position, derive_key(0))))
    np.testing.assert_allclose(found[..., 0].T, [expected, expected], rtol=1e-9)


@slow
def test_a_row_that_reads_several_chains_is_refused():
    bound = bind(read_source(panel_of_chains, {"y": Y}))
    with pytest.raises(bq.UnsupportedModelError, match="several discrete latents"):
        scheme_of(bound, None)


@slow
def test_cross_validation_of_shared_classes_is_that_of_a_grid():
    grid = np.linspace(-6, 6, 601)
    detection = special.expit(grid)[:, None]

    def evidence(kept):
        hits, trials = (np.bincount(GROUP[kept], each, 3) for each in (SEEN[kept], None))
        sites = 0.6 * detection**hits * (1 - detection) ** (trials - hits) + 0.4 * (hits == 0)
        return np.log(sites.prod(axis=1) @ stats.norm.pdf(grid))

    rows = np.arange(5)
    expected = [evidence(rows) - evidence(np.delete(rows, row)) for row in rows]
    scores = bq.cross_validate(visits, {"site": GROUP, "y": SEEN}, folds=5)
    np.testing.assert_allclose(scores.pointwise, expected, atol=0.08)
