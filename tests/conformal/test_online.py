"""Coverage on streams that drift, and the warning that split conformal gives on them."""

import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import softmax

import bayesuq as bq
from bayesuq import OnlineConformal
from benchmarks.suites import online_conformal as benchmark


def normal(mean):
    return SimpleNamespace(kind="continuous", mean=np.asarray(mean), std=np.ones(np.shape(mean)))


def test_a_jump_and_a_tripled_noise_cost_little():
    noise = np.random.default_rng(0).normal(size=1000)
    y = benchmark.STREAMS["both"](noise)
    found = benchmark.scored(benchmark.ours(y[:0], y), y)
    assert found["coverage"] == pytest.approx(0.9, abs=0.016)
    level, sd = 5 * (benchmark.TIME >= 333), np.where(benchmark.TIME >= 666, 3, 1)
    known = benchmark.scored(level[:, None] + np.outer(sd, [-1.645, 1.645]), y)
    assert found["interval_score"] < 1.15 * known["interval_score"]


@pytest.mark.slow
def test_no_worse_than_mapie():
    pytest.importorskip("mapie")
    noise = np.random.default_rng(0).normal(size=1100)
    before, y = noise[:100], benchmark.STREAMS["both"](noise[100:])
    ours, theirs = benchmark.ours(before, y), benchmark.theirs(before, y, 0.02)
    assert (
        benchmark.scored(ours, y)["interval_score"] < benchmark.scored(theirs, y)["interval_score"]
    )


@pytest.mark.parametrize("delay", [1, 4])
def test_the_bound_holds_against_outcomes_that_dodge_the_region(delay):
    tracker, waiting, misses = OnlineConformal(0.8), [], 0
    for step in range(200):
        predictive = normal([float(step)])
        region = tracker.region(predictive)
        y = np.where(np.isfinite(region.upper), region.upper + 1e-3 * region.sizes + 1, step)
        misses += not region.contains(y)[0]
        waiting.append((predictive, y))
        if len(waiting) == delay:
            tracker.update(*waiting.pop(0))
        assert misses <= 0.2 * (step + 1) + 15 + delay
    assert misses > 40


def test_each_horizon_has_its_own_width():
    walk = np.random.default_rng(0).normal(size=404).cumsum()
    tracker, forecasts = OnlineConformal(), [normal(np.full(4, now)) for now in walk[:400]]
    hits, widths = [], []
    for step, predictive in enumerate(forecasts):
        for ahead in range(min(step, 4)):
            y = np.ma.masked_array(np.full(4, walk[step]), np.arange(4) != ahead)
            tracker.update(forecasts[step - ahead - 1], y)
        region = tracker.region(predictive)
        hits.append(region.contains(walk[step + 1 : step + 5]))
        widths.append(region.sizes)
    np.testing.assert_allclose(np.mean(hits, axis=0), 0.9, atol=0.02)
    np.testing.assert_allclose(np.median(widths, 0), 3.29 * np.arange(1, 5) ** 0.5, rtol=0.25)
    restored = pickle.loads(pickle.dumps(tracker))
    np.testing.assert_array_equal(
        restored.region(predictive).upper, tracker.region(predictive).upper
    )


@pytest.mark.parametrize("kind", ["labels", "vector", "count"])
def test_other_outcomes(kind):
    rng, tracker, hits = np.random.default_rng(0), OnlineConformal(), []
    for step in range(300):
        if kind == "labels":
            logits = 2 * rng.normal(size=(1, 5))
            predictive = SimpleNamespace(kind="categorical", probs=softmax(3 * logits, axis=1))
            y = (logits + rng.gumbel(size=5) * (1 + step / 150)).argmax(axis=1)
        elif kind == "vector":
            predictive, y = normal(np.zeros((1, 2))), rng.normal([[0, step / 30]], [1, 5])
        else:
            predictive, y = SimpleNamespace(kind="count", mean=np.ones(1)), rng.poisson([step / 10])
        hits.append(tracker.region(predictive).contains(y)[0])
        tracker.update(predictive, y)
    assert np.mean(hits) == pytest.approx(0.9, abs=0.025)
    with pytest.raises(bq.DataError, match="for each series"):
        tracker.region(normal([0.0]))


def test_split_conformal_warns_of_drift_and_seldom_otherwise(given):
    rng = np.random.default_rng(0)
    for y, word in (
        (rng.normal(np.arange(200) / 50), "trend"),
        (lfilter([1], [1, -0.9], rng.normal(size=200)), "autocorrelated"),
    ):
        with pytest.warns(bq.InferenceWarning, match=f"{word}.*OnlineConformal"):
            bq.conformalize(given, {"y": y})
    with warnings.catch_warnings(record=True) as alarms:
        warnings.simplefilter("always")
        groups = np.arange(200) // 100
        for _ in range(200):
            bq.conformalize(given, {"y": rng.normal(0, 1 + 9 * groups)}, groups=groups)
    assert len(alarms) <= 2
