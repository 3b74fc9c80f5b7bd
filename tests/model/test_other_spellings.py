"""Kinds of model that other people write, against brute force and closed forms."""

from itertools import product

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayesuq as bq
from bayesuq._checking.row_likelihoods import row_likelihoods
from bayesuq._checking.schemes import scheme_of
from bayesuq._fitted.posterior import fit_state
from tests.series.fixed import Fixed, fixed

RNG = np.random.default_rng(0)
MOVES = np.array([[0.8, 0.2], [0.3, 0.7]])


def normal(name, *shape):
    return numpyro.sample(name, dist.Normal().expand(shape))


def at_gap(model, data, num_draws=100):
    """Draws that all have `gap` at 1.5, and discrete values given that."""
    return bq.fit(model, data, Fixed(sites={"gap": 1.5}, num_draws=num_draws))


@pytest.mark.long
def test_discrete_latents_within_a_discrete_latent_are_summed_out():
    def model(y):
        gap = normal("gap")
        with numpyro.plate("items", len(y), dim=-2):
            kind = numpyro.sample("kind", dist.Bernoulli(0.4))
            with numpyro.plate("readings", 3):
                works = numpyro.sample("works", dist.Bernoulli(0.8))
                numpyro.sample("obs", dist.Normal(gap * kind * works, 1), obs=y)

    y = RNG.normal(1, 1, (30, 3))
    on, off = stats.norm.pdf(y, 1.5), stats.norm.pdf(y)
    joint = 0.4 * (0.8 * on + 0.2 * off).prod(axis=1)
    chances = joint / (joint + 0.6 * off.prod(axis=1))
    draws = at_gap(model, {"y": y}, 2000).draws
    np.testing.assert_allclose(draws["kind"].mean(axis=0)[:, 0], chances, atol=0.05)
    works = chances[:, None] * 0.8 * on / (0.8 * on + 0.2 * off) + (1 - chances[:, None]) * 0.8
    np.testing.assert_allclose(draws["works"].mean(axis=0), works, atol=0.05)


def row_scores(posterior):
    state = fit_state(posterior)
    scheme = scheme_of(state.bound, state.draws.positions)
    rows = row_likelihoods(scheme, state.draws.positions[:1], np.zeros(2, np.uint32))
    return [plain[0] for plain, _ in rows]


@pytest.mark.long
def test_a_row_that_rules_a_class_out_many_times_is_scored_with_that_class():
    def model(seen):
        chance = 1 / (1 + jnp.exp(-normal("gap")))
        with numpyro.plate("ponds", len(seen), dim=-2):
            occupied = numpyro.sample("occupied", dist.Bernoulli(0.3))
            numpyro.sample("obs", dist.Bernoulli(occupied * chance), obs=seen)

    seen = np.tril(np.ones((6, 5), int), -1)
    likelihood = stats.bernoulli.pmf(seen, 1 / (1 + np.exp(-1.5))).prod(axis=1)
    expected = np.log(0.3 * likelihood + 0.7 * ~seen.any(axis=1))
    np.testing.assert_allclose(row_scores(at_gap(model, {"seen": seen})), expected)


def test_a_factor_in_the_rows_plate_is_scored_with_its_row():
    def model(x, y):
        gap = normal("gap")
        with numpyro.plate("rows", len(y)):
            numpyro.factor("extra", -gap * x**2)
            numpyro.sample("obs", dist.Normal(gap, 1), obs=y)

    x, y = RNG.normal(size=(2, 6))
    expected = stats.norm.logpdf(y, 1.5) - 1.5 * x**2
    np.testing.assert_allclose(row_scores(at_gap(model, {"x": x, "y": y})), expected)


@pytest.mark.long
def test_a_chain_of_second_order_is_summed_out():
    chance = np.array([[0.1, 0.6], [0.8, 0.3]])

    def model(y):
        gap = normal("gap")

        def step(last, y):
            state = numpyro.sample("state", dist.Bernoulli(jnp.asarray(chance)[last]))
            numpyro.sample("obs", dist.Normal(gap * state, 1), obs=y)
            return (last[1], state), None

        scan(step, (0, 0), y)

    y = RNG.normal(0.7, 1, 8)
    paths = np.array([(0, 0, *path) for path in product([0, 1], repeat=len(y))])
    prior = stats.bernoulli.pmf(paths[:, 2:], chance[paths[:, :-2], paths[:, 1:-1]]).prod(axis=1)
    joint = prior[:, None] * stats.norm.pdf(y, 1.5 * paths[:, 2:]).cumprod(axis=1)
    posterior = at_gap(model, {"y": y}, 2000)
    chances = joint[:, -1] @ paths[:, 2:] / joint[:, -1].sum()
    np.testing.assert_allclose(posterior.draws["state"].mean(axis=0), chances, atol=0.05)
    expected = np.diff(np.log(joint.sum(axis=0)), prepend=0)
    np.testing.assert_allclose(row_scores(posterior), expected)


def padded_chains(y, lengths):
    """`y` is (series, steps)."""
    gap = normal("gap")

    def step(last, inputs):
        with numpyro.plate("series", len(y)), handlers.mask(mask=inputs[0] < lengths):
            state = numpyro.sample("state", dist.Categorical(jnp.asarray(MOVES)[last]))
            numpyro.sample("obs", dist.Normal(gap * state, 1), obs=inputs[1])
        return state, None

    scan(step, jnp.zeros(len(y), int), (jnp.arange(y.shape[1]), y.T))


@pytest.mark.slow
def test_a_loop_over_time_leaves_its_series_independent_and_padding_adds_no_score():
    y, lengths = RNG.normal(0.7, 1, (3, 4)), np.array([4, 2, 3])
    posterior = at_gap(padded_chains, {"y": y, "lengths": lengths}, 2000)
    expected = np.zeros(4)
    for series, length in zip(y, lengths, strict=True):
        belief = MOVES[0]
        for step in range(length):
            joint = belief * stats.norm.pdf(series[step], [0, 1.5])
            expected[step] += np.log(joint.sum())
            belief = joint / joint.sum() @ MOVES
    np.testing.assert_allclose(row_scores(posterior), expected)
    means = [1.5 * np.linalg.matrix_power(MOVES, step)[0, 1] for step in range(1, 5)]
    predictive = posterior.predict({"lengths": np.array([4, 4])})
    np.testing.assert_allclose(predictive.mean, [means, means], atol=0.07)


@pytest.mark.long
def test_a_panel_with_time_last_is_forecast():
    def model(x, y):
        mean = normal("slope") * y[:, :-1] + normal("effect") * x[:, 1:]
        numpyro.sample("obs", dist.Normal(mean, 1e-3), obs=y[:, 1:])

    x, y = RNG.normal(size=(3, 9)), RNG.normal(size=(3, 7))
    posterior = fixed(model, {"x": x[:, :7], "y": y}, slope=0.5, effect=2.0)
    first = 0.5 * y[:, -1] + 2 * x[:, 7]
    forecast = posterior.forecast({"x": x[:, 7:]}, steps=2)
    np.testing.assert_allclose(forecast.mean, [first, 0.5 * first + 2 * x[:, 8]], atol=0.01)


def line(x):
    mean = normal("slope") * x
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Normal(mean, 1))


def test_outcomes_given_by_condition_leave_new_rows_to_predict():
    x, y = RNG.normal(size=(2, 6))
    model = handlers.condition(line, {"obs": y})
    posterior = fixed(model, {"x": x}, slope=2.0)
    np.testing.assert_allclose(posterior.predict({"x": [1.0, 3.0]}).mean, [2, 6])
    np.testing.assert_allclose(posterior.observed({"x": x[:2], "obs": y[:2]}), y[:2])
    assert bq.explain(model, {"x": x}).table.loc["predict", "status"] == "works"


def test_rows_in_globals_are_predicted_as_fitted_and_never_paired_with_new_ones():
    x, z, y = RNG.normal(size=(3, 6))

    def model(x):
        numpyro.sample("obs", dist.Normal(normal("slope") * x + z, 1), obs=y)

    posterior = fixed(model, {"x": x}, slope=2.0)
    np.testing.assert_allclose(posterior.predict().mean, 2 * x + z)
    with pytest.raises(bq.UnsupportedModelError, match="another number of rows"):
        posterior.predict({"x": x[::-1]})


@pytest.mark.long
def test_a_python_loop_over_a_series_is_forecast():
    def model(y):
        slope = normal("slope")
        for t in range(1, len(y)):
            numpyro.sample(f"y_{t}", dist.Normal(slope * y[t - 1], 1), obs=y[t])

    y = RNG.normal(size=4)
    forecast = fixed(model, {"y": y}, slope=0.5).forecast(steps=2)
    np.testing.assert_allclose(forecast.mean, y[-1] * np.array([0.5, 0.25]), atol=0.03)
    np.testing.assert_allclose(forecast.std, [1, 1.25**0.5], atol=0.03)


def looped(x, y, scale=1.0, count=None):
    slope = normal("slope")
    for row in range(count or len(x)):
        with handlers.scale(scale=scale):
            numpyro.sample(f"y[{row}]", dist.Poisson(jnp.exp(slope * x[row])), obs=y[row])


def test_a_python_loop_over_independent_rows_predicts_new_ones():
    posterior = fixed(looped, {"x": RNG.normal(size=3), "y": [1, 0, 4]}, slope=0.5)
    np.testing.assert_allclose(posterior.predict({"x": [2.0, 0.0]}).mean, [np.e, 1])


@pytest.mark.parametrize("setting", [{"scale": 0.5}, {"count": 2}])
def test_a_python_loop_that_one_site_cannot_stand_for_is_refused(setting):
    posterior = fixed(looped, {"x": RNG.normal(size=3), "y": [1, 0, 4], **setting}, slope=0.5)
    with pytest.raises(bq.UnsupportedModelError, match="Python loop"):
        posterior.predict({"x": [2.0, 0.0]})


@pytest.mark.long
def test_a_discrete_input_that_a_factor_imputes_is_drawn_given_its_rows_terms():
    def model(recorded, y):
        gap, prior = normal("gap"), dist.Bernoulli(0.3)
        with numpyro.plate("rows", len(y)):
            smokes = numpyro.sample("smokes", prior.mask(False))
            agrees = (recorded < 0) | (recorded == smokes)
            numpyro.factor("record", jnp.where(agrees, prior.log_prob(smokes), -jnp.inf))
            numpyro.sample("declines", dist.Bernoulli(0.1 + 0.5 * smokes), obs=recorded < 0)
            numpyro.sample("obs", dist.Normal(gap * smokes, 1), obs=y)

    data = {"recorded": np.array([0, 1, -1, 1, -1]), "y": RNG.normal(size=5)}
    posterior = bq.fit(model, data, Fixed(sites={"gap": 1.5}), target="obs")
    chance = 0.3 * 0.6 / (0.3 * 0.6 + 0.7 * 0.1)
    predictive = posterior.predict({"recorded": [1, 0, -1]})
    np.testing.assert_allclose(predictive.mean, [1.5, 0, 1.5 * chance], atol=0.025)
    with pytest.raises(bq.DataError, match=r"row 1 .* rules out every value"):
        posterior.predict({"recorded": [1, 2]})
    with pytest.raises(bq.DataError, match="lacks the per-row argument 'recorded'"):
        posterior.predict({"y": [0.0, 0.0]})
