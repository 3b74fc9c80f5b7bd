"""Plates as named dimensions, and labelled columns as group numbers."""

import arviz_plots
import arviz_stats
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray
from scipy import stats

import bayesuq as bq
from tests.checking.exact import Scattered

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

RNG = np.random.default_rng(0)
TOWNS = ["Ely", "Ayr", "Rye"]
DATA = {"town": np.tile(TOWNS, 8), "x": RNG.normal(size=(24, 3)), "y": RNG.normal(size=24)}


def towns(town, x, y=None, count=3):
    spread = numpyro.sample("spread", dist.HalfNormal())
    with numpyro.plate("place", count):
        z = numpyro.sample("z", dist.Normal())
    with numpyro.plate("feature", 3):
        beta = numpyro.sample("beta", dist.Normal())
    effect = numpyro.deterministic("effect", spread * z)
    numpyro.deterministic("ranked", jnp.sort(effect))
    with numpyro.plate("row", len(x)):
        mean = numpyro.deterministic("mean", effect[town] + x @ beta)
        numpyro.sample("obs", dist.Normal(mean), obs=y)


@pytest.fixture(scope="module")
def posterior():
    return bq.fit(towns, {**DATA, "count": 3}, Scattered(), coords={"feature": ["u", "v", "w"]})


@pytest.fixture(scope="module")
def tree(posterior):
    return posterior.to_arviz()


def test_plates_of_equal_size_each_get_their_own_labels(posterior, tree):
    fitted = tree["posterior"]
    dims = {name: fitted[name].dims[-1] for name in ("z", "beta", "effect", "ranked", "mean")}
    assert list(dims.values()) == ["place", "feature", "place", "ranked_dim_0", "row"]
    assert list(fitted["place"].values) == sorted(TOWNS)
    assert list(tree["prior"]["feature"].values) == ["u", "v", "w"]
    assert tree["constant_data"]["x"].dims[0] == tree["observed_data"]["obs"].dims[0] == "row"
    assert "effect[Ayr]" in repr(posterior)


def test_the_simulated_groups_follow_the_model(posterior, tree):
    for group, predictive in (("posterior", "posterior_predictive"), ("prior", "prior_predictive")):
        noise = (tree[predictive]["obs"] - tree[group]["mean"]).values.ravel()
        assert stats.kstest(noise, "norm").pvalue > 1e-3
    assert stats.kstest(tree["prior"]["spread"].values[0], "halfnorm").pvalue > 1e-3
    expected = stats.halfnorm.logpdf(posterior.draws["spread"])
    np.testing.assert_allclose(tree["log_prior"]["spread"].values.ravel(), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_statistics_of_arviz_take_the_export(tree):
    pit = arviz_stats.loo_pit(tree)["obs"]
    assert ((pit >= 0) & (pit <= 1)).all()
    assert arviz_stats.psense(tree, var_names=["z"])["z"].sel(place="Rye") > 0
    assert arviz_stats.compare({"one": tree, "same": tree})["elpd_diff"].abs().max() == 0


@pytest.mark.slow
@pytest.mark.parametrize("plot", ["plot_ppc_dist", "plot_prior_posterior", "plot_forest"])
def test_the_plots_of_arviz_take_the_export(tree, plot):
    figure = getattr(arviz_plots, plot)(tree, backend="matplotlib").viz["figure"].item()
    assert any(axes.has_data() for axes in figure.axes)
    plt.close(figure)


def test_new_rows_are_coded_as_in_training_and_after_loading(posterior, tmp_path):
    posterior.save(tmp_path / "fit.nc")
    assert "prior" not in xarray.load_datatree(tmp_path / "fit.nc")
    assert "effect[Ayr]" in repr(bq.load(tmp_path / "fit.nc"))
    new = {"town": pd.Categorical(["Rye", "Ely"], ["Rye", "Ely"]), "x": np.zeros((2, 3))}
    for fit in (posterior, bq.load(tmp_path / "fit.nc", towns)):
        np.testing.assert_allclose(fit.predict(new).means, posterior.draws["effect"][:, [2, 1]])


@pytest.mark.slow
def test_an_unseen_label_is_refused_until_there_is_room_for_it(posterior):
    new = {"town": ["Hull", "Ayr"], "x": np.zeros((2, 3))}
    with pytest.raises(bq.DataError, match=r"'Hull', which the fit did not see.*groups, 4"):
        posterior.predict(new)
    predictive = posterior.predict({**new, "count": 4})
    expected = np.sqrt(1 + np.mean(posterior.draws["spread"] ** 2))
    assert predictive.std[0] == pytest.approx(expected, rel=0.05)
    assert predictive.mean[1] == pytest.approx(posterior.draws["effect"][:, 0].mean())


@pytest.mark.slow
def test_two_calls_share_a_new_group_only_if_its_label_is_the_same(posterior):
    def predict(town, x=0.0):
        return posterior.predict({"town": [town], "x": np.array([[x, 0, 0]]), "count": 4})

    hull, york, moved = predict("Hull"), predict("York"), predict("Hull", 1e-3)
    effect = np.mean(posterior.draws["spread"] ** 2)
    samples = hull.sample(8000)
    assert np.var(samples - york.sample(8000)) == pytest.approx(2 + 2 * effect, rel=0.1)
    assert np.var(samples - moved.sample(8000)) == pytest.approx(2, rel=0.1)
    np.testing.assert_array_equal(samples, predict("Hull").sample(8000))
    assert np.var(hull.means - york.means) > effect
    np.testing.assert_allclose(hull.means, moved.means, atol=0.01)


@pytest.mark.parametrize(
    ("town", "coords", "labels"),
    [
        (pd.Categorical(DATA["town"], TOWNS), {}, TOWNS),
        (list(DATA["town"]), {"place": TOWNS}, TOWNS),
        (pd.Series(np.tile([7, 30, 50], 8), dtype="category"), {}, [7, 30, 50]),
    ],
)
def test_the_order_of_labels_is_the_users(town, coords, labels):
    fit = bq.fit(towns, {**DATA, "town": town, "count": 3}, Scattered(), coords=coords)
    assert f"effect[{labels[0]}]" in repr(fit)
    np.testing.assert_allclose(
        fit.draws["mean"][:, :3] - fit.draws["beta"] @ DATA["x"][:3].T, fit.draws["effect"]
    )


def by_text(town, y):
    mean = numpyro.sample("mean", dist.Normal().expand([3]))
    numpyro.sample("obs", dist.Normal(mean[0] * (town == "Ely")), obs=y)


def by_both(town, y):
    mean = numpyro.sample("mean", dist.Normal().expand([3]))
    numpyro.sample("obs", dist.Normal(mean[town] * (town == "Ely")), obs=y)


def as_number(town, y):
    numpyro.sample("obs", dist.Normal(numpyro.sample("slope", dist.Normal()) * town), obs=y)


@pytest.mark.slow
def test_text_that_the_model_reads_itself_stays_text(tmp_path):
    bq.fit(by_text, DATA, Scattered()).save(tmp_path / "fit.nc")
    fit = bq.load(tmp_path / "fit.nc", by_text)
    expected = stats.norm(fit.draws["mean"][:, :1] * (DATA["town"] == "Ely")).logpdf(DATA["y"])
    scores = bq.load(tmp_path / "fit.nc").to_arviz()["log_likelihood"]["obs"]
    np.testing.assert_allclose(scores.values.reshape(-1, 24), expected)


@pytest.mark.slow
def test_a_class_may_be_text():
    def model(x, town=None):
        logits = numpyro.sample("logits", dist.Normal().expand([3]))
        numpyro.sample("obs", dist.Categorical(logits=x * logits), obs=town)

    fit = bq.fit(model, DATA, Scattered())
    np.testing.assert_array_equal(fit.observed(DATA)[:3], [1, 0, 2])
    with pytest.raises(bq.DataError, match="outside"):
        fit.observed({"x": DATA["x"][:1], "town": ["Hull"]})


@pytest.mark.parametrize(
    ("model", "changes", "coords", "message"),
    [
        (as_number, {}, None, "'town' holds labels, not numbers"),
        (by_both, {}, None, "cannot compare it with 'Ely'"),
        (towns, {"town": [None, *DATA["town"][1:]]}, None, "no label in row 0"),
        (towns, {}, {"plaice": TOWNS}, "not one of the model's plates"),
        (towns, {}, {"feature": ["u"]}, "1 labels for 'feature', which has 3"),
        (towns, {}, {"feature": ["u", "u", "v"]}, "all differ"),
    ],
)
def test_labels_that_would_mislead_are_refused(model, changes, coords, message):
    with pytest.raises(bq.DataError, match=message):
        bq.fit(model, {**DATA, **changes}, Scattered(), coords=coords)
