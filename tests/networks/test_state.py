"""Models with dropout, running statistics and `numpyro.param`, as NumPyro has people write them."""

import flax.linen as nn
import jax
import jax.extend
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.module import flax_module, random_flax_module

import bayesuq as bq
from bayesuq._runtime.convolutions import with_fast_convolutions
from tests.binding import bind_model
from tests.networks.trained import TEST, TRAIN, LinenCNN, nll

pytestmark = pytest.mark.filterwarnings("error::bayesuq.InferenceWarning")
LAYERS = {"input_shape": (1, 8, 8, 1), "mutable": ["batch_stats"], "apply_rng": ["dropout"]}


def in_training(x, y=None):
    network = random_flax_module("net", LinenCNN(), dist.Normal(), train=True, **LAYERS)
    logits = network(x, train=True, rngs={"dropout": numpyro.prng_key()})
    numpyro.sample("obs", dist.Categorical(logits=logits), obs=y)


def without_priors(x, y=None):
    network = flax_module("net", LinenCNN(), train=True, **LAYERS)
    logits = network(x, train=True, rngs={"dropout": numpyro.prng_key()})
    numpyro.sample("obs", dist.Categorical(logits=logits), obs=y)


def normalised(x, y=None):
    module = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=False), nn.Dense(10)])
    network = random_flax_module(
        "net", module, dist.Normal(), input_shape=(1, 64), mutable=["batch_stats"]
    )
    numpyro.sample("obs", dist.Categorical(logits=network(x.reshape(len(x), -1) / 16)), obs=y)


@pytest.mark.parametrize(
    "model", [in_training, pytest.param(without_priors, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_layers_train_as_written_and_predict_without_noise_or_other_rows(model, tmp_path):
    posterior = bq.fit(model, TRAIN, bq.MAP(num_steps=400))
    probs = posterior.predict(TEST).probs
    assert nll(probs) < 0.2
    assert "Dropout_0" in " ".join(posterior.diagnostics.notes)
    posterior.save(tmp_path / "fit.nc")
    alone = bq.load(tmp_path / "fit.nc", model).predict({"x": TEST["x"][:1]}).probs
    np.testing.assert_allclose(alone, probs[:1], atol=1e-5)


@pytest.mark.parametrize(
    ("model", "method", "layer"),
    [(in_training, "laplace", "Dropout_0"), (normalised, bq.SGHMC(batch_size=32), "layers_1")],
)
def test_a_method_that_cannot_be_right_names_the_layer(model, method, layer):
    with pytest.raises(bq.UnsupportedModelError, match=layer):
        bq.fit(model, TRAIN, method)


@pytest.mark.long
def test_a_param_is_optimised_inside_its_constraint_with_a_note():
    def model(x, y=None):
        noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
        slope = numpyro.sample("slope", dist.Normal(0, 1e4))
        numpyro.sample("obs", dist.Normal(slope * x, noise), obs=y)

    x, errors = np.random.default_rng(0).normal(size=(2, 50))
    y = 2 * x + 0.3 * errors
    posterior = bq.fit(model, {"x": x, "y": y}, "map")
    slope = x @ y / (x @ x)
    noise = np.sqrt(np.mean((y - slope * x) ** 2))
    np.testing.assert_allclose(posterior.draws["noise"], noise, rtol=1e-5)
    np.testing.assert_allclose(posterior.predict({"x": x}).aleatoric_variance, noise**2, rtol=1e-5)
    assert "'noise' had no prior" in " ".join(posterior.diagnostics.notes)

    table = bq.compare(
        model, {"x": x, "y": y}, {"x": x + 1, "y": y + 2}, ["map"], reference=None
    ).table
    assert np.isfinite(table["nll"]).all()


def test_a_model_of_params_alone_is_optimised_or_refused():
    def model(x, y=None):
        numpyro.sample("obs", dist.Normal(numpyro.param("slope", 0.0) * x, 1), obs=y)

    x, y = np.random.default_rng(0).normal(size=(2, 50))
    slope = x @ y / (x @ x)
    posterior = bq.fit(model, {"x": x, "y": y}, "map")
    np.testing.assert_allclose(posterior.predict({"x": x}).mean, slope * x, atol=1e-5)
    with pytest.raises(bq.UnsupportedModelError, match="'slope' would stay"):
        bq.fit(model, {"x": x, "y": y}, "nuts")


def test_images_stay_bytes():
    leaves = jax.tree.leaves(bind_model(normalised, TRAIN).data)
    assert [leaf.dtype for leaf in leaves if np.ndim(leaf) == 4] == [np.uint8]


@pytest.mark.parametrize("scaled_in_fit", [False, True])
def test_images_scaled_on_one_side_only_are_refused(scaled_in_fit):
    def brightness(x, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        numpyro.sample("obs", dist.Normal(slope * x.mean(axis=1), 1), obs=y)

    raw = np.random.default_rng(0).integers(256, size=(20, 4), dtype=np.uint8)
    fitted, other = (raw / 255, raw) if scaled_in_fit else (raw, raw / 255)
    posterior = bq.fit(brightness, {"x": fitted, "y": np.zeros(20)}, "map")
    posterior.predict({"x": fitted + 0.25})
    with pytest.raises(bq.DataError, match="Scale images as in the fit"):
        posterior.predict({"x": other})


def test_a_convolution_has_the_same_gradient_in_the_quick_layout():
    def loss(kernel, images):
        return (jax.lax.conv(images, kernel, (2, 1), "SAME") ** 2).sum()

    def gradients(kernels, images):
        return jax.lax.map(lambda kernel: jax.grad(loss, (0, 1))(kernel, images), kernels)

    random = np.random.default_rng(0)
    inputs = random.normal(size=(2, 4, 3, 2, 3)), random.normal(size=(5, 3, 6, 7))
    program = jax.make_jaxpr(gradients)(*inputs)
    quick = with_fast_convolutions(program)
    assert "transposed_convolution" in str(quick)
    found = jax.jit(jax.extend.core.jaxpr_as_fun(quick))(*inputs)
    for mine, plain in zip(found, gradients(*inputs), strict=True):
        np.testing.assert_allclose(mine, plain, rtol=1e-4, atol=1e-4)


def test_methods_for_networks_say_what_a_model_lacks():
    rows = {"x": np.arange(20.0)[:, None], "y": np.sin(np.arange(20.0))}
    with pytest.raises(bq.UnsupportedModelError, match="dropout"):
        bq.fit(bq.MLP(), rows, "mc_dropout")


@pytest.mark.slow
def test_the_key_that_initialised_a_module_is_not_taken_for_dropout():
    def plain(x, y=None):
        network = flax_module("net", nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(1)]), x)
        numpyro.sample("obs", dist.Normal(network(x)[:, 0], 1), obs=y)

    rows = {"x": np.linspace(-1, 1, 20)[:, None], "y": np.zeros(20)}
    assert bq.fit(plain, rows, "map").predict(rows).means.shape == (1, 20)
    with pytest.raises(bq.UnsupportedModelError, match="has none"):
        bq.fit(plain, rows, "mc_dropout")
