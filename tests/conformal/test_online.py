"""Coverage on streams that drift, and the warning that split conformal gives on them."""

import pickle
import re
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


class Forecast(SimpleNamespace):
    """Unlike its base, it allows weak references, as a Predictive does."""


def printed(tracker):
    return [(float(a), int(n)) for a, n in re.findall(r"([\d.]+) of (\d+)", repr(tracker))]


def test_equal_forecasts_with_late_outcomes_keep_their_own_regions():
    walk = np.random.default_rng(0).normal(size=1000).cumsum()
    tracker, same, hits = OnlineConformal(), normal([0.0]), []
    for step in range(1020):
        if step >= 20:
            tracker.update(same, walk[step - 20 : step - 19])
        if step < 1000:
            hits.append(tracker.region(same).contains(walk[step : step + 1])[0])
    assert 65 <= 1000 - sum(hits) <= 135
    assert printed(tracker) == [(round(np.mean(hits), 3), 1000)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("told_by", ["object", "region", "order"])
def test_the_bound_and_the_printed_coverage_hold_on_any_schedule(told_by, seed):
    rng, tracker, waiting = np.random.default_rng(seed), OnlineConformal(0.8), []
    pool = [normal([mean, mean]) for mean in (0.0, 1.0)]
    hits, most_open, in_order = [[], []], 0, told_by == "order"
    for step in range(250):
        predictive = pool[rng.integers(2)]
        if told_by == "object":
            predictive = (Forecast, SimpleNamespace)[seed % 2](**vars(predictive))
        region = tracker.region(predictive)
        if not in_order and rng.random() < 0.2:
            continue  # Its outcome never comes.
        # Most outcomes lie just outside any region that has an end.
        dodges = np.isfinite(region.upper) & (rng.random(2) < 0.7)
        y = np.where(dodges, region.upper + 0.01, rng.normal(step / 20, 1, 2))
        waiting += [(predictive, region, y, row) for row in (0, 1)]
        most_open = max(most_open, *(sum(w[3] == row for w in waiting) for row in (0, 1)))
        for _ in range(min(len(waiting), rng.choice([0, 0, 0, 2, 9]))):
            predictive, region, y, row = waiting.pop(0 if in_order else rng.integers(len(waiting)))
            if told_by != "object" and rng.random() < 0.05:
                tracker = pickle.loads(pickle.dumps(tracker))
            outcome = np.ma.masked_array(y, np.arange(2) != row)
            tracker.update(predictive, outcome, region=region if told_by == "region" else None)
            hits[row].append(region.contains(y)[row])
            assert hits[row].count(False) <= 0.2 * len(hits[row]) + 15 + most_open
    assert printed(tracker) == [(pytest.approx(np.mean(h), abs=6e-4), len(h)) for h in hits]
    assert all(np.mean(each) < 0.85 for each in hits)


def test_the_bound_holds_if_one_forecast_is_asked_twice_for_each_outcome():
    tracker, same, misses = OnlineConformal(0.8), normal([0.0]), 0
    for step in range(300):
        tracker.region(same)
        region = tracker.region(same)
        y = np.where(np.isfinite(region.upper), region.upper + 0.01, 0.0)
        misses += not region.contains(y)[0]
        tracker.update(same, y)
        assert misses <= 0.2 * (step + 1) + 16
    assert f"{1 - misses / 300:.3f}" in repr(tracker)


def test_outcomes_that_had_no_region_buy_no_misses():
    tracker, misses = OnlineConformal(0.8), 0
    for step in range(100):
        for _ in range(3):
            tracker.update(normal([0.0]), [0.0])
        region = tracker.region(predictive := normal([1.0]))
        y = np.where(np.isfinite(region.upper), region.upper + 0.01, 1.0)
        misses += not region.contains(y)[0]
        tracker.update(predictive, y)
        assert misses <= 0.2 * (step + 1) + 16
    assert printed(tracker) == [(round(1 - misses / 100, 3), 100)]


def test_a_region_waits_however_many_follow_it_and_takes_one_outcome():
    tracker = OnlineConformal()
    region = tracker.region(first := normal([-1.0]))
    for step in range(1100):
        tracker.region(predictive := normal([float(step)]))
        if step < 30:
            tracker.update(predictive, [step + 50.0])
    [(before, _)] = printed(tracker)
    tracker.update(first, [49.0], region=region)  # The present region would hold it.
    assert printed(tracker) == [(pytest.approx(before * 30 / 31, abs=1e-3), 31)]
    with pytest.raises(bq.DataError, match="each outcome once"):
        tracker.update(first, [49.0], region=region)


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
