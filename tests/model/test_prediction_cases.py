"""Ordinary models on which the plain tools predict wrong numbers."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayesuq as bq

N = 200


def line_data(seed, rows=N):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    return {"x": x, "y": 1 + 2 * x + 0.5 * rng.normal(size=rows)}


TRAIN, TEST = line_data(0), line_data(1)


def priors():
    a = numpyro.sample("a", dist.Normal(0, 10))
    b = numpyro.sample("b", dist.Normal(0, 10))
    return a, b, numpyro.sample("s", dist.HalfNormal(5))


def line(x, y=None):
    a, b, s = priors()
    numpyro.sample("obs", dist.Normal(numpyro.deterministic("mean", a + b * x), s), obs=y)


def literal_plate(x, y):
    a, b, s = priors()
    with numpyro.plate("rows", N):
        numpyro.sample("obs", dist.Normal(a + b * x, s), obs=y)


def row_count(x, y, /, N):
    a, b, s = priors()
    numpyro.sample("obs", dist.Normal(a * jnp.ones(N) + b * x, s).to_event(1), obs=y)


def subsampled(x, y=None):
    a, b, s = priors()
    with numpyro.plate("rows", N, subsample_size=16) as index:
        batch = numpyro.subsample(y, event_dim=0)
        numpyro.sample("obs", dist.Normal(a + b * x[index], s), obs=batch)


def uses_numpy(x, y=None):
    a, b, s = priors()
    numpyro.sample("obs", dist.Normal(a + b * np.asarray(x), s), obs=np.asarray(y))


def takes_a_dict(data):
    a, b, s = priors()
    numpyro.sample("obs", dist.Normal(a + b * data["x"], s), obs=data["y"])


def mode(model, data, **settings):
    return bq.fit(model, data, "map", **settings)


@pytest.fixture(scope="module")
def fitted():
    return mode(line, TRAIN)


def test_a_deterministic_mean_is_recomputed_and_the_target_is_never_read(fitted):
    a, b, s = (fitted.draws[name][0] for name in "abs")
    expected = stats.norm(a + b * TEST["x"], s)
    for data in (TEST, {"x": TEST["x"]}, {**TEST, "y": None}, {**TEST, "y": np.full(N, np.nan)}):
        predictive = fitted.predict(data)
        np.testing.assert_allclose(predictive.log_prob(TEST["y"]), expected.logpdf(TEST["y"]))
    assert predictive.std == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    ("model", "wrap"),
    [
        (literal_plate, dict),
        (row_count, lambda data: {**data, "N": len(data["x"])}),
        (subsampled, dict),
        (uses_numpy, dict),
        (takes_a_dict, lambda data: {"data": data}),
        (line, lambda data: {name: list(column) for name, column in data.items()}),
        (line, lambda data: {name: pd.Series(column) for name, column in data.items()}),
        (line, lambda data: pd.DataFrame({**data, "note": "text"})),
    ],
)
def test_every_spelling_of_the_line_gives_the_same_fit_and_predictions(fitted, model, wrap):
    posterior = mode(model, wrap(TRAIN))
    np.testing.assert_allclose(posterior.draws["s"], fitted.draws["s"], rtol=1e-4)
    one_row = wrap({name: column[:1] for name, column in TEST.items()})
    np.testing.assert_allclose(posterior.predict(one_row).mean, fitted.predict(TEST).mean[:1], 1e-4)
    np.testing.assert_array_equal(posterior.observed(one_row), TEST["y"][:1])


def test_a_scalar_mean_keeps_the_row_axis():
    def constant(y):
        numpyro.sample("obs", dist.Normal(numpyro.sample("a", dist.Normal(0, 10)), 1), obs=y)

    predictive = mode(constant, {"y": TRAIN["y"]}).predict({"y": np.zeros(7)})
    assert predictive.means.shape == (1, 7)
    assert predictive.sample(3).shape == (3, 7)


@pytest.mark.long
def test_latents_per_row_are_redrawn():
    def overdispersed(x, y=None):
        b = numpyro.sample("b", dist.Normal(0, 1))
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Normal(0, 1))
            numpyro.sample("obs", dist.Normal(b * x + z, 0.1), obs=y)

    posterior = mode(overdispersed, line_data(0, 20))
    with pytest.raises(bq.DataError, match="units='same'"):
        posterior.predict(line_data(1, 20))
    same = posterior.predict(line_data(1, 20), units="same")
    expected = posterior.draws["b"] * line_data(1, 20)["x"] + posterior.draws["z"][0]
    np.testing.assert_allclose(same.mean, expected)
    assert posterior.predict(line_data(1, 20), units="new").std.mean() == pytest.approx(
        1.005, abs=0.03
    )
    with pytest.raises(bq.UnsupportedModelError, match="'z'"):
        mode(overdispersed, line_data(0, 20), weights=np.ones(20))


def groups(group, J, y=None):
    centre = numpyro.sample("centre", dist.Normal(0, 10))
    with numpyro.plate("groups", J):
        effect = numpyro.sample("effect", dist.Normal(centre, 2.0))
    numpyro.sample("obs", dist.Normal(effect[group], 0.5), obs=y)


GROUPED = {"group": np.arange(40) % 4, "J": 4, "y": 3.0 * (np.arange(40) % 4)}


@pytest.mark.long
def test_a_plate_that_grew_keeps_its_members_and_draws_new_ones():
    posterior = mode(groups, GROUPED)
    predictive = posterior.predict({"group": [3, 4, 0, 4, 5], "J": 6})
    effect, centre = posterior.draws["effect"][0], posterior.draws["centre"][0]
    np.testing.assert_allclose(predictive.mean[[0, 2]], effect[[3, 0]])
    assert predictive.mean[1] == pytest.approx(centre, abs=0.25)
    assert predictive.std[1] == pytest.approx(np.hypot(2.0, 0.5), rel=0.08)
    correlation = np.corrcoef(predictive.sample(2000).T)
    assert correlation[1, 3] == pytest.approx(4 / 4.25, abs=0.03)
    assert abs(correlation[1, 4]) < 0.12


@pytest.mark.long
def test_group_covariates_can_be_extended_but_not_replaced():
    def explained(group, u, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 10))
        effect = numpyro.sample("effect", dist.Normal(slope * u, 0.3))
        numpyro.sample("obs", dist.Normal(effect[group], 0.5), obs=y)

    posterior = mode(explained, {**GROUPED, "u": np.arange(4.0)})
    extended = posterior.predict({"group": [4], "u": [0, 1, 2, 3, 10]})
    assert extended.mean == pytest.approx(30, abs=0.2)
    for u in ([10.0], [10.0, 1, 2, 3]):
        with pytest.raises(bq.DataError, match=r"'u'.*append"):
            posterior.predict({"group": [0], "u": u})


@pytest.mark.parametrize("shift", [1, -1])
def test_an_index_outside_the_groups_is_refused(shift):
    shifted = {**GROUPED, "group": GROUPED["group"] + shift}
    with pytest.raises(bq.DataError, match=r"'group' is -?\d in row"):
        mode(groups, shifted)
    with pytest.raises(bq.DataError, match=r"'group' is -?\d in row"):
        mode(groups, GROUPED).predict(shifted)


@pytest.mark.long
def test_groups_counted_inside_the_model_survive_a_subset_of_rows():
    def counted(group, y=None):
        groups(group, len(np.unique(group)), y)

    posterior = mode(counted, GROUPED)
    np.testing.assert_allclose(
        posterior.predict({"group": [3]}).mean, posterior.draws["effect"][0, 3]
    )
    assert posterior.predict({"group": [4]}).std == pytest.approx(np.hypot(2.0, 0.5), rel=0.08)
    with pytest.raises(bq.DataError, match=r"'group' is 6 in row 0.*straight after"):
        posterior.predict({"group": [6]})


def test_arrays_that_only_happen_to_have_the_rows_length_are_not_rows():
    def basis(x, knots, y=None):
        weights = numpyro.sample("w", dist.Normal(0, 1).expand([len(knots)]))
        numpyro.sample(
            "obs", dist.Normal(jnp.exp(-((x[:, None] - knots) ** 2)) @ weights, 1), obs=y
        )

    knots, x = np.linspace(-2, 2, 12), TEST["x"][:12]
    posterior = mode(basis, {**line_data(0, 12), "knots": knots})
    expected = np.exp(-((x[:, None] - knots) ** 2)) @ posterior.draws["w"][0]
    np.testing.assert_allclose(posterior.predict({"x": x}).mean, expected)
    with pytest.raises(bq.UnsupportedModelError, match="'w' grows"):
        posterior.predict({"x": x, "knots": np.append(knots, 2.5)})


def trend_by_position(x, y=None):
    line(jnp.arange(len(x)), y)


def random_walk(x, y=None):
    level = numpyro.sample("level", dist.GaussianRandomWalk(1.0, len(x)))
    numpyro.sample("obs", dist.Normal(level, 1), obs=y)


def scanned(x, y=None):
    a, b, s = priors()

    def step(previous, current):
        return numpyro.sample("obs", dist.Normal(a + b * previous, s), obs=current), None

    scan(step, 0.0, y)


def reads_its_target(x, y=None):
    line(x + 0.1 * y, y)


@pytest.mark.parametrize(
    "model",
    [
        trend_by_position,
        random_walk,
        scanned,
        reads_its_target,
    ],
)
def test_coupled_rows_fit_but_do_not_predict(model):
    data = line_data(0, 15)
    posterior = mode(model, data)
    assert all(np.isfinite(values).all() for values in posterior.draws.values())
    with pytest.raises(bq.UnsupportedModelError, match="Cannot predict"):
        posterior.predict(data)


def test_a_transformed_target_is_scored_in_the_sites_units(fitted):
    def logarithmic(x, y):
        line(x, jnp.log(y))

    posterior = mode(logarithmic, {**TRAIN, "y": np.exp(TRAIN["y"])})
    test = {**TEST, "y": np.exp(TEST["y"])}
    np.testing.assert_allclose(posterior.observed(test), TEST["y"])
    np.testing.assert_allclose(posterior.predict(test).mean, fitted.predict(TEST).mean, atol=1e-4)


def test_target_picks_among_observed_sites():
    def two(x, y=None, z=None):
        a, b, s = priors()
        numpyro.sample("first", dist.Normal(a + b * x, s), obs=y)
        numpyro.sample("second", dist.Normal(-a, 3.0), obs=z)

    data = {**TRAIN, "z": -np.ones(N)}
    with pytest.raises(bq.DataError, match="target="):
        mode(two, data).predict(data)
    predictive = mode(two, data, target="second").predict({"x": np.zeros(2)})
    np.testing.assert_allclose(predictive.std, 3.0)


@pytest.mark.long
def test_masked_rows_are_predicted_but_not_scored():
    def with_gaps(x, y=None):
        a, b, s = priors()
        numpyro.sample("obs", dist.Normal(a + b * x, s).mask(~jnp.isnan(y)), obs=y)

    gap = np.arange(N) % 10 == 0
    data = {**TRAIN, "y": np.where(gap, np.nan, TRAIN["y"])}
    posterior = mode(with_gaps, data)
    complete = mode(line, TRAIN, weights=~gap)
    np.testing.assert_allclose(posterior.predict(data).mean, complete.predict(data).mean, atol=1e-4)
    np.testing.assert_array_equal(posterior.observed(data).mask, gap)
    assert posterior.to_arviz()["log_likelihood"]["obs"].shape == (1, 1, N - gap.sum())


def test_the_columns_of_a_table_argument_are_matched_by_name():
    def regression(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, 10).expand([x.shape[1]]))
        numpyro.sample("obs", dist.Normal(x @ w, 1), obs=y)

    table = pd.DataFrame({"u": TRAIN["x"], "v": 1.0})
    posterior = mode(regression, {"x": table, "y": TRAIN["y"]})
    swapped = posterior.predict({"x": table[["v", "u"]]})
    np.testing.assert_allclose(swapped.mean, table.to_numpy() @ posterior.draws["w"][0])
    with pytest.raises(bq.DataError, match="'x' has shape"):
        posterior.predict({"x": np.ones((3, 4))})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": [1.0]}, "lacks the per-row argument 'x'"),
        ({"X": [1.0]}, "has 'X'"),
        ({"x": [0.0, np.nan]}, "'x' is nan in row 1"),
        ({"x": []}, "one or more rows"),
        ({"x": ["a"]}, "must hold numbers"),
    ],
)
def test_unusable_new_rows_are_refused(fitted, data, message):
    with pytest.raises(bq.DataError, match=message):
        fitted.predict(data)


def test_an_optional_array_cannot_appear_only_at_prediction():
    def with_offset(x, y=None, offset=None):
        line(x if offset is None else x + offset, y)

    with pytest.raises(bq.DataError, match="'offset' was not given in the fit"):
        mode(with_offset, TRAIN).predict({"x": [0.0], "offset": [1.0]})


def test_a_global_that_changed_refits_anew_and_voids_the_old_fit():
    offset = np.zeros(N)

    def reads_a_global(x, y=None):
        a, b, s = priors()
        numpyro.sample("obs", dist.Normal(a + jnp.asarray(offset)[7] + b * x, s), obs=y)

    before = mode(reads_a_global, TRAIN)
    offset = np.where(np.arange(N) == 7, 1.0, 0.0)
    after = mode(reads_a_global, TRAIN)
    assert after.draws["a"] == pytest.approx(before.draws["a"] - 1, abs=1e-3)
    with pytest.raises(bq.DataError, match="changed since the fit"):
        before.predict(TEST)
