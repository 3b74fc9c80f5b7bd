"""Summed-out discrete latents against brute force over every combination of their values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import special, stats

import bayesuq as bq
from bayesuq._methods.registry import METHODS
from bayesuq._model.bound import bind
from bayesuq._model.source import read_source
from bayesuq._rewriting.discrete import summed_out, with_discrete
from bayesuq._runtime.programs import tracing
from bayesuq._seeds import derive_key

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

Y = np.array([-1.2, 0.3, 1.9, 2.4, -0.4])
COUNTS = np.array([0, 3, 0, 1, 0])
GROUP = np.array([2, 0, 1, 0, 2])
TRANSITIONS = np.array([[0.8, 0.2, 0], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]])


def shift():
    return numpyro.sample("shift", dist.Normal(0, 1))


def mixture(y=None):
    means = shift() * jnp.array([-1, 0, 2.0])
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample(
            "z", dist.Categorical(jnp.array([0.2, 0.3, 0.5])), infer={"enumerate": "parallel"}
        )
        numpyro.sample("obs", dist.Normal(means[z], 1), obs=y)


def change_point(y):
    size, z = shift(), numpyro.sample("z", dist.DiscreteUniform(1, len(y) - 1))
    numpyro.sample("obs", dist.Normal(jnp.where(jnp.arange(len(y)) < z, 0, size), 1), obs=y)


def zero_inflated(counts):
    rate = jnp.exp(shift())
    z = numpyro.sample("z", dist.Bernoulli(0.6).expand([len(counts)]))
    numpyro.sample("obs", dist.Poisson(z * rate), obs=counts)


def occupancy(counts):
    detection = jax.nn.sigmoid(shift())
    with numpyro.plate("sites", len(counts), dim=-2):
        z = numpyro.sample("z", dist.Bernoulli(0.6))
        with numpyro.plate("visits", 2, dim=-1):
            numpyro.sample("obs", dist.Bernoulli(z * detection), obs=counts[:, None] > np.arange(2))


def class_per_group(group, y):
    size, z = shift(), numpyro.sample("z", dist.Bernoulli(0.4).expand([3]))
    numpyro.sample("obs", dist.Normal(size * z[group], 1), obs=y)


def selection(y):
    size, z = shift(), numpyro.sample("z", dist.Bernoulli(0.4).expand([3]))
    numpyro.sample("obs", dist.Normal(np.vander(np.arange(5) / 4, 3) @ (size * z), 1), obs=y)


def prior_by_class(y):
    z = numpyro.sample("z", dist.Bernoulli(0.4))
    mean = numpyro.sample("shift", dist.Normal(0, jnp.where(z, 3, 0.3)))
    numpyro.sample("obs", dist.Normal(mean, 1), obs=y)


def hidden_markov(y):
    size = shift()

    def step(last, value):
        z = numpyro.sample("z", dist.Categorical(jnp.asarray(TRANSITIONS)[last]))
        numpyro.sample("obs", dist.Normal(size * z, 1), obs=value)
        return z, None

    scan(step, 1, y)


def panel_of_chains(y):
    size = shift()

    def step(last, _):
        with numpyro.plate("series", 2):
            z = numpyro.sample("z", dist.Categorical(jnp.array([[0.9, 0.1], [0.3, 0.7]])[last]))
        return z, z

    states = scan(step, jnp.zeros(2, int), None, length=3)[1]
    numpyro.sample("obs", dist.Normal(size * states, 1), obs=jnp.append(y, 0.5).reshape(3, 2))


CASES = [
    (mixture, (5,), range(3)),
    (change_point, (), range(1, 5)),
    (zero_inflated, (5,), range(2)),
    (hidden_markov, (5,), range(3)),
]
MORE = [
    (occupancy, (5, 1), range(2)),
    (class_per_group, (3,), range(2)),
    (selection, (3,), range(2)),
    (prior_by_class, (), range(2)),
    (panel_of_chains, (3, 2), range(2)),
]


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "shape", "values"), CASES + [pytest.param(*c, marks=pytest.mark.slow) for c in MORE]
)
def test_the_sum_its_slope_and_the_draws_are_those_of_brute_force(model, shape, values):
    bound = bind(read_source(model, {"y": Y, "counts": COUNTS, "group": GROUP}))
    every = np.array(list(itertools.product(values, repeat=int(np.prod(shape)))))
    with tracing(np.dtype(float)), numpyro.validation_enabled(False):

        def joint(z, at):
            values = {"z": z.reshape(shape), "shift": at}
            return log_density(model, (), bound.arguments.values, values)[0]

        grid = jax.jit(jax.vmap(jax.vmap(joint, (0, None)), (None, 0)))
        below, here, above = np.asarray(grid(every, 0.9 + np.array([-1e-5, 0, 1e-5])))

    value, slope = summed_out(bound).value_and_grad(np.array([0.9]))
    np.testing.assert_allclose(value, special.logsumexp(here), rtol=1e-9)
    rise = special.logsumexp(above) - special.logsumexp(below)
    np.testing.assert_allclose(slope, rise / 2e-5, atol=1e-6)

    block = bound.layout["z"]
    drawn = with_discrete(bound, np.full((4000, 1), 0.9), derive_key(0))[
        :, block.start : block.stop
    ]
    # Products of pairs show whether the elements are drawn jointly.
    products = (every[:, :, None] * every[:, None]).reshape(len(every), -1)
    weights = special.softmax(here)
    mean = weights @ products
    error = np.sqrt(weights @ (products - mean) ** 2 / 4000)
    assert (np.abs((drawn.T @ drawn).ravel() / 4000 - mean) <= 4.5 * error + 1e-9).all()


def two_classes(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Bernoulli(0.3))
        numpyro.sample("obs", dist.Normal(slope * x + 3 * z, 1), obs=y)


@pytest.mark.long
@pytest.mark.parametrize(
    "method",
    [
        pytest.param(m, marks=[pytest.mark.slow] * (m != "laplace"))
        for m in METHODS
        if m not in ("prior", "swag", "mc_dropout")
    ],
)
def test_every_method_fits_a_mixture_and_its_file_predicts(method, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = 1.5 * x + 3 * (rng.random(200) < 0.3) + rng.normal(size=200)
    grid = np.linspace(0.5, 2.5, 401)
    parts = [w * stats.norm.pdf(y, grid[:, None] * x + 3 * z) for z, w in enumerate((0.7, 0.3))]
    weights = special.softmax(np.log(sum(parts)).sum(axis=1) + stats.norm.logpdf(grid, 0, 2))

    bq.fit(two_classes, {"x": x, "y": y}, method).save(tmp_path / "fit.nc")
    posterior = bq.load(tmp_path / "fit.nc", two_classes)
    z = posterior.draws["z"]
    assert z.dtype.kind == "i"
    np.testing.assert_allclose(posterior.draws["slope"].mean(), weights @ grid, atol=0.08)
    expected = weights @ (parts[1] / sum(parts))
    assert np.abs(z.mean(axis=0) - expected).mean() < 0.02 + 0.3 / np.sqrt(len(z))
    np.testing.assert_allclose(posterior.predict({"x": [0.0]}).mean, 0.9, atol=0.05)


def with_gap(chain, by_mask):
    def model(y):
        size = shift()

        def step(last, value):
            share = jnp.where(last, 0.8, 0.3) if chain else 0.3
            z = numpyro.sample("z", dist.Bernoulli(share).expand(jnp.shape(value)))
            seen = ~jnp.isnan(value) if by_mask else None
            numpyro.sample("obs", dist.Normal(size * z, 1), obs=value, obs_mask=seen)
            return z, None

        return scan(step, 0, y) if chain else step(0, y)

    return model


@pytest.mark.slow
@pytest.mark.parametrize("by_mask", [False, True])
@pytest.mark.parametrize("chain", [False, True])
def test_a_missing_target_is_left_out_of_the_sum(chain, by_mask):
    y = np.where(np.arange(5) == 2, np.nan, Y)
    every = np.array(list(itertools.product((0, 1), repeat=5)))
    share = np.where(chain * np.pad(every, ((0, 0), (1, 0)))[:, :-1], 0.8, 0.3)
    terms = stats.bernoulli.logpmf(every, share) + np.nan_to_num(stats.norm.logpdf(y, 0.9 * every))
    expected = special.logsumexp(terms.sum(axis=1)) + stats.norm.logpdf(0.9)
    model = with_gap(chain, by_mask)
    np.testing.assert_allclose(bq.Problem(model, {"y": y}).value_and_grad([0.9])[0], expected)
    assert bq.fit(model, {"y": y}, "laplace").draws["z"].shape == (2000, 5)


def tangled(y):
    z = numpyro.sample("z", dist.Bernoulli(0.5).expand([30]))
    numpyro.sample("obs", dist.Normal(shift() * z.sum(), 1), obs=y)


def unbounded(y):
    numpyro.sample("obs", dist.Normal(shift() * numpyro.sample("z", dist.Poisson(3)), 1), obs=y)


def moving_support(y):
    z = numpyro.sample("z", dist.Bernoulli(0.5))
    numpyro.sample("obs", dist.Normal(numpyro.sample("u", dist.Uniform(0, 1 + z)), 1), obs=y)


@pytest.mark.parametrize(
    ("model", "message"),
    [(tangled, "several elements of 'z'"), (unbounded, "no finite set"), (moving_support, "'u'")],
)
def test_what_cannot_be_summed_is_refused(model, message):
    with pytest.raises(bq.UnsupportedModelError, match=message):
        bq.fit(model, {"y": Y})


def effect_by_class(group, y):
    z = numpyro.sample("z", dist.Bernoulli(0.4).expand([3]))
    effect = numpyro.sample("effect", dist.Normal(2.0 * z, 1))
    numpyro.sample("obs", dist.Normal(effect[group], 1), obs=y)


def binary_input(x, y):
    x = numpyro.sample("x", dist.Bernoulli(0.3).expand([5]), obs=x, obs_mask=~jnp.isnan(x))
    numpyro.sample("obs", dist.Normal(shift() * x, 1), obs=y)


@pytest.mark.slow
def test_a_target_that_reads_no_class_may_be_missing_or_weighted():
    point, gap = np.array([0.3, -1, 2]), np.arange(5) == 2
    gapped = bq.Problem(effect_by_class, {"group": GROUP, "y": np.where(gap, np.nan, Y)})
    dropped = bq.Problem(effect_by_class, {"group": GROUP[~gap], "y": Y[~gap]})
    weighted = bq.Problem(effect_by_class, {"group": GROUP, "y": Y}, weights=1.0 * ~gap)
    for problem in gapped, weighted:
        assert problem.value_and_grad(point)[0] == pytest.approx(dropped.value_and_grad(point)[0])


@pytest.mark.slow
def test_a_missing_binary_input_is_summed_out():
    x = np.array([1, 0, np.nan, np.nan, 0])
    either = np.array([0.7, 0.3]) * stats.norm.pdf(Y[:, None], [0, 0.9])
    rows = np.where(np.isnan(x), either.sum(axis=1), np.where(x == 1, either[:, 1], either[:, 0]))
    value = bq.Problem(binary_input, {"x": x, "y": Y}, target="obs").value_and_grad([0.9])[0]
    assert value == pytest.approx(np.log(rows).sum() + stats.norm.logpdf(0.9))


@pytest.mark.slow
def test_a_point_estimate_forecasts_from_every_last_state():
    posterior = bq.fit(hidden_markov, {"y": Y}, "map")
    means, chances = posterior.draws["shift"] * np.arange(3), TRANSITIONS[1]
    for value in Y:
        chances = special.softmax(np.log(chances + 1e-300) + stats.norm.logpdf(value, means))
        chances = chances @ TRANSITIONS
    assert posterior.forecast(steps=1).mean == pytest.approx(chances @ means, abs=0.05)


def padded(length, y):
    size = shift()

    def step(carry, value):
        time, last = carry
        with numpyro.handlers.mask(mask=time < length):
            z = numpyro.sample("z", dist.Categorical(jnp.asarray(TRANSITIONS)[last]))
            numpyro.sample("obs", dist.Normal(size * z, 1), obs=value)
        return (time + 1, z), None

    scan(step, (0, 1), y)


@pytest.mark.slow
def test_a_chain_goes_on_by_its_transitions_over_padded_steps():
    z = bq.fit(padded, {"length": np.array(3), "y": Y}, "laplace").draws["z"]
    found = np.bincount(z[:, 3], minlength=3) / len(z)
    np.testing.assert_allclose(found, TRANSITIONS[z[:, 2]].mean(axis=0), atol=4.5 * 0.5 / 2000**0.5)
    assert (TRANSITIONS[z[:, 3], z[:, 4]] > 0).all()


def share_of_classes(y, summed=False):
    share, means = numpyro.sample("share", dist.Beta(16, 4)), jnp.array([0.0, 6.0])
    with numpyro.plate("rows", len(y)):
        if summed:
            classes = dist.Categorical(jnp.stack([1 - share, share]))
            numpyro.sample("obs", dist.MixtureSameFamily(classes, dist.Normal(means)), obs=y)
        else:
            z = numpyro.sample("z", dist.Bernoulli(share))
            numpyro.sample("obs", dist.Normal(means[z]), obs=y)


@pytest.mark.slow
def test_a_weighted_mixture_is_checked_as_if_it_were_summed_by_hand():
    random = np.random.default_rng(0)
    y, weights = random.normal(6 * (np.arange(40) < 12)), random.uniform(0.5, 2, 40)
    own, by_hand = (
        bq.fit(share_of_classes, {"y": y, "summed": summed}, weights=weights)
        for summed in (False, True)
    )
    np.testing.assert_allclose(own.loo().pointwise, by_hand.loo().pointwise, atol=0.02)
    found, expected = (each.sensitivity().loc["share", "likelihood"] for each in (own, by_hand))
    assert found == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_a_nearly_certain_class_does_not_decide_a_comparison():
    y = np.random.default_rng(0).normal(6 * (np.arange(40) < 12))
    table = bq.compare(share_of_classes, {"y": y}, None, {"again": bq.NUTS(num_draws=900)}).table
    assert table.loc["again", "sd_ratio"] == pytest.approx(1, abs=0.1)
