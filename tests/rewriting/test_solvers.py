"""All four solvers against dense algebra or brute force, and what a user could add to them."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.linalg import solve_triangular
from scipy import stats
from scipy.special import logsumexp, softmax

import bayesuq as bq
from bayesuq._analysis.findings import Finding
from bayesuq._conditioning.conditional import Given
from bayesuq._conditioning.solvers import condition
from bayesuq._families.sequential import Sequential, sequential_form
from bayesuq._model.bound import bind
from bayesuq._model.coordinates import Wrapping
from bayesuq._model.sites import factor_site
from bayesuq._model.source import read_source
from bayesuq._rewriting import pipeline
from bayesuq._rewriting.rewrite import Rewrite, Rewritten
from bayesuq._seeds import split_key
from tests.rewriting import models
from tests.series.fixed import fixed

Y = np.array([0.3, -1.0, 1.5])
GRID = np.linspace(-9, 9, 1801)


def with_prior(prior, effect):
    def model(y):
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", prior)
            numpyro.sample("obs", dist.Normal(effect(z)), obs=y)

    return model


@pytest.mark.parametrize(
    ("solver", "prior", "effect", "values", "masses"),
    [
        ("Forward", dist.Normal(1), lambda z: 0.0, GRID, stats.norm.pdf(GRID, 1) / 100),
        ("Gaussian", dist.Normal(1), lambda z: 2 * z, GRID, stats.norm.pdf(GRID, 1) / 100),
        ("Weighted", dist.Normal(1), lambda z: abs(z), GRID, stats.norm.pdf(GRID, 1) / 100),
        ("Enumerated", dist.Bernoulli(0.3), lambda z: 2.0 * z, np.arange(2), np.array([0.7, 0.3])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_solver_draws_and_integrates_as_a_grid_does(solver, prior, effect, values, masses):
    bound = bind(read_source(with_prior(prior, effect), {"y": Y}))
    conditional = condition(bound, ["z"])
    assert type(conditional).__name__ == solver

    def both(bound, keys, data):
        def one(key):
            given = Given.at(bound, jnp.zeros(3), data)
            # A weighted draw is a step that leaves the conditional as it is, so it takes two.
            moved = given._replace(blocks=conditional.draw(given, jax.random.fold_in(key, 1)))
            moved = moved._replace(blocks={"z": moved.blocks["z"] * 1.0})
            return conditional.draw(moved, key)["z"], conditional.log_evidence(moved, key)

        return jax.lax.map(one, keys)

    inputs = split_key(np.zeros(2, np.uint32), 2000), bound.data
    draws, evidence = bound.compile(both, *inputs, quick=True).numpy(*inputs)
    joint = np.log(masses) + stats.norm.logpdf(Y[:, None], effect(values) + 0 * values)
    mean, square = softmax(joint, axis=1) @ values, softmax(joint, axis=1) @ values**2
    sd = np.sqrt(square - mean**2)
    assert (np.abs(draws.mean(axis=0) - mean) < 4 * sd / 2000**0.5).all()
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.15, atol=0.02)
    # Given a draw from the conditional, it is the inverse of the estimate that has no bias.
    estimate = np.log(2000) - logsumexp(-evidence)
    assert estimate == pytest.approx(
        logsumexp(joint, axis=1).sum(), abs=0.02 if solver == "Weighted" else 1e-8
    )


class Drifting(dist.Distribution):
    support = dist.constraints.real_vector
    pytree_data_fields = ("drift",)

    def __init__(self, drift, steps):
        self.drift = drift
        super().__init__((), (steps,))

    def sample(self, key, sample_shape=()):
        return jnp.cumsum(self.drift + jax.random.normal(key, self.shape(sample_shape)), -1)

    def log_prob(self, value):
        return dist.Normal(self.drift).log_prob(jnp.diff(value, prepend=0.0)).sum(-1)


@sequential_form.register
def _(family: Drifting):
    return Sequential(
        lambda value: jnp.diff(value, prepend=0.0) - family.drift,
        lambda noise: jnp.cumsum(noise + family.drift),
    )


def test_a_new_sequential_family_forecasts():
    def model(y):
        numpyro.sample("obs", dist.Normal(numpyro.sample("level", Drifting(2.0, len(y)))), obs=y)

    forecast = fixed(model, {"y": Y}, level=Y).forecast(steps=2)
    np.testing.assert_allclose([forecast.mean, forecast.std**2], [[3.5, 5.5], [2, 3]], atol=0.07)


@dataclass(frozen=True)
class Doubled(Wrapping):
    def sites(self, model, position, data):
        volume = factor_site(self.size * jnp.log(2.0))
        return self.inner.sites(model, 2 * position, data) | {"/doubled": volume}

    def to_model(self, model, position, key, data):
        lifted, excess = self.inner.to_model(model, 2 * position, key, data)
        return lifted, excess + self.size * jnp.log(2.0)


@pytest.mark.parametrize(
    "method", ["laplace", "pathfinder", pytest.param("nuts", marks=pytest.mark.slow)]
)
def test_a_new_rewrite_serves_every_method(method, monkeypatch):
    def double(original, bound, attempt):
        moved = replace(bound, coordinates=Doubled(bound.layout, bound.coordinates))
        return Rewritten(moved, Finding("double", "positions were halved"))

    monkeypatch.setattr(
        pipeline, "REWRITES", [Rewrite("double", frozenset({"coordinates"}), double)]
    )
    posterior = bq.fit(with_prior(dist.Normal(1), lambda z: z), {"y": Y}, method)
    assert (posterior.diagnostics.verdict, posterior.diagnostics.notes[0]) == (
        "ok",
        "Positions were halved.",
    )
    np.testing.assert_allclose(posterior.draws["z"].mean(axis=0), (1 + Y) / 2, atol=0.1)


def _paired(shape, transform):
    def model(group, x, y=None):
        a = transform(numpyro.sample("a", dist.Normal(0, models.scale()).expand(shape)))
        numpyro.sample("obs", dist.Normal(a[0, group] + a[1, group] * x), obs=y)

    return model


FACTOR = np.array([[1.0, 0.0], [0.5, 2.0]])


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [
        pytest.param(_paired((150, 2), jnp.transpose), marks=pytest.mark.slow),
        pytest.param(
            _paired((2, 150), lambda a: solve_triangular(FACTOR, a, lower=True)),
            marks=pytest.mark.slow,
        ),
        _paired((2, 150), lambda a: jnp.linalg.solve(FACTOR, a)),
    ],
)
def test_effects_are_integrated_out_on_either_axis_and_through_any_solve(model):
    moved = pipeline.rewritten(bind(read_source(model, models.DATA)), {"latents"}).bound
    assert list(moved.layout) == ["sd"]


@pytest.mark.long
@pytest.mark.parametrize(
    "method",
    [
        "laplace",
        pytest.param("full_rank", marks=pytest.mark.slow),
        pytest.param("pathfinder", marks=pytest.mark.slow),
    ],
)
def test_approximations_return_every_site_of_a_centred_hierarchy(method):
    posterior = bq.fit(models.intercepts, models.DATA, method)
    moments, log_evidence = models.exact_intercepts()
    for name, (mean, sd) in moments.items():
        assert (np.abs(posterior.draws[name].mean(axis=0) - mean) < 0.3 * sd).all()
        np.testing.assert_allclose(posterior.draws[name].std(axis=0), sd, rtol=0.3)
    assert "integrated out" in posterior.diagnostics.notes[0]
    assert posterior.info.get("log_evidence", log_evidence) == pytest.approx(log_evidence, abs=0.2)
