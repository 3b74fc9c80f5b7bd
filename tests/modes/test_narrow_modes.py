"""A narrow mode is found and weighed, in any spelling and any number of dimensions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bayesuq as bq
from bayesuq._jaxpr.mixture_parts import mixture_parts
from tests.modes.narrow import MODELS, SPELLINGS, exact_draws, log_masses, two_modes
from tests.modes.test_missed_mass import Given, missed

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")


def fit_given(model, data, shares, seed=0):
    draws = exact_draws(data, shares, np.random.default_rng(seed))
    return bq.fit(model, data, Given(draws), seed=seed)


def parts_of(function, size):
    """The parts' shapes, without computing anything."""
    found = jax.eval_shape(lambda x: mixture_parts(function, x).values, np.zeros(size, "float32"))
    return [part.shape for part in found]


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_has_parts(name):
    """This fails if JAX renames or regroups the operations that the reading rests on."""
    assert parts_of(partial(_spelt, name), 5)


def _spelt(name, theta):
    return SPELLINGS[name](theta, *map(jnp.asarray, two_modes(5, 0.03, 0.4).values()))


@pytest.mark.parametrize(
    "family",
    [
        lambda mean, scale: dist.Bernoulli(logits=mean),
        lambda mean, scale: dist.Categorical(logits=mean[:, None] * jnp.arange(3)),
        lambda mean, scale: dist.Gamma(scale, scale * jnp.exp(-mean)),
        lambda mean, scale: dist.Poisson(jnp.exp(mean)),
        lambda mean, scale: dist.StudentT(4, mean, scale),
    ],
)
def test_ordinary_likelihoods_have_none_and_so_cost_no_compilation(family):
    def density(x):
        return family(jnp.exp(x[0]) * x[2:], jnp.exp(x[1])).log_prob(jnp.ones(3, int)).sum()

    assert not parts_of(density, 5)


def test_the_parts_of_a_loop_are_those_of_each_step():
    data, theta = two_modes(5, 0.3, 0.4), np.linspace(-1, 1, 5, dtype="float32")
    function = jax.jit(lambda x: mixture_parts(lambda x: SPELLINGS["loop"](x, *data.values()), x))
    exact = stats.norm(data["centres"], data["widths"][:, None]).logpdf(theta).sum(axis=1)
    np.testing.assert_allclose(function(theta).values[-1], exact + np.log(data["weights"]), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_spelling_is_weighed(name):
    assert 0.3 < missed(fit_given(MODELS[name], two_modes(12, 0.01, 0.4), [1, 0])).value <= 0.4


@pytest.mark.parametrize(
    "size", [3, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 50, 400))]
)
@pytest.mark.parametrize(
    ("width", "share", "distance"), [(0.03, 0.4, 2), (1e-5, 0.1, 2), (0.03, 0.8, 0)]
)
def test_widths_weights_and_places(size, width, share, distance):
    model, data = MODELS["logaddexp"], two_modes(size, width, share, distance)
    assert 0.75 * share < missed(fit_given(model, data, [1, 0])).value < 1.05 * share
    assert fit_given(model, data, [1 - share, share]).diagnostics.verdict == "ok"


@pytest.mark.slow
def test_the_one_heavy_component_among_forty_is_found():
    centres = np.vstack([np.zeros(8), 2 * np.random.default_rng(0).normal(size=(40, 8))])
    weights = np.r_[1, np.full(39, 1e-9), 5] / 6
    data = {"centres": centres, "widths": np.r_[1, np.full(40, 0.02)], "weights": weights}
    share = special.softmax(log_masses(data))[-1]
    assert 0.75 * share < missed(fit_given(MODELS["same family"], data, np.eye(41)[0])).value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (dist.StudentT(4), dist.Normal(2, 0.03)),
        (dist.Normal(), dist.Laplace(2, 0.01)),
        (dist.Gamma(1, 1), dist.Gamma(1e4, 5e3)),
    ],
)
def test_modes_of_unlike_shapes_in_thirty_dimensions(wide, narrow):
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(wide.support, (), (30,)))
        numpyro.factor("parts", jnp.logaddexp(wide.log_prob(x).sum(), narrow.log_prob(x).sum()))

    assert 0.1 < missed(bq.fit(model, {})).value < 0.52


@pytest.mark.slow
def test_a_narrow_mode_beside_a_hierarchy():
    def model(y, centres, widths, weights):
        MODELS["logaddexp"](centres, widths, weights)
        tau = numpyro.sample("tau", dist.HalfNormal(1))
        effects = numpyro.sample("effects", dist.Normal(0, tau).expand([20]))
        numpyro.sample("obs", dist.Normal(effects, 1), obs=y)

    data = two_modes(4, 0.01, 0.4) | {"y": np.random.default_rng(0).normal(size=20)}
    assert 0.25 < missed(bq.fit(model, data)).value <= 0.4


@pytest.mark.slow
def test_trial_points_find_a_bump_in_a_mean():
    def model(centre):
        x = numpyro.sample("x", dist.Normal(0, 3).expand([3]))
        numpyro.sample("near zero", dist.Normal(x, 1), obs=jnp.zeros(3))
        bump = jnp.exp(-jnp.sum((x - centre) ** 2) / (2 * 0.07**2))
        numpyro.sample("obs", dist.Normal(bump, 0.16), obs=1.0)

    for seed in range(3):
        assert not missed(bq.fit(model, {"centre": np.array([2.0, -2, 2])}, seed=seed)).passed


@pytest.mark.slow
def test_nuts_is_not_ok_and_auto_is_right():
    data = two_modes(3, 0.03, 0.375)
    assert bq.fit(MODELS["logaddexp"], data).diagnostics.verdict == "bad"
    posterior = bq.fit(MODELS["logaddexp"], data, "auto")
    assert posterior.diagnostics.verdict == "ok"
    assert posterior.draws["theta"][:, 0].mean() == pytest.approx(0.75, abs=0.15)
