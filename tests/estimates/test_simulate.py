import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan

import bayesuq as bq
from tests.estimates.models import TABLE, N, chosen, coefficients, mediation
from tests.series.fixed import fixed

slow = pytest.mark.slow
X = TABLE["x"].to_numpy()


@pytest.fixture(scope="module")
def mediated():
    return fixed(mediation, TABLE.assign(y=X), num_draws=2000, b=[2.0, 0.5, 1.5])


def assert_normal(values, mean, sd):
    error = 4 * sd / np.sqrt(values.size)
    assert values.mean() == pytest.approx(mean, abs=error)
    assert values.std() == pytest.approx(sd, abs=error)


def test_an_outcome_reads_the_mediator_that_was_drawn(mediated):
    found = mediated.simulate({"treated": [1, 1], "m": None})
    assert_normal(found["mediator"], 2, 1)
    assert_normal(found["obs"] - 1.5 * (found["mediator"] - TABLE["m"].mean()), 0.5, 0.5)


@slow
def test_do_fixes_latent_and_observed_sites(mediated):
    centre = TABLE["m"].mean()
    found = mediated.simulate({"treated": [1, 1]}, do={"mediator": [3.0, 3.0], "b": [9, 0, 2]})
    assert (found["mediator"] == 3).all()
    assert_normal(found["obs"], 2 * (3 - centre), 0.5)
    fitted = mediated.simulate(sites="obs", do={"mediator": 3.0})["obs"]
    assert_normal(fitted - 0.5 * TABLE["treated"].to_numpy(), 1.5 * (3 - centre), 0.5)
    drawn = mediated.simulate({"m": None}, "obs")["obs"] - 3.5 * TABLE["treated"].to_numpy()
    assert_normal(drawn, -1.5 * centre, np.hypot(1.5, 0.5))
    with pytest.raises(bq.DataError, match=r"'b': \(3,\)"):
        mediated.simulate(do={"b": [1, 2]})


@slow
def test_predict_integrates_over_an_input_that_is_none(mediated):
    found = mediated.predict({"treated": [0, 1], "m": None}, target="obs")
    assert_allclose(found.mean, np.array([0, 3.5]) - 1.5 * TABLE["m"].mean(), atol=0.05)
    assert_allclose(found.std, np.hypot(1.5, 0.5), rtol=0.03)


def test_deterministic_sites_keep_training_statistics_and_never_read_a_stand_in():
    def model(x, m=None):
        b = coefficients(1)
        numpyro.deterministic("centred", b * (x - x.mean()))
        numpyro.deterministic("residual", m - b * x)
        numpyro.sample("obs", dist.Normal(b * x, 1), obs=m)

    fit = chosen(model, TABLE, b=[2.0])
    found = fit.simulate({"x": [5.0]})
    assert list(found) == ["b", "centred", "obs"]
    assert_allclose(found["centred"], fit.draws["b"] * (5 - X.mean()))
    with pytest.raises(bq.DataError, match="reads 'm'"):
        fit.simulate({"x": [5.0]}, "residual")


@slow
def test_latent_states_run_on_past_a_series():
    def model(y):
        def step(level, each):
            level = numpyro.sample("level", dist.Normal(level, 0.5))
            numpyro.sample("obs", dist.Normal(level, 0.1), obs=each)
            return level, None

        scan(step, 0.0, y)

    found = fixed(model, {"y": X}, num_draws=2000, level=X).simulate(steps=4)
    assert found["level"].shape == found["obs"].shape == (2000, 4)
    assert_normal(found["level"][:, 3], X[-1], 1)
    assert_normal(found["obs"] - found["level"], 0, 0.1)


@slow
def test_a_series_feeds_its_outcomes_back_and_takes_contrasts():
    def model(x, y):
        b = coefficients(2)
        mean = numpyro.deterministic("mean", b[0] * y[:-1] + b[1] * x[1:])
        numpyro.sample("obs", dist.Normal(mean, 1), obs=y[1:])

    fit = fixed(model, {"x": TABLE["w"].to_numpy(), "y": X}, num_draws=500, b=[0.8, 2.0])
    found = fit.simulate({"x": [1.0, 0.0]})
    assert_allclose(found["mean"][:, 0], 0.8 * X[-1] + 2)
    assert_allclose(found["mean"][:, 1], 0.8 * found["obs"][:, 0])
    assert_allclose(fit.contrast("x").draws, 2)
    assert_allclose(fit.slope("x").draws, 2)
    with pytest.raises(bq.DataError, match="units='same'"):
        fit.simulate({"x": X})


@slow
def test_players_keep_their_abilities_for_more_at_bats():
    def model(at_bats, hits=None):
        with numpyro.plate("players", len(at_bats)):
            ability = numpyro.sample("ability", dist.Uniform(0, 0.5))
            numpyro.sample("obs", dist.Binomial(at_bats, ability), obs=hits)

    fit = chosen(model, {"at_bats": np.full(N, 45), "hits": np.arange(N)}, ability=X)
    season = {"at_bats": np.full(N, 400)}
    with pytest.raises(bq.DataError, match=r"units='same'.*units='new'"):
        fit.predict(season)
    assert_allclose(fit.predict({"at_bats": 400}, units="same").means, 400 * fit.draws["ability"])
    assert_allclose(fit.predict(season, units="new").mean, 100, rtol=0.03)
    assert_allclose(fit.simulate(season, units="same")["ability"], fit.draws["ability"])
    assert jnp.shape(fit.simulate({"at_bats": [10, 20]})["ability"]) == (8, 2)
