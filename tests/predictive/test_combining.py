"""Contrasts between predictions, mixtures of models, and other libraries' predictions."""

from types import SimpleNamespace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit, softmax

import bayesuq as bq
from bayesuq._predictive.stack import stack
from tests.predictive.test_predictive import TRAIN, X, line, slopes


def test_two_predictions_share_their_draws_and_not_their_noise(predict):
    def sample(x, **target):
        return predict(line, TRAIN, slopes(1000), {"x": np.full(2, x), **target}).sample(4000)

    one, two = sample(1.0), sample(2.0)
    # The slope has variance 1 and each noise 1: shared noise gives 1, unpaired draws 7.
    np.testing.assert_allclose((two - one).var(axis=0), 2 + slopes(1000)[:, 0].var(), atol=0.27)
    np.testing.assert_array_equal(one, sample(1.0, y=np.array([5.0, 7.0])))


def test_a_stack_is_the_weighted_mixture(predict):
    members = [predict(line, TRAIN, [slope, 0.0]) for slope in (-4.0, 9.0, 3.0)]
    stacked, weights = stack(members, [1, 0, 3]), np.array([0.25, 0.75])
    parts = stats.norm(np.outer([-4, 3], X))
    np.testing.assert_allclose(stacked.mean, 1.25 * X)
    np.testing.assert_allclose(stacked.means.mean(axis=0), 1.25 * X)
    np.testing.assert_allclose(stacked.epistemic_variance, 0.25 * 0.75 * (7 * X) ** 2)
    np.testing.assert_allclose(stacked.std**2, 1 + stacked.epistemic_variance)
    np.testing.assert_allclose(stacked.log_prob(X), np.log(weights @ parts.pdf(X)))
    for q in (0.01, 0.25, 0.9):
        np.testing.assert_allclose(weights @ parts.cdf(stacked.quantile(q)), q)
    samples = stacked.sample(2000)
    assert stats.kstest(weights @ parts.cdf(samples[:, :1, None])[..., 0].T, "uniform")[1] > 1e-4
    # One sample takes one model for all rows, and the models are shuffled.
    first = samples @ X < 0
    assert first.sum() == 500
    assert 200 < first[:1000].sum() < 300
    with pytest.raises(bq.DataError, match="one kind and shape"):
        stack([members[0], predict(line, TRAIN, [0.0, 0.0], {"x": X[:2]})], [1, 1])


@pytest.mark.long
def test_labels_by_draw_and_stacked(predict):
    def model(x, y=None):
        numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("w", dist.Normal()) * x), obs=y)

    members = [predict(model, {"x": X, "y": (X > 0) * 1}, w) for w in ([-1.0, 2.0], [5.0])]
    ones = expit(np.outer([-1, 2, 5], X))
    np.testing.assert_allclose(members[0].draw_probs, np.stack([1 - ones, ones], -1)[:2])
    stacked, weights = stack(members, [0.4, 0.6]), np.array([0.2, 0.2, 0.6])
    np.testing.assert_allclose(stacked.probs[:, 1], weights @ ones)
    np.testing.assert_allclose(stacked.draw_probs.mean(axis=0), stacked.probs)
    np.testing.assert_allclose(stacked.aleatoric_entropy, weights @ stats.bernoulli(ones).entropy())
    np.testing.assert_array_equal(stacked.quantile(0.5), weights @ ones > 0.5)


def outside(predict):
    return SimpleNamespace(predict=predict, observed=lambda data: data["y"])


def classifier(link):
    return outside(lambda data: SimpleNamespace(kind="categorical", probs=link(3 * data["logits"])))


@pytest.fixture(scope="module")
def labelled():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 4))
    return {"logits": logits, "y": (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)}


def test_an_outside_classifier_is_recalibrated(labelled, tmp_path):
    scaled = bq.recalibrate(classifier(lambda z: softmax(z, axis=1)), labelled)
    assert scaled.factor == pytest.approx(3, rel=0.08)
    predictive, expected = (
        scaled.predict(labelled),
        softmax(3 * labelled["logits"] / scaled.factor, 1),
    )
    np.testing.assert_allclose(predictive.probs, expected)
    assert (predictive.sample(20) == labelled["y"]).mean() == pytest.approx(
        expected[np.arange(4000), labelled["y"]].mean(), abs=0.01
    )
    with pytest.raises(bq.DataError, match="no `epistemic_entropy`"):
        predictive.epistemic_entropy  # noqa: B018
    with pytest.raises(bq.DataError, match="Cannot save"):
        scaled.save(tmp_path / "scaled.nc")


@pytest.mark.parametrize("calibrate", [bq.recalibrate, bq.conformalize])
@pytest.mark.parametrize("link", [np.asarray, np.abs])
def test_logits_are_not_taken_for_probabilities(labelled, calibrate, link):
    with pytest.raises(bq.DataError, match="logits"):
        calibrate(classifier(link), labelled)


def test_an_outside_regressor_gives_what_it_has():
    y, normal = 2 * np.random.default_rng(0).normal(size=500), stats.norm(np.zeros(500))
    members = {"kind": "continuous", "mean": np.zeros(500), "std": np.ones(500)}
    bare = outside(lambda data: SimpleNamespace(**members))
    with pytest.raises(bq.DataError, match="`log_prob`"):
        bq.recalibrate(bare, {"y": y})
    with pytest.raises(bq.DataError, match="`quantile`"):
        bq.conformalize(bare, {"y": y})
    full = outside(
        lambda _: SimpleNamespace(**members, log_prob=normal.logpdf, quantile=normal.ppf)
    )
    scaled, sd = bq.recalibrate(full, {"y": y}), np.sqrt(np.mean(y**2))
    np.testing.assert_allclose(scaled.predict({}).std, sd, rtol=1e-5)
    np.testing.assert_allclose(scaled.predict({}).region(0.9).upper, 1.644854 * sd, rtol=1e-5)
    with pytest.raises(bq.DataError, match="rows that recalibrate used"):
        bq.conformalize(scaled, {"y": y}, "cqr")
    others = 2 * np.random.default_rng(1).normal(size=500)
    assert bq.conformalize(scaled, {"y": others}, "cqr").region({}).contains(others).mean() > 0.9
