"""The ready network, and networks that users write, under MCLMC."""

from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import stats
from sklearn.datasets import load_digits

import bayesuq as bq
from bayesuq._model.arguments import Arguments, Static, buffers_of
from bayesuq._runtime.programs import reused_compilation
from bayesuq._tabular.glm import glm_for
from benchmarks.datasets import uci_split
from models import convolutional, plain_network

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

SHORT = bq.MCLMC(num_chains=2, num_warmup=1000, num_steps=2000, num_draws=100)


def curve(rows, seed):
    """Far from standard units, with a constant column and noise that triples along the way."""
    random = np.random.default_rng(seed)
    along = random.uniform(-1, 1, rows)
    truth = stats.norm(5000 + 300 * np.sin(3 * along), 40 + 20 * along)
    x = np.column_stack([1990 + 20 * along, np.full(rows, 0.1)])
    return {"x": x, "y": truth.rvs(random_state=random)}, truth


def likelihood(model, data):
    """The observed site's distribution at fixed weights, and the value of every site."""
    units = buffers_of(model, data)

    def adapted(x):
        return Arguments({"x": x}, Static({}), units).call(model)

    def run(x):
        random = np.random.default_rng(0)
        filled = handlers.substitute(
            adapted, substitute_fn=lambda site: fill(site) if site["type"] == "sample" else None
        )

        def fill(site):
            return random.uniform(0.1, 1, site["fn"].shape())

        trace = handlers.trace(filled).get_trace(x)
        return trace["obs"]["fn"], {name: site["value"] for name, site in trace.items()}

    return run


@pytest.fixture(scope="module")
def posterior():
    return bq.fit(bq.MLP(hidden_sizes=(12,)), curve(300, 0)[0], SHORT, dtype="float32")


@pytest.mark.slow
def test_unscaled_data_are_predicted_almost_as_well_as_by_the_truth(posterior):
    test, truth = curve(500, 1)
    predictive = posterior.predict(test)
    assert predictive.log_prob(test["y"]).mean() > truth.logpdf(test["y"]).mean() - 0.06
    assert np.sqrt(np.mean((predictive.mean - truth.mean()) ** 2)) < 12
    # Constant noise would be off by 0.3 in root mean square; two numbers from 300 rows, by 0.06.
    misfit = np.log(np.sqrt(predictive.aleatoric_variance) / truth.std())
    assert np.sqrt(np.mean(misfit**2)) < 0.15


@pytest.mark.long
def test_uncertainty_grows_away_from_the_data_and_stays_finite(posterior):
    predictive = posterior.predict({"x": np.array([[1990, 0.1], [2050, 0.1], [1e9, 0.1]])})
    assert predictive.epistemic_variance[1] > 25 * predictive.epistemic_variance[0]
    assert np.isfinite(predictive.std).all()


def test_a_saved_fit_recovers_its_units(posterior, tmp_path):
    test = curve(500, 1)[0]
    posterior.save(tmp_path / "fit.nc")
    loaded = bq.load(tmp_path / "fit.nc", bq.MLP(hidden_sizes=[12]))
    np.testing.assert_array_equal(loaded.predict(test).mean, posterior.predict(test).mean)


@pytest.mark.parametrize("ready", [lambda y: bq.MLP(hidden_sizes=(3,)), partial(glm_for, "normal")])
def test_data_in_other_units_share_compiled_code_but_not_the_units(ready):
    data = curve(20, 0)[0]
    first = bq.Problem(ready(data["y"]), data)
    other = {"x": data["x"], "y": data["y"] / 100 - 7}
    with reused_compilation() as reused:
        second = bq.Problem(ready(other["y"]), other)
    assert reused.found_ready
    assert all(reused.found_ready.values())
    position = np.full(first.size, 1e-4)
    gain = second.value_and_grad(position)[0] - first.value_and_grad(position)[0]
    assert gain == pytest.approx(20 * np.log(100))


def test_a_change_of_units_changes_only_the_units():
    data = curve(20, 0)[0]
    other = {"x": data["x"] * [0.5, 1] - [1000, 0], "y": data["y"] / 100 - 50}
    first, second = (jax.jit(likelihood(bq.MLP(), d))(d["x"])[0] for d in (data, other))
    np.testing.assert_allclose(np.array(first.loc) / 100 - 50, second.loc, atol=2e-3)
    np.testing.assert_allclose(np.array(first.scale) / 100, second.scale, rtol=2e-3)


@pytest.mark.parametrize(
    ("settings", "family", "outputs", "varies"),
    [
        ({}, dist.Normal, 1, True),
        ({"noise": "constant", "likelihood": "student_t"}, dist.StudentT, 1, False),
        ({"num_classes": 3}, dist.CategoricalLogits, 3, False),
    ],
)
def test_settings_shape_the_model(settings, family, outputs, varies):
    data = {"x": np.linspace(0, 1, 7), "y": np.arange(7) % 3}
    run = likelihood(bq.MLP(hidden_sizes=(5, 4), **settings), data)
    distribution, sites = jax.eval_shape(run, data["x"])
    assert isinstance(distribution, family)
    assert sites["obs"].shape == (7,)
    shapes = [sites[f"weights_{layer}"].shape for layer in (0, 1, "out")]
    assert shapes == [(1, 5), (5, 4), (4, outputs)]
    assert ("noise_slopes" in sites) == varies


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_sizes": 50},
        {"hidden_sizes": ()},
        {"hidden_sizes": (0,)},
        {"num_classes": 1},
        {"noise": "learnt"},
        {"likelihood": "student_t", "num_classes": 2},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(bq.DataError, match=next(iter(settings))):
        bq.MLP(**settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.zeros((4, 2))}, "one target value"),
        ({"y": np.ones(4)}, "same in every row"),
        ({"y": None}, "needs the data"),
        ({"x": np.array([0, 1, np.nan, 3])}, r"'x'.*row 2"),
        ({"y": np.array([0, np.inf, 2, 3])}, r"'y'.*row 1"),
        ({"y": np.array(list("abab"))}, "'y'.*numbers"),
    ],
)
def test_bad_data_are_refused(change, message):
    with pytest.raises(bq.DataError, match=message):
        bq.fit(bq.MLP(), {"x": np.arange(4.0), "y": np.arange(4.0)} | change, SHORT)


def test_another_number_of_features_is_refused(posterior):
    for width in (1, 3):
        with pytest.raises(bq.DataError, match="x"):
            posterior.predict({"x": np.zeros((5, width))})


@pytest.mark.slow
def test_classes_that_no_line_separates():
    x = np.random.default_rng(0).normal(size=(700, 2))
    y = np.digitize(np.hypot(*x.T), [0.9, 1.5])
    posterior = bq.fit(bq.MLP(num_classes=3), {"x": 100 * x[:400], "y": y[:400]}, SHORT)
    assert np.mean(posterior.predict({"x": 100 * x[400:]}).probs.argmax(axis=1) == y[400:]) > 0.93


@pytest.mark.slow
def test_a_network_whose_weights_sit_under_a_learnt_scale_does_not_collapse():
    def centred(x, y=None):
        spread = numpyro.sample("spread", dist.HalfNormal(1))
        first = numpyro.sample("first", dist.Normal(0, spread).expand([2, 30]))
        second = numpyro.sample("second", dist.Normal(0, spread).expand([30]))
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        numpyro.sample("obs", dist.Normal(jax.nn.tanh(x @ first) @ second, noise), obs=y)

    random = np.random.default_rng(0)
    x = np.column_stack([random.uniform(-2, 2, 140), np.ones(140)])
    truth = np.sin(2 * x[:, 0])
    train = {"x": x[:40], "y": truth[:40] + random.normal(0, 0.1, 40)}
    mean = bq.fit(centred, train, SHORT).predict({"x": x[40:]}).mean
    assert np.sqrt(np.mean((mean - truth[40:]) ** 2)) < 0.1


@pytest.mark.slow
def test_a_plain_network_beats_published_hmc_on_energy_at_the_defaults(shared_data):
    raw = uci_split("energy", 0)
    train, test = (
        {k: (v - raw[0][k].mean(0)) / raw[0][k].std(0) for k, v in r.items()} for r in raw
    )
    predictive = bq.fit(plain_network.model, train, "mclmc", dtype="float32").predict(test)
    assert predictive.log_prob(test["y"]).mean() - np.log(raw[0]["y"].std()) > -0.93


@pytest.mark.slow
def test_the_convolutional_network_reads_digits():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, y = digits.images[order] / 16, digits.target[order]
    method = bq.MCLMC(num_chains=2, num_warmup=400, num_steps=400, num_draws=40)
    posterior = bq.fit(convolutional.model, {"x": x[:400], "y": y[:400]}, method, dtype="float32")
    assert np.mean(posterior.predict({"x": x[400:]}).probs.argmax(axis=1) == y[400:]) > 0.93
