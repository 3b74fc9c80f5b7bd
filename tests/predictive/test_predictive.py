import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit, logsumexp, ndtr

import bayesuq as bq
from bayesuq._predictive.predictive import under_draws
from bayesuq._predictive.quantiles import invert

X = np.linspace(-1, 1, 6)
TRAIN = {"x": X, "y": 2 * X}


def line(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([2]))
    numpyro.sample("y", dist.Normal(w[0] * x, jnp.sqrt(1 + w[1] * x)), obs=y)


def slopes(count):
    return np.stack([np.random.default_rng(0).normal(2, 1, count), np.zeros(count)], axis=1)


@pytest.mark.parametrize(("draws", "rows"), [(1, 1), (300, 600), (3, 9000)])
def test_blocks_and_chunks_leave_no_trace(predict, draws, rows):
    x = np.linspace(-3, 2, rows)
    predictive = predict(line, TRAIN, slopes(draws), {"x": x})
    means = slopes(draws)[:, :1] * x
    np.testing.assert_allclose(predictive.means, means)
    np.testing.assert_allclose(predictive.epistemic_variance, means.var(axis=0), atol=1e-12)
    expected = logsumexp(stats.norm.logpdf(50.0, means), axis=0, b=1 / draws)
    np.testing.assert_allclose(predictive.log_prob(np.full(rows, 50.0)), expected)
    np.testing.assert_allclose(ndtr(predictive.region(0.8).upper - means).mean(axis=0), 0.9)
    np.testing.assert_allclose(under_draws(predictive, np.array([draws - 1])).mean, means[-1])


def test_one_sample_uses_one_draw_for_all_rows(predict):
    predictive = predict(line, TRAIN, [[-50.0, 0], [50, 0]], {"x": np.ones(600)})
    samples = predictive.sample(200, seed=1)
    assert (samples.std(axis=1) < 1.2).all()
    assert (samples[:, 0] > 0).sum() == 100
    assert len(np.unique(samples)) == samples.size
    np.testing.assert_array_equal(samples, predictive.sample(200, seed=1))
    assert (samples != predictive.sample(200, seed=2)).all()


def test_single_precision_fits_give_double_precision_quantiles(predict):
    predictive = predict(line, TRAIN, [0.0, 0.0], dtype="float32")
    np.testing.assert_allclose(predictive.quantile(1 - 1e-6), stats.norm.isf(1e-6), rtol=1e-8)


def test_invalid_parameters_raise(predict):
    with pytest.raises(bq.InferenceError, match="row 1: Normal's scale"):
        predict(line, TRAIN, [1.0, 0.5], {"x": np.array([0, -3.0])}).region()


def test_misuse_is_refused(predict):
    predictive = predict(line, TRAIN, slopes(2))
    for y in (X[:, None], X[:1], 0.0, X * np.nan, ["a"] * 6):
        for method in (predictive.log_prob, predictive.region().contains):
            with pytest.raises(bq.DataError, match=r"^y "):
                method(y)
    for method, value in [("quantile", 90), ("quantile", np.nan), ("region", 1), ("sample", 0)]:
        with pytest.raises(bq.DataError, match="must"):
            getattr(predictive, method)(value)
    with pytest.raises(bq.UnsupportedModelError, match="categorical"):
        predictive.probs  # noqa: B018


def test_masked_outcomes_are_not_scored(predict):
    predictive = predict(line, TRAIN, slopes(2))
    scores = predictive.log_prob(np.ma.masked_invalid(np.where(X > 0, np.nan, X)))
    assert scores.mean() == pytest.approx(predictive.log_prob(X)[:3].mean())


@pytest.mark.parametrize("draws", [1, 2000])
def test_per_row_latents_are_aleatoric(predict, draws):
    def model(x, y=None):
        slope = numpyro.sample("slope", dist.Normal())
        with numpyro.plate("rows", len(x)):
            own = numpyro.sample("own", dist.Normal())
            numpyro.sample("y", dist.Normal(slope * x + own, 0.1), obs=y)

    positions = np.full((draws, 7), 5.0)
    positions[:, bq.Problem(model, TRAIN).layout["slope"].start] = slope = slopes(draws)[:, 0] / 5
    predictive = predict(model, TRAIN, positions)
    assert predictive.means.shape == (draws, 6)
    # Four standard errors of 16,384 components.
    np.testing.assert_allclose(predictive.aleatoric_variance, 1.01, atol=0.045)
    np.testing.assert_allclose(predictive.epistemic_variance, slope.var() * X**2, atol=0.015)
    truth = stats.norm.pdf(0, slope[:, None] * X, 1.01**0.5).mean(axis=0)
    np.testing.assert_allclose(predictive.log_prob(np.zeros(6)), np.log(truth), atol=0.09)
    np.testing.assert_allclose(predictive.sample(4000).std(axis=0), predictive.std, atol=0.05)


def test_per_row_latents_of_labels_are_aleatoric(predict):
    def model(x, y=None):
        with numpyro.plate("rows", len(x)):
            own = numpyro.sample("own", dist.Normal(x))
            numpyro.sample("y", dist.Bernoulli(logits=own), obs=y)

    predictive = predict(model, {"x": X, "y": (X > 0) * 1}, np.zeros((2048, 6)))
    truth = [stats.norm(x).expect(expit) for x in X]
    np.testing.assert_allclose(predictive.probs[:, 1], truth, atol=0.007)
    assert (predictive.epistemic_entropy < 0.002).all()


@pytest.mark.long
def test_a_new_group_is_epistemic_and_the_same_in_every_chunk(predict):
    def model(group, groups, y=None):
        with numpyro.plate("groups", groups):
            effect = numpyro.sample("effect", dist.Normal(0, 2))
        numpyro.sample("y", dist.Normal(effect[group], 0.01), obs=y)

    train = {"group": np.arange(6) % 3, "groups": 3, "y": X}
    predictive = predict(model, train, [1.0, 2, 3], {"group": np.r_[1, [3] * 300], "groups": 4})
    np.testing.assert_allclose(predictive.epistemic_variance[:2], [0, 4], atol=0.5)
    np.testing.assert_allclose(predictive.aleatoric_variance, 1e-4)
    assert predictive.means.shape == (1, 301)
    many = predict(model, train, [[1.0, 2, 3]] * 500, {"group": np.array([3]), "groups": 4})
    assert many.means.std() == pytest.approx(2, abs=0.25)
    samples = predictive.sample(200)
    np.testing.assert_allclose(samples[:, 1], samples[:, -1], atol=0.1)


def test_anchors_linearise_the_mean_and_the_log_scale(predict):
    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal())
        numpyro.sample("y", dist.Normal(jnp.sin(w * x), w**2 + 1), obs=y)

    positions, anchors = np.array([[-4.0], [3.0]]), np.array([[1.0], [2.0]])
    predictive = predict(model, TRAIN, positions, anchors=anchors, anchor_index=np.array([1, 0]))
    at = anchors[::-1]
    step = positions - at
    np.testing.assert_allclose(predictive.means, np.sin(at * X) + X * np.cos(at * X) * step)
    scales = (at**2 + 1) * np.exp(2 * at / (at**2 + 1) * step)
    np.testing.assert_allclose(predictive.aleatoric_variance, np.mean(scales**2))


@pytest.mark.parametrize("family", ["t", "gamma", "nbinom"])
def test_quantiles_are_found_from_useless_guesses(family):
    rng = np.random.default_rng(0)
    shape, size = 10 ** rng.uniform(-0.7, 2, 300), 10 ** rng.uniform(-9, 0, 300)
    law = {
        "t": stats.t(shape, 0, 1 / size),
        "gamma": stats.gamma(shape, scale=size),
        "nbinom": stats.nbinom(shape, size),
    }[family]
    q, guess = rng.uniform(1e-4, 1 - 1e-4, 300), rng.normal(size=(2, 300)) * 1e3
    bounds, discrete = np.broadcast_arrays(*law.support(), q)[:2], family == "nbinom"
    found = invert(lambda y, mask: law.cdf(y)[mask], q, guess, bounds, discrete=discrete)
    np.testing.assert_allclose(found, law.ppf(q), rtol=1e-6)


def test_an_edited_class_is_not_served_from_old_code(predict):
    class Own(dist.Normal):
        def sample(self, key, sample_shape=()):
            return self.loc + 1

    def model(x, y=None):
        numpyro.sample("y", Own(numpyro.sample("w", dist.Normal()) * x), obs=y)

    np.testing.assert_allclose(predict(model, TRAIN, [1.0]).sample(1)[0], X + 1)
    Own.sample = lambda self, key, sample_shape=(): self.loc + 2
    np.testing.assert_allclose(predict(model, TRAIN, [1.0]).sample(1)[0], X + 2)
