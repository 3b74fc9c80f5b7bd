from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO, autoguide
from numpyro.optim import Adam
from scipy import stats

import bayesuq as bq
from bayesuq._runtime import programs as compiling
from benchmarks.posteriors import against_reference, load
from tests.variational import shapes
from tests.variational.shapes import assert_moments, check, exact, linear, linear_data

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
POSITIVE = dist.constraints.positive


def by_hand(x, y=None):
    loc, log_scale = numpyro.param("loc", jnp.zeros(3)), numpyro.param("log_scale", jnp.zeros(3))
    numpyro.sample("w", dist.Normal(loc, jnp.exp(log_scale)).to_event(1))


def coin(y=None):
    numpyro.sample("obs", dist.Bernoulli(numpyro.sample("p", dist.Beta(2, 2))), obs=y)


def line(x, y=None):
    with numpyro.plate("terms", 2):
        w = numpyro.sample("w", dist.Normal(0, 10))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Normal(w[0] + w[1] * x, noise), obs=y)


FLIPS = {"y": np.arange(20) < 15}
X = np.linspace(-1, 1, 100)
LINE = {"x": X, "y": 1 + 2 * X + 0.5 * np.random.default_rng(0).normal(size=100)}


def test_the_default_guide_is_mean_field():
    data = linear_data()
    mean, _, narrow = exact(data)
    assert_moments(bq.fit(linear, data, "svi").draws["w"], mean, narrow)


@pytest.mark.long
def test_an_autoguide_is_exact_on_unscaled_data_and_can_be_used_again():
    guide = autoguide.AutoMultivariateNormal(linear)
    before, programs = dict(vars(guide)), []
    for seed in range(2):
        data = linear_data(seed, spread=2)
        posterior = bq.fit(linear, data, bq.SVI(guide=guide), seed=seed)
        assert_moments(posterior.draws["w"], *exact(data)[:2], tolerance=0.2)
        assert posterior.diagnostics.verdict == "ok"
        programs.append(set(compiling._programs))
    assert vars(guide) == before
    assert programs[0] == programs[1]


@pytest.mark.long
def test_a_hand_written_guide_honours_weights_and_is_honest_when_cut_short():
    data, weights = linear_data(), np.random.default_rng(1).integers(0, 4, 200)
    mean, sd, narrow = exact(data, weights)
    posterior = bq.fit(linear, data, bq.SVI(guide=by_hand), weights=weights)
    assert_moments(posterior.draws["w"], mean, narrow, unit=sd)
    assert check(posterior, "converged").passed
    assert posterior.diagnostics.verdict == "bad"
    for num_steps in (1, 10):
        short = bq.fit(linear, data, bq.SVI(guide=by_hand, num_steps=num_steps), weights=weights)
        assert not (check(short, "converged").passed and check(short, "drift").passed)


@pytest.mark.slow
def test_a_conjugate_guide_finds_the_posterior():
    def guide(y=None):
        a, b = (numpyro.param(name, 1.0, constraint=POSITIVE) for name in "ab")
        numpyro.sample("p", dist.Beta(a, b))

    posterior, truth = bq.fit(coin, FLIPS, bq.SVI(guide=guide)), stats.beta(17, 7)
    assert_moments(posterior.draws["p"], truth.mean(), truth.std())
    assert posterior.diagnostics.verdict == "ok"


@pytest.mark.slow
def test_a_point_mass_finds_the_mode_and_is_unchecked():
    posterior = bq.fit(coin, FLIPS, bq.SVI(guide=autoguide.AutoDelta))
    np.testing.assert_allclose(posterior.draws["p"], 16 / 22, atol=2e-3)
    assert posterior.diagnostics.verdict == "unchecked"


def test_the_laplace_guide_is_the_laplace_method():
    data = linear_data()
    posterior = bq.fit(linear, data, bq.SVI(guide=autoguide.AutoLaplaceApproximation))
    assert_moments(posterior.draws["w"], *exact(data)[:2])


@pytest.mark.long
def test_a_guide_that_leaves_the_support_is_an_error():
    def guide(y=None):
        numpyro.sample("p", dist.Normal(numpyro.param("loc", 0.5), 1.0))

    with pytest.raises(bq.InferenceError, match="NaN"):
        bq.fit(coin, FLIPS, bq.SVI(guide=guide))


def sampling(**sites):
    def guide(x, y=None):
        for name, distribution in sites.items():
            numpyro.sample(name, distribution())

    return guide


PAIR, SCALE = lambda: dist.Normal(jnp.zeros(2)), lambda: dist.LogNormal()


@pytest.mark.parametrize(
    ("guide", "error", "message"),
    [
        (sampling(w=PAIR), bq.UnsupportedModelError, "does not sample 'noise'"),
        (sampling(w=SCALE, noise=SCALE), bq.UnsupportedModelError, r"'w' has shape \(\)"),
        (sampling(w=PAIR, noise=SCALE, nose=SCALE), bq.UnsupportedModelError, "'nose'"),
        (sampling(w=PAIR, noise=lambda: dist.Poisson(1.0)), bq.UnsupportedModelError, "Gradients"),
        (sampling(w=PAIR, noise=SCALE), bq.DataError, "nothing to learn"),
        (lambda a, b: None, bq.DataError, "arguments by name"),
        (lambda model: None, bq.DataError, "not a guide"),
        ("AutoNormal", bq.DataError, "must be a NumPyro autoguide"),
    ],
)
def test_unusable_guides_are_refused(guide, error, message):
    with pytest.raises(error, match=message):
        bq.fit(line, LINE, bq.SVI(guide=guide))


def test_an_autoguide_cannot_follow_a_moving_support():
    def model():
        numpyro.sample("b", dist.Uniform(0, numpyro.sample("a", dist.Gamma(3, 1))))

    with pytest.raises(bq.UnsupportedModelError, match=r"'b'.*mean_field"):
        bq.fit(model, {}, bq.SVI(guide=autoguide.AutoNormal))


def guide_list(model):
    guide = autoguide.AutoGuideList(model)
    seeded = handlers.seed(model, 0)
    guide.append(autoguide.AutoMultivariateNormal(handlers.block(seeded, hide=["noise"])))
    guide.append(autoguide.AutoNormal(handlers.block(seeded, expose=["noise"])))
    return guide


def already_trained(model):
    guide = autoguide.AutoNormal(model)
    SVI(model, guide, Adam(0.1), Trace_ELBO()).init(np.zeros(2, np.uint32), X[:5], X[:5])
    return guide


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "verdict"),
    [
        (autoguide.AutoDiagonalNormal, "ok"),
        (partial(autoguide.AutoLowRankMultivariateNormal, rank=1), "ok"),
        (autoguide.AutoIAFNormal, "ok"),
        (autoguide.AutoBNAFNormal, "ok"),
        (autoguide.AutoDAIS, "unchecked"),
        (guide_list, "ok"),
        (already_trained, "ok"),
    ],
)
def test_every_kind_of_autoguide(guide, verdict):
    truth = bq.fit(line, LINE, "nuts").draws
    posterior = bq.fit(line, LINE, bq.SVI(guide=guide))
    for site, draws in truth.items():
        assert_moments(posterior.draws[site], draws.mean(0), draws.std(0), tolerance=0.2)
    assert posterior.diagnostics.verdict == verdict


@pytest.mark.slow
def test_a_guide_that_misses_part_of_a_support_is_not_ok():
    def guide(y=None):
        loc, scale = numpyro.param("loc", 0.0), numpyro.param("scale", 1.0, constraint=POSITIVE)
        squeeze = [
            dist.transforms.SigmoidTransform(),
            dist.transforms.AffineTransform(0.7, 0.3, dist.constraints.unit_interval),
        ]
        numpyro.sample("p", dist.TransformedDistribution(dist.Normal(loc, scale), squeeze))

    assert bq.fit(coin, FLIPS, bq.SVI(guide=guide)).diagnostics.verdict == "unchecked"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kidiq", "earnings", "kilpisjarvi"])
def test_unscaled_reference_posteriors(shared_data, name):
    for seed in range(3):
        posterior = bq.fit(*load(name), bq.SVI(guide=autoguide.AutoMultivariateNormal), seed=seed)
        errors, ratios = against_reference(name, posterior.draws)
        assert errors.max() < 0.25
        # Along kilpisjarvi's ridge, the optimiser's noise moves an sd by about 13% between seeds.
        np.testing.assert_allclose(ratios, 1, atol=0.3)


@pytest.mark.slow
def test_minibatches():
    data = linear_data(spread=1)
    mean, sd, narrow = exact(data)
    posterior = bq.fit(linear, data, bq.SVI(guide=by_hand, batch_size=20))
    assert_moments(posterior.draws["w"], mean, narrow, unit=sd, tolerance=0.25)


@pytest.mark.slow
def test_a_network():
    posterior = bq.fit(shapes.network, shapes.wave(), bq.SVI(guide=autoguide.AutoNormal))
    test = shapes.wave(seed=1)
    assert np.sqrt(np.mean((posterior.predict(test).mean - test["y"]) ** 2)) < 0.15
