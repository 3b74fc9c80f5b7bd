import numpy as np
import pandas as pd
import pytest
import scoringrules
from scipy import stats
from sklearn import metrics as sklearn

from bayesuq import metrics
from bayesuq._errors import DataError


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_classification_scores_agree_with_scikit_learn(random, classes):
    probs = random.dirichlet(np.ones(classes), 300)
    labels = random.integers(classes, size=300)
    assert metrics.nll(probs, labels) == pytest.approx(sklearn.log_loss(labels, probs))
    assert metrics.brier(probs, labels) == pytest.approx(sklearn.brier_score_loss(labels, probs))
    assert metrics.accuracy(probs, labels) == sklearn.accuracy_score(labels, probs.argmax(1))


def test_a_vector_is_the_probability_of_class_one(random):
    probs, labels = random.random(50), random.random(50) < 0.5
    expected = scoringrules.brier_score(labels.astype(float), probs).mean()
    assert metrics.brier(pd.Series(probs), list(labels)) == pytest.approx(expected)


def test_an_impossible_label_costs_infinity():
    assert metrics.nll([[1.0, 0.0]], [1]) == np.inf


@pytest.mark.parametrize(("fair", "estimator"), [(True, "fair"), (False, "nrg")])
def test_crps_agrees_with_scoringrules(random, fair, estimator):
    samples, y = random.gamma(2, size=(30, 40)), random.gamma(2, size=40)
    expected = scoringrules.crps_ensemble(y, samples.T, estimator=estimator).mean()
    assert metrics.crps(samples, y, fair=fair) == pytest.approx(expected)


def test_crps_approaches_the_normal_closed_form():
    samples = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)[:, None]
    assert metrics.crps(samples, [0.0]) == pytest.approx((2**0.5 - 1) / np.pi**0.5, rel=1e-3)


def test_interval_score_and_rmse_agree_with_libraries(random):
    centre, y = random.normal(size=(2, 200))
    expected = scoringrules.interval_score(y, centre - 1, centre + 1, 0.2).mean()
    assert metrics.interval_score(centre - 1, centre + 1, y, level=0.8) == pytest.approx(expected)
    assert metrics.interval_score([-np.inf], [np.inf], [0], level=0.8) == np.inf
    assert metrics.rmse(centre, y) == pytest.approx(sklearn.root_mean_squared_error(y, centre))


@pytest.mark.parametrize("sizes", [(40, 40), (7, 31), (1, 5)])
def test_wasserstein_agrees_with_scipy(random, sizes):
    first, second = random.normal(size=(sizes[0], 3)), random.poisson(2, size=(sizes[1], 3))
    expected = np.mean(
        [stats.wasserstein_distance(*pair) for pair in zip(first.T, second.T, strict=True)]
    )
    assert metrics.wasserstein(first, second) == pytest.approx(expected)


def test_agreement_and_total_variation():
    first, second = [[0.6, 0.4, 0], [0, 0, 1]], [[0.3, 0.7, 0], [0.1, 0.1, 0.8]]
    assert metrics.agreement(first, second) == 0.5
    assert metrics.total_variation(first, second) == pytest.approx(0.25)


def test_auroc_agrees_with_scikit_learn_under_ties(random):
    familiar, unfamiliar = random.poisson(2, 80), random.poisson(3, 50)
    expected = sklearn.roc_auc_score(np.arange(130) >= 80, np.r_[familiar, unfamiliar])
    assert metrics.ood_auroc(familiar, unfamiliar) == pytest.approx(expected)


def test_risk_coverage_shares_losses_between_ties():
    curve = metrics.risk_coverage([3, 1, 2, 2], [1, 0, 1, 0])
    np.testing.assert_allclose(curve.coverage, [0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(curve.risk, [0, 0.25, 1 / 3, 0.5])
    assert curve.area == metrics.risk_coverage([3, 1, 2, 2], [1, 0, 0, 1]).area


@pytest.mark.parametrize("hits", [0, 17, 20])
def test_coverage_has_the_exact_binomial_interval(hits):
    result = metrics.coverage(np.arange(20) < hits)
    assert (result.rate, result.count) == (hits / 20, 20)
    assert (result.lower, result.upper) == pytest.approx(stats.binomtest(hits, 20).proportion_ci())


def test_coverage_by_group_and_size():
    covered = [True, True, False, True]
    by_group = metrics.coverage_by_group(covered, ["a", "a", "b", "b"])
    assert {name: item.rate for name, item in by_group.items()} == {"a": 1, "b": 0.5}
    by_size = metrics.coverage_by_size(covered, [1, 1, 0, 2])
    assert {size: item.rate for size, item in by_size.items()} == {(0, 0): 0, (1, 1): 1, (2, 2): 1}
    halves = metrics.coverage_by_size(covered, [0.1, 0.2, 0.3, np.inf], bins=2)
    assert list(halves) == [(0.1, 0.2), (0.3, np.inf)]
    centres = np.random.default_rng(0).normal(0, 3, 200)
    assert len(metrics.coverage_by_size(abs(centres) < 5, (centres + 1.7) - (centres - 1.7))) == 1
    assert metrics.empty_rate([[False, False], [True, False]]) == 0.5


def test_masked_outcomes_are_left_out():
    y = np.ma.masked_invalid([1.0, np.nan, 0.0])
    assert metrics.rmse([1, 50, 2], y) == pytest.approx(2**0.5)
    assert metrics.accuracy([0.9, 0.9, 0.2], y) == 1
    assert metrics.crps([[1, 9, 0], [1, 9, 0]], y) == 0
    assert metrics.coverage(y).count == 2


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (metrics.rmse, (np.zeros((3, 1)), np.zeros(3)), r"predictions has \(3, 1\)"),
        (metrics.rmse, ([0, np.nan], [0, 0]), r"predictions\[1\] is nan"),
        (metrics.rmse, ([], []), "at least one row"),
        (metrics.rmse, ([0], np.ma.masked_all(1)), "Every row is masked"),
        (metrics.crps, (np.zeros((3, 5)), np.zeros(3)), "first axis"),
        (metrics.crps, (np.zeros((1, 3)), np.zeros(3)), "at least 2 samples"),
        (metrics.nll, ([[0.5, 0.5]], [2]), "0 to 1"),
        (metrics.nll, ([[0.5, 0.5]], [-1]), "0 to 1"),
        (metrics.nll, ([[0.5, 0.5]], [0.5]), "whole numbers"),
        (metrics.nll, ([[0.5, 0.5]], ["cat"]), "array of numbers"),
        (metrics.nll, ([[0.5, 0.5]], [[0]]), r"labels has \(1, 1\)"),
        (metrics.ece, ([[0.5, 0.4]], [0]), "sums to 0.9"),
        (metrics.ece, ([[2.0, -1.0]], [0]), "softmax"),
        (metrics.ece, ([[1.0]], [0]), r"\(rows, classes\)"),
        (metrics.agreement, ([[0.5, 0.5]], [[0.2, 0.3, 0.5]]), "same shape"),
        (metrics.wasserstein, (np.zeros((4, 2)), np.zeros((4, 1))), "same shape"),
        (metrics.coverage, ([0.3],), "booleans"),
        (metrics.coverage_by_group, ([True, True], [1, np.nan]), "missing"),
        (metrics.coverage_by_group, ([True, True], ["a", None]), "missing"),
        (metrics.pit_test, (np.zeros((3, 2)),), "one column"),
        (metrics.randomized_pit, ([0.6], [0.4]), "order"),
    ],
)
def test_bad_arrays_are_refused(function, arguments, message):
    with pytest.raises(DataError, match=message):
        function(*arguments)


@pytest.mark.parametrize("setting", [{"bins": 0}, {"binning": "quantile"}, {"kind": "top"}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(DataError, match=next(iter(setting))):
        metrics.ece([0.5], [1], **setting)
