import numpy as np
import pytest
from scipy import special, stats
from sklearn.calibration import calibration_curve

from bayesuq import metrics


def forecaster(random, rows, classes, sharpening=1.0):
    """Probabilities whose logits are `sharpening` times the true ones, and true labels."""
    logits = 1.5 * random.normal(size=(rows, classes))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    return special.softmax(sharpening * logits, axis=1), labels


def rejection_rate(trials, *arguments):
    random = np.random.default_rng(0)
    p_values = [
        metrics.calibration_test(
            *forecaster(random, *arguments), num_resamples=39, seed=seed
        ).p_value
        for seed in range(trials)
    ]
    return np.mean(np.array(p_values) <= 0.05)


def test_full_confidence_belongs_to_the_last_bin():
    assert metrics.ece([[0.95, 0.05], [1, 0]], [0, 1], bins=10) == pytest.approx(0.475)
    assert metrics.ece([0.95, 1], [1, 0], bins=10) == pytest.approx(0.475)


@pytest.mark.parametrize(
    ("binning", "strategy"), [("equal_width", "uniform"), ("equal_mass", "quantile")]
)
def test_bins_agree_with_scikit_learn(binning, strategy):
    probs, labels = forecaster(np.random.default_rng(0), 500, 4, 2.0)
    accuracy, confidence = calibration_curve(
        probs.argmax(1) == labels, probs.max(1), n_bins=15, strategy=strategy
    )
    curve = metrics.reliability_curve(probs, labels, binning=binning)
    np.testing.assert_allclose(curve.accuracy, accuracy)
    np.testing.assert_allclose(curve.confidence, confidence)
    gaps = np.abs(accuracy - confidence)
    assert metrics.ece(probs, labels, binning=binning) == pytest.approx(gaps @ curve.count / 500)
    assert metrics.mce(probs, labels, binning=binning) == pytest.approx(gaps.max())


def test_equal_confidences_share_a_bin():
    assert metrics.ece([0.5] * 10, [0] * 5 + [1] * 5, binning="equal_mass") == 0


def test_a_fault_below_the_top_label_is_found():
    probs, labels = np.tile([0.5, 0.4, 0.1], (200, 1)), np.repeat([0, 1, 2], [100, 20, 80])
    assert metrics.ece(probs, labels) == pytest.approx(0)
    assert metrics.ece(probs, labels, kind="classwise") == pytest.approx(0.2)
    assert metrics.calibration_test(probs, labels).p_value == 0.001


def test_overconfidence_has_a_sign():
    random = np.random.default_rng(0)
    assert metrics.overconfidence(*forecaster(random, 2000, 3, 2.0)) > 0.05
    assert metrics.overconfidence(*forecaster(random, 2000, 3, 0.5)) < -0.05


def test_floor_and_band_match_the_binomial_closed_form():
    hits, law = np.arange(101), stats.binom(100, 0.7)
    expected = law.pmf(hits) @ np.abs(hits / 100 - 0.7)
    # The mean of 200 half-normal errors has a relative standard error of 0.053.
    assert metrics.ece_floor(np.full(100, 0.7)) == pytest.approx(expected, rel=0.2)
    curve = metrics.reliability_curve(np.full(100, 0.7), np.ones(100))
    np.testing.assert_allclose(
        [*curve.lower, *curve.upper], law.ppf([0.025, 0.975]) / 100, atol=0.021
    )


@pytest.mark.parametrize("kind", ["top_label", "classwise"])
def test_a_calibrated_classifier_sits_at_its_floor(kind):
    random = np.random.default_rng(0)
    cases = [forecaster(random, 100, 5) for _ in range(30)]
    error = np.mean([metrics.ece(*case, kind=kind) for case in cases])
    floor = np.mean([metrics.ece_floor(probs, kind=kind) for probs, _ in cases])
    assert error > 0.05
    assert error == pytest.approx(floor, rel=0.15)


@pytest.mark.parametrize("classes", [2, 10])
def test_calibration_test_has_its_size(classes):
    assert rejection_rate(400, 200, classes) == pytest.approx(0.05, abs=0.033)


@pytest.mark.parametrize(("classes", "sharpening"), [(2, 2.0), (10, 1.5), (100, 1.5), (10, 0.6)])
def test_calibration_test_has_power(classes, sharpening):
    assert rejection_rate(40, 300, classes, sharpening) >= 0.95


def test_certain_forecasts_are_judged_by_their_misses():
    assert metrics.calibration_test(np.eye(3), [0, 1, 2]).p_value == 1
    assert metrics.calibration_test(np.eye(3), [0, 1, 1]).p_value == 0.001


def test_randomised_pit_is_uniform_for_counts_where_the_plain_one_is_not():
    random = np.random.default_rng(0)
    y, law = random.poisson(1.0, 3000), stats.poisson(1.0)
    assert metrics.pit_test(law.cdf(y)).p_value < 1e-10
    assert metrics.pit_test(metrics.randomized_pit(law.cdf(y - 1), law.cdf(y))).p_value > 0.001
    assert metrics.pit_test(metrics.pit(random.poisson(1.0, (3, 3000)), y)).p_value > 0.001
    assert metrics.pit_test(metrics.pit(random.poisson(1.3, (50, 3000)), y)).p_value < 0.001
