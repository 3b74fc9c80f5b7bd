"""What being taken for a network may change, and what it may not."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.special import expit, logsumexp

import bayesuq as bq
from bayesuq._methods.registry import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
DATA = {"x": X, "y": np.tanh(X * [1.5, 1, 2]) @ [3, -3, 2] + 0.3 * RNG.normal(size=60)}


def saturating(combine):
    """Flipping the signs of a slope and its effect changes nothing, so there are eight modes."""

    def model(x, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 2).expand([3]))
        effect = numpyro.sample("effect", dist.Normal(0, 3).expand([3]))
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        numpyro.sample("obs", dist.Normal(combine(jnp.tanh(x * slope), effect), noise), obs=y)

    return model


@pytest.mark.long
def test_chains_that_agree_only_in_their_predictions_are_not_ok():
    product = bq.fit(saturating(jnp.matmul), DATA).diagnostics
    assert product.verdict == "unchecked"
    assert any("taken for a network" in note for note in product.notes)
    assert bq.fit(saturating(lambda h, w: (h * w).sum(-1)), DATA).diagnostics.verdict == "bad"


@pytest.mark.long
@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "laplace"))
        for name in METHODS
        if name != "mc_dropout"
    ],
)
def test_arviz_scores_the_distributions_that_predict_uses(method):
    posterior = bq.fit(saturating(jnp.matmul), DATA, method)
    scores = posterior.to_arviz()["log_likelihood"]["obs"].values.reshape(-1, len(X))
    mixture = logsumexp(scores, axis=0) - np.log(len(scores))
    np.testing.assert_allclose(mixture, posterior.predict(DATA).log_prob(DATA["y"]), atol=1e-8)


@dataclass(frozen=True)
class Linearised(bq.Method):
    def run(self, problem, key):
        draws = np.random.default_rng(key).normal(size=(1, 20, problem.size))
        return bq.Approximation(draws, anchors=np.full((1, problem.size), 0.3))


@pytest.mark.slow
def test_deterministic_sites_are_linearised_as_predictions_are(tmp_path):
    def model(x, y=None):
        first = numpyro.sample("first", dist.Normal().expand([3, 4]))
        second = numpyro.sample("second", dist.Normal().expand([4, 1]))
        numpyro.deterministic("size", jnp.abs(first).sum())
        logits = numpyro.deterministic("logits", jnp.tanh(x @ first) @ second)
        numpyro.deterministic("chance", jax.nn.sigmoid(logits[:, 0]))
        numpyro.deterministic("odds", jnp.exp(logits))
        numpyro.sample("obs", dist.Bernoulli(logits=logits[:, 0]), obs=y)

    posterior = bq.fit(model, {"x": X, "y": DATA["y"] > 0}, Linearised())
    draws, means = posterior.draws, posterior.predict({"x": X}).means
    np.testing.assert_allclose(draws["chance"], means)
    np.testing.assert_allclose(expit(draws["logits"][..., 0]), means)
    np.testing.assert_allclose(draws["size"], np.abs(draws["first"]).sum(axis=(1, 2)))
    assert "odds" not in draws
    assert any("'odds' is left out" in note for note in posterior.diagnostics.notes)
    posterior.save(tmp_path / "fit.nc")
    np.testing.assert_equal(bq.load(tmp_path / "fit.nc", model).draws, draws)
