import pickle
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, softmax

import bayesuq as bq
from bayesuq._model.source import read_source
from tests.estimates.models import TABLE, N, chosen, coefficients, mediation, overdispersed, trial
from tests.series.fixed import Fixed

slow = pytest.mark.slow
X = TABLE["x"].to_numpy()


@pytest.fixture(scope="module")
def fit():
    return chosen(trial, TABLE, b=[0.2, 0.7, -1.0], tau=0.0, z=[1.0, -1.0, 0.5])


def probabilities(fit, rows, effects=True):
    b, tau, z = (fit.draws[name] for name in ("b", "tau", "z"))
    age = (rows["age"].to_numpy() - TABLE["age"].mean()) / TABLE["age"].std(ddof=0)
    town = pd.Index(["Hull", "Leeds", "York"]).get_indexer(rows["town"])
    design = np.stack([np.ones(len(rows)), age, rows["treated"]])
    return expit(b @ design + effects * tau[:, None] * z[:, town])


def test_an_average_holds_the_training_statistics_under_at(fit):
    found = fit.average(at={"age": [30.5, 50], "town": ["York", "Hull"], "treated": 1})
    assert found.table.index.names == ["age", "town"]
    for (age, town), draws in zip(found.table.index, found.draws.T, strict=True):
        rows = TABLE.assign(age=age, town=town, treated=1)
        assert_allclose(draws, probabilities(fit, rows).mean(axis=1))
    assert len(found.plot().lines) == 1


@pytest.mark.parametrize("scale", ["difference", "ratio", "odds_ratio"])
def test_a_contrast_is_of_two_weighted_averages_in_each_group(fit, scale):
    found = fit.contrast("treated", (0, 1), scale, by="town", weights=TABLE["w"])
    assert list(found.table.index) == ["Hull", "Leeds", "York"]
    for (_, rows), draws in zip(TABLE.groupby("town"), found.draws.T, strict=True):
        p, q = (np.average(probabilities(fit, rows.assign(treated=t)), 1, rows.w) for t in (0, 1))
        exact = {"difference": q - p, "ratio": q / p, "odds_ratio": q * (1 - p) / (p * (1 - q))}
        assert_allclose(draws, exact[scale])


def test_a_slope_does_not_pass_through_the_statistics(fit):
    p = probabilities(fit, TABLE)
    exact = (p * (1 - p)).mean(axis=1) * fit.draws["b"][:, 1] / TABLE["age"].std(ddof=0)
    assert_allclose(fit.slope("age").draws[:, 0], exact)


def test_a_typical_group_needs_no_column_and_one_number_fills_one(fit):
    found = fit.predict({"age": [25, 45], "treated": 1}, groups="typical").means
    rows = pd.DataFrame({"age": [25, 45], "treated": 1, "town": "Hull"})
    assert_allclose(found, probabilities(fit, rows, effects=False))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda f: f.slope("Age"), "'age', 'treated', 'town'"),
        (lambda f: f.average(at={"y": 1}), "none of the model's inputs"),
        (lambda f: f.contrast("town", ("York", "Paris")), "'Hull', 'Leeds', 'York'"),
        (lambda f: f.contrast("treated", scale="odds"), "odds_ratio"),
        (lambda f: f.contrast("treated", at={"treated": 1}), "Leave it out"),
        (lambda f: f.average(at={"age": TABLE["age"]}), "pass the column in data"),
        (lambda f: f.contrast("age", (30, TABLE["age"].sort_index())), "different pandas indexes"),
        (lambda f: f.slope("town"), "Use contrast"),
        (lambda f: f.average(by="nowhere"), "none of the columns"),
        (lambda f: f.average(weights=TABLE["w"].sort_index()), "different pandas indexes"),
        (lambda f: f.average(TABLE, by=TABLE["town"].sort_index()), "different pandas indexes"),
        (lambda f: f.average(weights=-TABLE["w"]), "not negative"),
        (lambda f: f.average(by="treated", weights="treated"), "all zero where"),
        (lambda f: f.average(groups="mean"), "'typical', 'new'"),
        (lambda f: f.summary(sites="beta"), "'b', 'tau', 'z'"),
        (lambda f: f.simulate(do={"treated": 1}), "pass it in data"),
    ],
)
def test_a_mistake_is_told_what_would_work(fit, ask, message):
    with pytest.raises(bq.BayesuqError, match=message):
        ask(fit)


@pytest.mark.long
def test_a_mediator_is_held_unless_it_is_none():
    data = TABLE.assign(y=X)
    fit = chosen(mediation, data, b=[2.0, 0.5, 1.5])
    a, direct, b = fit.draws["b"].T
    assert_allclose(fit.contrast("treated", target="obs").draws[:, 0], direct)
    total = fit.contrast("treated", at={"m": None}, target="obs")
    assert_allclose(total.draws[:, 0], direct + a * b)


@slow
def test_new_groups_are_shared_by_rows_and_by_both_sides_of_a_contrast():
    def model(g, x, num_groups, y=None):
        b = coefficients(2)
        sex = numpyro.sample("other", dist.Normal(0, 5).expand([2]))
        tau = numpyro.sample("tau", dist.HalfNormal())
        z = numpyro.sample("z", dist.Normal().expand([num_groups]))
        mean = b[0] + b[1] * x + tau * z[g] + sex[(x > 100).astype(int)]
        numpyro.sample("obs", dist.Normal(mean, 1), obs=y)

    data = {"g": np.arange(N) % 4, "x": X, "num_groups": 4, "y": X}
    fit = chosen(model, data, 2000, b=[1.0, 2.0], other=[3.0, 0], tau=0.0, z=[5.0] * 4)
    typical = fit.draws["b"] @ [1, X.mean()] + fit.draws["other"][:, 0]
    assert_allclose(fit.average(groups="typical").draws[:, 0], typical)
    spread = (fit.average(groups="new").draws[:, 0] - typical) / fit.draws["tau"]
    assert spread.std() == pytest.approx(0.5, rel=0.06)
    unseen = fit.average(at={"g": 4, "num_groups": 5}).draws[:, 0]
    assert ((unseen - typical) / fit.draws["tau"]).std() == pytest.approx(1, rel=0.06)
    assert_allclose(fit.contrast("x", groups="new").draws[:, 0], fit.draws["b"][:, 1])


@slow
def test_an_input_that_acts_through_fitted_latents_needs_new_units():
    fit = chosen(overdispersed, TABLE, b=[0.5, 0.4], eta=np.zeros(N))
    assert_allclose(fit.average().draws[:, 0], np.exp(fit.draws["eta"]).mean(axis=1))
    for ask in (fit.slope, fit.contrast):
        with pytest.raises(bq.UnsupportedModelError, match="units='new'"):
            ask("x")
    a, b = fit.draws["b"].T[..., None]
    exact = (b * np.exp(a + b * X + 0.125)).mean(axis=1)
    assert_allclose(fit.slope("x", units="new").draws[:, 0], exact, rtol=0.01)


@slow
def test_fitted_rows_keep_their_latents_and_statistics():
    def model(x, dose=1.0, y=None):
        b, noise = coefficients(2), numpyro.sample("noise", dist.Normal().expand([len(x)]))
        rate = jnp.exp(b[0] * dose + b[1] * (x - x.mean()) + noise)
        numpyro.sample("obs", dist.Poisson(rate), obs=y)

    fit = chosen(model, TABLE, b=[0.5, 0.4], noise=X[::-1])
    (a, b), noise = fit.draws["b"].T[..., None], fit.draws["noise"]
    rates = np.exp(a + b * (X - X.mean()) + noise)
    assert_allclose(fit.slope("x").draws[:, 0], (b * rates).mean(axis=1))
    assert_allclose(fit.slope("dose").draws[:, 0], (a * rates).mean(axis=1))
    exact = np.exp(2 * a + b * (3 - X.mean()) + noise).mean(axis=1)
    assert_allclose(fit.average(at={"x": 3, "dose": 2.0}).draws[:, 0], exact)


@slow
def test_classes_get_a_row_each_and_a_matrix_is_set_by_column():
    def model(features, town=None):
        b = numpyro.sample("b", dist.Normal().expand([2, 3]))
        numpyro.sample("obs", dist.Categorical(logits=features @ b), obs=town)

    data = {"features": TABLE[["x", "w"]], "town": TABLE["town"]}
    fit = chosen(model, data, b=np.arange(6.0).reshape(2, 3) / 3)
    b, found = fit.draws["b"], fit.slope("w", at={"x": 1.0})
    p = softmax(TABLE[["x", "w"]].assign(x=1.0).to_numpy() @ b, axis=-1)
    exact = p * (b[:, None, 1] - (p * b[:, None, 1]).sum(axis=-1, keepdims=True))
    assert list(found.table.index) == ["Hull", "Leeds", "York"]
    assert_allclose(found.draws, exact.mean(axis=1))


@slow
def test_a_table_that_the_model_reads_itself():
    def model(frame):
        b = coefficients(2)
        mean = b[0] * (frame["town"] == "York").to_numpy() + b[1] * frame["x"].to_numpy()
        numpyro.deterministic("mean", mean)
        numpyro.deterministic("residual", frame["m"].to_numpy() - mean)
        numpyro.sample("obs", dist.Normal(mean, 1), obs=frame["m"].to_numpy())

    fit = chosen(model, {"frame": TABLE}, b=[1.0, 2.0])
    found = fit.contrast("town", ("Hull", "York"), by="treated")
    assert_allclose(found.draws, fit.draws["b"][:, [0, 0]])
    with pytest.raises(bq.UnsupportedModelError, match="Use contrast"):
        fit.slope("x")
    new = fit.simulate({"frame": TABLE[:3]})
    assert_allclose(new["mean"], fit.draws["mean"][:, :3])
    assert "residual" not in new


@slow
def test_a_linearised_fit_is_averaged_as_it_predicts():
    def model(x, y=None):
        b = coefficients(2)
        numpyro.sample("obs", dist.Bernoulli(logits=b[0] * jnp.tanh(b[1] * x)), obs=y)

    positions = np.random.default_rng(2).normal(size=(8, 2))
    fit = bq.fit(
        model, TABLE, Fixed(positions, anchors=np.ones((1, 2)), anchor_index=np.zeros((1, 8), int))
    )
    assert_allclose(fit.average().draws[:, 0], fit.predict().means.mean(axis=1))
    up, down = (fit.predict({"x": X + step}).means.mean(axis=1) for step in (1e-5, -1e-5))
    assert_allclose(fit.slope("x").draws[:, 0], (up - down) / 2e-5, rtol=1e-5)


@slow
def test_a_mean_without_a_formula_is_integrated_and_a_step_has_no_slope():
    def truncated(x, w=None):
        base = dist.Logistic(coefficients(1) * x, 1.0)
        numpyro.sample("obs", dist.TruncatedDistribution(base, low=0.0), obs=w)

    fit = chosen(truncated, TABLE, b=[1.0])
    exact = [stats.logistic(b).expect(lb=0, conditional=True) for b in fit.draws["b"][:, 0]]
    assert_allclose(fit.average(at={"x": 1}).draws[:, 0], exact, rtol=1e-4)

    def stepped(x, w=None):
        numpyro.sample("obs", dist.Normal(coefficients(1) * (x > 0), 1), obs=w)

    with pytest.raises(bq.UnsupportedModelError, match="steps"):
        chosen(stepped, TABLE, b=[1.0]).slope("x")


@slow
def test_a_process_takes_contrasts_in_other_inputs_and_curves_as_data():
    def model(x, treated, m=None):
        b, z = coefficients(1), numpyro.sample("z", dist.Normal().expand([len(x)]))
        kernel = jnp.exp(-((x[:, None] - x) ** 2)) + 1e-6 * jnp.eye(len(x))
        f = numpyro.deterministic("f", jnp.linalg.cholesky(kernel) @ z)
        numpyro.sample("obs", dist.Normal(f + b * treated, 1), obs=m)

    fit = chosen(model, TABLE[:10], b=[1.0], z=X[:10])
    assert_allclose(fit.contrast("treated").draws, fit.draws["b"])
    assert_allclose(fit.slope("treated").draws, fit.draws["b"])
    with pytest.raises(bq.UnsupportedModelError, match="by='x'"):
        fit.slope("x")
    order, new = np.argsort(X[:3]), {"x": X[:3], "treated": 0}
    assert_allclose(fit.average(new, by="x").draws, fit.draws["f"][:, order], atol=0.01)
    assert_allclose(fit.simulate(new, "f")["f"], fit.draws["f"][:, :3], atol=0.01)


@slow
def test_marginal_effects_match_statsmodels_on_large_data():
    import statsmodels.api as sm

    def model(x, treated, y=None):
        b = coefficients(3)
        numpyro.sample("obs", dist.Bernoulli(logits=b[0] + b[1] * x + b[2] * treated), obs=y)

    random = np.random.default_rng(3)
    rows = pd.DataFrame({"x": random.normal(size=50_000), "treated": random.integers(0, 2, 50_000)})
    y = (random.logistic(0.8 * rows["x"] - 0.5 * rows["treated"]) > 0).astype(int)
    theirs = sm.Logit(y, sm.add_constant(rows)).fit(disp=0).get_margeff(dummy=True)
    fit = bq.fit(model, rows.assign(y=y), "laplace")
    ours = pd.concat([fit.slope("x").table, fit.contrast("treated").table])
    assert_allclose((ours["mean"] - theirs.margeff) / theirs.margeff_se, 0, atol=0.1)
    assert_allclose(ours["sd"], theirs.margeff_se, rtol=0.06)


def test_a_contrast_takes_a_value_for_each_row(fit):
    base, towns = probabilities(fit, TABLE), TABLE["town"].replace("Hull", "York")
    for name, column in {"age": TABLE["age"] + 0.5, "town": towns}.items():
        exact = probabilities(fit, TABLE.assign(**{name: column})) - base
        assert_allclose(fit.contrast(name, (TABLE[name], column)).draws[:, 0], exact.mean(axis=1))


def test_a_typical_or_new_group_may_have_any_label(fit):
    rows = pd.DataFrame({"age": 30, "treated": 1, "town": ["Paris", "Rome", "Paris"]})
    exact = probabilities(fit, rows, effects=False)
    assert_allclose(fit.predict(rows, groups="typical").means, exact)
    paris, rome, again = fit.average(rows, by=[0, 1, 2], groups="new").draws.T
    assert_allclose(paris, again)
    assert not np.isclose(paris, rome).any()
    with pytest.raises(bq.DataError, match="did not see"):
        fit.average(TABLE[:4].assign(town=list("abcd")), groups="new")


@pytest.mark.long
def test_levels_that_the_model_codes_itself_are_not_all_taken_for_the_first():
    def model(dose, m=None):
        level = np.unique(dose, return_inverse=True)[1]
        numpyro.sample("obs", dist.Normal(coefficients(4)[level], 1), obs=m)

    data = {"dose": np.arange(N) % 4 * 10, "m": X}
    fit = chosen(model, data, b=[1.0, 2, 4, 8])
    with pytest.raises(bq.UnsupportedModelError, match="which others there are"):
        fit.contrast("dose", (0, 20))
    found = fit.contrast("dose", (0, 20), data=data)
    assert_allclose(found.draws[:, 0], fit.draws["b"] @ [-1, 0, 1, 0])


def test_the_same_units_do_not_ignore_an_input_of_their_latents():
    fit = chosen(overdispersed, TABLE, b=[0.5, 0.4], eta=np.zeros(N))
    for ask in (fit.predict, fit.simulate, fit.average):
        with pytest.raises(bq.UnsupportedModelError, match="units='new'"):
            ask({"x": X + 1}, units="same")
        with pytest.raises(bq.DataError, match="pandas index of 'x'"):
            ask(TABLE.sort_index(), units="same")
    assert_allclose(fit.predict(TABLE, units="same").means, np.exp(fit.draws["eta"]))


def test_an_estimate_names_the_class_whose_probability_it_is():
    fit = chosen(
        trial, TABLE.assign(y=np.where(X > 0, "died", "alive")), b=[0.0] * 3, tau=0.0, z=[0.0] * 3
    )
    found = fit.average(at={"treated": [0, 1]}, by="treated")
    assert found.name == "P(obs = died)"
    assert found.table.index.names == ["treated", "given treated"]


@slow
def test_a_slope_passes_through_an_ode_but_not_through_its_time():
    def model(time, dose, m=None):
        level = odeint(lambda level, _, rate: -rate * level, 1.0 * dose, time, coefficients(1)[0])
        numpyro.sample("obs", dist.Normal(level, 1), obs=m)

    time = np.linspace(0, 3, N)
    fit = chosen(model, {"time": time, "dose": 10.0, "m": X}, b=[0.5])
    exact = np.exp(-fit.draws["b"] * time).reshape(-1, 2, N // 2).mean(axis=2)
    assert_allclose(fit.slope("dose", by=time > 1.5).draws, exact, rtol=1e-5)
    with pytest.raises(bq.UnsupportedModelError, match="Use contrast"):
        fit.slope("time")


def test_training_columns_that_the_model_ignores_group_and_weight_but_are_never_stored():
    def model(x, y=None):
        numpyro.sample("obs", dist.Normal(x * numpyro.sample("b", dist.Normal())), obs=y)

    rows = pd.DataFrame({"x": [1.0, 3, 5, 7], "y": 1.0, "town": list("aabb"), "n": [1, 3, 1, 1]})
    posterior = bq.fit(model, rows, "laplace")
    found = posterior.average(by="town", weights="n").draws
    np.testing.assert_allclose(found, posterior.draws["b"][:, None] * [2.5, 6])
    assert not pickle.loads(pickle.dumps(replace(read_source(model, rows), function=len))).unused
