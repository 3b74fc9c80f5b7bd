"""A trained network as a predictor by itself, and with a dict of arrays as its input."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.special import expit, softmax

import bayesuq as bq

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
WEIGHTS = np.array([[1.0, -1.0, 0.0], [0.0, 1.0, -1.0]], "float32")


def linear(kernel, **settings):
    return bq.Network(nn.Dense(kernel.shape[1], use_bias=False), {"kernel": kernel}, **settings)


def classes(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 2))
    return {"x": x, "y": (x @ WEIGHTS + random.gumbel(size=(rows, 3))).argmax(axis=1)}


def test_recalibrating_finds_how_much_the_logits_were_inflated():
    scaled = bq.recalibrate(linear(3 * WEIGHTS), classes(4000, 0))
    assert scaled.factor == pytest.approx(3, rel=0.1)


@pytest.mark.long
def test_the_network_is_a_row_of_a_comparison():
    network, test = linear(WEIGHTS), classes(300, 1)
    table = bq.compare(network, classes(50, 0), test, [network], reference=None).table
    probs = softmax(test["x"] @ WEIGHTS, axis=1)[np.arange(300), test["y"]]
    assert table.loc["Network", "nll"] == pytest.approx(-np.log(probs).mean(), rel=1e-4)


def test_one_logit_gives_two_classes():
    x = classes(5, 0)["x"]
    probs = linear(WEIGHTS[:, :1], likelihood="bernoulli").predict({"x": x}).probs
    np.testing.assert_allclose(probs[:, 1], expit(x[:, 0]), rtol=1e-5)


def test_a_regression_is_conformalized_by_its_errors():
    x, errors = classes(99, 0)["x"], np.arange(1.0, 100)
    network = linear(WEIGHTS[:, :1], likelihood="normal")
    conformal = bq.conformalize(network, {"x": x, "y": x[:, 0] + errors}, "absolute")
    assert conformal.region({"x": np.zeros((1, 2))}).upper == pytest.approx([90], rel=1e-4)


def test_untrained_weights_do_not_predict():
    with pytest.raises(bq.UnsupportedModelError, match="Only a trained network"):
        linear(WEIGHTS, trained=False).predict(classes(5, 0))


class Joined(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, use_bias=False)(jnp.hstack([x["pair"], x["single"][:, None]]))


class JoinedRow(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return jnp.append(x["pair"], x["single"]) @ self.weight


@pytest.mark.long
@pytest.mark.parametrize("library", ["linen", pytest.param("equinox", marks=pytest.mark.slow)])
def test_a_dict_of_inputs_gives_linear_regression_on_them_all(library, tmp_path):
    random = np.random.default_rng(0)
    x, new = random.normal(size=(40, 3)), random.normal(size=(5, 3))
    y = x.sum(axis=1) + random.normal(size=40)
    covariance = np.linalg.inv(x.T @ x + np.eye(3))
    mean = (covariance @ x.T @ y)[:, None].astype("float32")
    arguments = (Joined(), {"Dense_0": {"kernel": mean}})
    arguments = arguments if library == "linen" else (JoinedRow(jnp.asarray(mean)),)
    network = bq.Network(
        *arguments, likelihood=lambda f: dist.Normal(f[:, 0]), prior_scale=1, layers="last"
    )
    seen, unseen = ({"x": {"pair": rows[:, :2], "single": rows[:, 2]}} for rows in (x, new))
    bq.fit(network, seen | {"y": y}, bq.Laplace(num_draws=4000)).save(tmp_path / "fit.nc")
    found = bq.load(tmp_path / "fit.nc", network).predict(unseen).epistemic_variance
    expected = np.einsum("ij,jk,ik->i", new, covariance, new)
    np.testing.assert_allclose(found, expected, rtol=4 * (2 / 4000) ** 0.5)
    own = bq.Network(*arguments, likelihood="normal").predict(unseen)
    np.testing.assert_allclose(own.mean, new @ mean[:, 0], atol=1e-5)


def test_inputs_of_different_lengths_are_refused():
    network = bq.Network(Joined(), {"Dense_0": {"kernel": np.ones((3, 1))}}, likelihood="normal")
    with pytest.raises(bq.DataError, match="same rows"):
        bq.fit(network, {"x": {"pair": np.ones((9, 2)), "single": np.ones(8)}, "y": np.ones(9)})
