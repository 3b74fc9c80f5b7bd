"""Networks trained elsewhere, held against their own libraries and closed forms."""

import cloudpickle
import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.special import softmax

import bayesuq as bq
from bayesuq._methods.swag import gaussian_draws
from tests.binding import bind_model
from tests.networks.trained import IMAGES, TEST, TRAIN, equinox, flax_nnx, linen, nll

pytestmark = pytest.mark.filterwarnings("error::bayesuq.InferenceWarning")
LIBRARIES = [linen, flax_nnx, pytest.param(equinox, marks=pytest.mark.slow)]


@pytest.mark.long
@pytest.mark.parametrize("library", LIBRARIES)
def test_weights_without_spread_predict_as_their_library_does(library, tmp_path):
    arguments, logits = library()
    network = bq.Network(*arguments, layers="last", prior_scale=1e-6)
    posterior = bq.fit(network, TRAIN, bq.Laplace(structure="diagonal", num_draws=4))
    assert sorted(values[0].size for values in posterior.draws.values()) == [10, 1440]
    probs = posterior.predict(TEST).probs
    np.testing.assert_allclose(probs, softmax(logits, axis=1), atol=1e-4)

    posterior.save(tmp_path / "fit.nc")
    sent = cloudpickle.loads(cloudpickle.dumps(posterior))
    for copy in (bq.load(tmp_path / "fit.nc", network), sent):
        np.testing.assert_allclose(copy.predict(TEST).probs, probs, atol=1e-6)


@pytest.mark.slow
def test_frozen_weights_and_statistics_are_saved_with_the_fit(tmp_path):
    (module, variables), _ = linen()
    method = bq.Laplace(structure="diagonal", num_draws=4, tune_prior=False)
    posterior = bq.fit(bq.Network(module, variables, layers="Dense_0"), TRAIN, method)
    posterior.save(tmp_path / "fit.nc")
    blank = bq.Network(module, module.init(jax.random.key(1), IMAGES[:1]), layers="Dense_0")
    loaded = bq.load(tmp_path / "fit.nc", blank)
    np.testing.assert_allclose(loaded.predict(TEST).probs, posterior.predict(TEST).probs, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("library", [linen, flax_nnx, equinox])
@pytest.mark.parametrize("method", ["laplace", "swag", "map", bq.DeepEnsemble(num_members=2)])
def test_no_method_loses_what_the_network_learnt(library, method, tmp_path):
    arguments, logits = library()
    posterior = bq.fit(network := bq.Network(*arguments), TRAIN, method)
    probs = posterior.predict(TEST).probs
    assert nll(probs) < 1.1 * nll(softmax(logits, axis=1))
    posterior.save(tmp_path / "fit.nc")
    np.testing.assert_allclose(bq.load(tmp_path / "fit.nc", network).predict(TEST).probs, probs)


@pytest.mark.long
def test_last_layer_laplace_is_linear_regression_on_the_features():
    random = np.random.default_rng(0)
    module = eqx.nn.MLP(2, "scalar", 6, 1, jax.nn.tanh, key=jax.random.key(0))
    x, new = random.normal(size=(80, 2)), 3 * random.normal(size=(10, 2))
    y = np.sin(x[:, 0]) + 0.3 * random.normal(size=80)
    seen, unseen = (
        np.column_stack([np.tanh(jax.vmap(module.layers[0])(rows)), np.ones(len(rows))])
        for rows in (x, new)
    )
    covariance = np.linalg.inv(seen.T @ seen / 0.3**2 + np.eye(7) / 2**2)
    mean = (covariance @ seen.T @ y / 0.3**2).astype("float32")
    module = eqx.tree_at(
        lambda m: (m.layers[1].weight, m.layers[1].bias), module, (mean[None, :6], mean[6:])
    )
    network = bq.Network(
        module, likelihood=lambda f: dist.Normal(f, 0.3), prior_scale=2, layers="last"
    )
    found = bq.fit(network, {"x": x, "y": y}, bq.Laplace(num_draws=4000)).predict({"x": new})
    sds = np.sqrt(np.einsum("ij,jk,ik->i", unseen, covariance, unseen))
    assert (np.abs(found.mean - unseen @ mean) < 4 * sds / 4000**0.5).all()
    np.testing.assert_allclose(np.sqrt(found.epistemic_variance), sds, rtol=4 / 8000**0.5)


@pytest.mark.slow
def test_mc_dropout_has_the_spread_of_the_librarys_own_masks(tmp_path):
    (module, variables), logits = linen()
    rows = {"x": TEST["x"][:20]}
    posterior = bq.fit(network := bq.Network(module, variables), TRAIN, bq.MCDropout(num_draws=400))
    assert list(posterior.draws) == ["dropout_seed"]
    probs = posterior.predict(rows).draw_probs
    found = np.log(probs[..., 0] / probs[..., 1])
    _, state = module.apply(variables, rows["x"], capture_intermediates=True)
    features = np.asarray(state["intermediates"]["Dropout_0"]["__call__"][0])
    contrast = variables["params"]["Dense_0"]["kernel"] @ np.array([1, -1] + [0] * 8)
    sds = np.sqrt(features**2 @ contrast**2 * 0.2 / 0.8)
    assert (np.abs(found.mean(axis=0) - (logits[:20, 0] - logits[:20, 1])) < 4 * sds / 20).all()
    np.testing.assert_allclose(found.std(axis=0), sds, rtol=4 / 800**0.5)
    posterior.save(tmp_path / "fit.nc")
    np.testing.assert_array_equal(
        bq.load(tmp_path / "fit.nc", network).predict(rows).draw_probs, probs
    )


@pytest.mark.slow
def test_each_swag_draw_predicts_with_the_statistics_of_its_own_weights():
    (module, variables), logits = linen()
    method = bq.SWAG(num_draws=3, num_snapshots=3)
    posterior = bq.fit(bq.Network(module, variables), TRAIN, method)
    assert nll(posterior.predict(TEST).probs) < 1.5 * nll(softmax(logits, axis=1))
    draws = posterior.draws
    (means,) = (values for name, values in draws.items() if name.endswith("BatchNorm_0.mean"))
    patches = np.lib.stride_tricks.sliding_window_view(TRAIN["x"][..., 0] / 16, (3, 3), (1, 2))
    expected = np.einsum("ij,dijkc->dc", patches.mean(axis=(0, 1, 2)), draws["Conv_0.kernel"])
    np.testing.assert_allclose(means, expected + draws["Conv_0.bias"], atol=0.005)
    assert means.std(axis=0).min() > 0


def test_swag_has_half_a_diagonal_and_half_a_low_rank_covariance():
    random = np.random.default_rng(0)
    snapshots = random.normal(size=(12, 3)) @ random.normal(size=(3, 3))
    last = snapshots[-5:] - snapshots.mean(axis=0)
    expected = (np.diag(snapshots.var(axis=0, ddof=1)) + last.T @ last / 4) / 2
    found = np.cov(gaussian_draws(snapshots, 5, 40_000, random).T)
    np.testing.assert_allclose(found, expected, atol=4 * expected.max() * (2 / 40_000) ** 0.5)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["untrained", "statistics", "units"])
def test_weights_that_do_not_fit_the_data_are_called_bad(fault):
    (module, variables), _ = linen()
    blank, data = module.init(jax.random.key(1), IMAGES[:1]), TRAIN
    if fault == "untrained":
        variables = blank
    elif fault == "statistics":
        variables = variables | {"batch_stats": blank["batch_stats"]}
    else:
        data = TRAIN | {"x": TRAIN["x"] // 8}
    with pytest.warns(bq.InferenceWarning, match="weights"):
        posterior = bq.fit(bq.Network(module, variables), data, bq.MCDropout(num_draws=400))
    assert posterior.diagnostics.verdict == "bad"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": "Dense_7"}, "no layer 'Dense_7'.*Dense_0"),
        ({"likelihood": "softmax"}, "likelihood must be one of"),
        ({"prior_scale": 0}, "positive"),
        ({"variables": None}, "needs its variables"),
        ({"module": dict}, "Flax"),
    ],
)
def test_bad_arguments_name_their_cause(settings, message):
    (module, variables), _ = linen()
    with pytest.raises(bq.DataError, match=message):
        bq.Network(**{"module": module, "variables": variables} | settings)


@pytest.mark.parametrize(
    ("ending", "width", "likelihood", "remedy"),
    [
        (nn.softmax, 3, "categorical", lambda p: dist.Categorical(p)),
        (nn.sigmoid, 1, "bernoulli", lambda p: dist.Bernoulli(p.ravel())),
    ],
)
def test_probabilities_are_not_taken_for_logits(ending, width, likelihood, remedy):
    rows = {"x": np.linspace(-1, 1, 20)[:, None], "y": np.arange(20) % 2}
    module = nn.Sequential([nn.Dense(width), ending])
    variables = module.init(jax.random.key(0), rows["x"])
    with pytest.raises(bq.DataError, match="probabilities, not logits"):
        bind_model(bq.Network(module, variables, likelihood=likelihood), rows)
    assert bind_model(bq.Network(module, variables, likelihood=remedy), rows).size == 2 * width


def test_the_last_layer_is_every_head():
    class Heads(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.tanh(nn.LayerNorm()(nn.Dense(3, name="z")(x)))
            return nn.Dense(1, name="mean")(hidden)[:, 0], nn.Dense(1, name="sd")(hidden)[:, 0]

    rows = {"x": np.linspace(-1, 1, 20)[:, None], "y": np.arange(20.0)}
    network = bq.Network(
        Heads(),
        Heads().init(jax.random.key(0), rows["x"]),
        likelihood=lambda out: dist.Normal(out[0], nn.softplus(out[1])),
        layers="last",
    )
    assert {name.partition(".")[0] for name in bind_model(network, rows).layout} == {"mean", "sd"}


@pytest.mark.slow
def test_the_default_prior_suits_a_target_in_any_units():
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(60, 3)), np.array([[2e4, -3e4, 1e4]], "float32")
    y = x @ weights.T + 1e3 * random.normal(size=(60, 1))
    module = eqx.nn.Linear(3, 1, use_bias=False, key=jax.random.key(0))
    module = eqx.tree_at(lambda m: m.weight, module, np.linalg.lstsq(x, y)[0].T.astype("float32"))
    network = bq.Network(module, likelihood="normal")
    found = bq.fit(network, {"x": x, "y": y}, bq.Laplace(num_draws=4000)).predict({"x": np.eye(3)})
    expected = found.aleatoric_variance * np.diag(np.linalg.inv(x.T @ x))
    np.testing.assert_allclose(found.epistemic_variance, expected, rtol=4 * (2 / 4000) ** 0.5)
