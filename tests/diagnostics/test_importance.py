import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from bayesuq._diagnostics.importance import (
    CHECK_DRAWS,
    importance_checks,
    pareto_k,
    smoothed_log_weights,
    wide_tail_checks,
)
from bayesuq._diagnostics.verdict import Diagnostics


def judge(log_density, *, size=1, seed=0, count=CHECK_DRAWS):
    """Diagnose a standard normal approximation of `log_density`."""
    draws = np.random.default_rng(seed).standard_normal((count, size))
    return Diagnostics(importance_checks(draws, log_density(draws), -0.5 * (draws**2).sum(axis=1)))


def normal(mean=0.0, sd=1.0):
    return lambda draws: -0.5 * (((draws - mean) / sd) ** 2).sum(axis=1)


def correlated(size, correlation):
    """A Gaussian whose best mean-field approximation is the standard normal."""
    precision = np.linalg.inv((1 - correlation) * np.eye(size) + correlation)
    precision /= precision[0, 0]
    return lambda draws: -0.5 * np.sum(draws @ precision * draws, axis=1)


@pytest.mark.parametrize("sd", [0.8, 1.2, 2.0, 3.0])
def test_k_and_smoothing_agree_with_arviz(sd):
    from arviz_stats.base import array_stats

    draws = np.random.default_rng(1).standard_normal(4000)
    log_weights = 0.5 * draws**2 * (1 - sd**-2) + 0.1 * draws
    smoothed, k = array_stats.psislw(-log_weights)  # ArviZ negates its input.
    assert pareto_k(log_weights) == pytest.approx(float(k), abs=1e-6)
    np.testing.assert_allclose(softmax(smoothed_log_weights(log_weights)), softmax(smoothed), 1e-5)


@pytest.mark.parametrize("shape", [0.2, 0.5, 0.9])
def test_k_recovers_the_shape_of_pareto_weights(shape):
    weights = stats.genpareto(shape).rvs((20, 10_000), random_state=0)
    assert np.mean([pareto_k(np.log(row)) for row in weights]) == pytest.approx(shape, abs=0.07)


def test_a_proposal_three_times_too_narrow_has_k_above_the_bound():
    fits = [judge(normal(sd=3), seed=seed) for seed in range(20)]
    assert np.median([fit.checks[0].value for fit in fits]) > 0.7
    assert {fit.verdict for fit in fits} == {"bad"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("constant", [0.0, -1e5])
def test_an_exact_proposal_passes_whatever_the_rounding(dtype, constant):
    for seed in range(10):
        fit = judge(lambda draws: (normal()(draws) + constant).astype(dtype), size=3, seed=seed)
        assert fit.verdict == "ok"


@pytest.mark.parametrize(
    ("log_density", "size"),
    [
        (normal(mean=0.5), 1),
        (normal(sd=1.5), 1),
        (normal(sd=1 / 1.5), 1),
        (normal(sd=np.r_[1.5, np.ones(19)]), 20),
        (correlated(2, 0.75), 2),
        (correlated(2, 0.989), 2),
        (correlated(30, 0.6), 30),
    ],
)
def test_wrong_fits_are_never_ok(log_density, size):
    assert {judge(log_density, size=size, seed=seed).verdict for seed in range(50)} == {"bad"}


def test_laplace_of_a_regression_with_unknown_noise_is_ok():
    rows = 400

    def log_density(draws):
        log_noise = draws[:, 0] / np.sqrt(2 * rows)
        squares = rows + (draws[:, 1:] ** 2).sum(axis=1)
        return -rows * log_noise - 0.5 * squares * np.exp(-2 * log_noise)

    verdicts = [judge(log_density, size=3, seed=seed).verdict for seed in range(100)]
    assert verdicts.count("ok") >= 98


@pytest.mark.parametrize("count", [1, 10, 99, 1000])
def test_few_draws_do_not_certify(count):
    assert judge(normal(), count=count).verdict == "unchecked"


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_undefined_density_fails(value):
    fit = judge(lambda draws: np.r_[value, normal()(draws[1:])])
    assert fit.verdict == "bad"
    assert "1 of 4000" in fit.reasons[0]


@pytest.mark.parametrize(("bound", "verdict"), [(3.0, "ok"), (0.0, "bad"), (-9.0, "bad")])
def test_impossible_draws_weigh_nothing(bound, verdict):
    fit = judge(lambda draws: np.where(draws[:, 0] < bound, normal()(draws), -np.inf))
    assert fit.verdict == verdict


def test_one_dominant_weight_fails_without_numerical_warnings(recwarn):
    assert judge(normal(mean=1e4)).verdict == "bad"
    assert not recwarn.list


@pytest.mark.parametrize("tail", [0.0, 0.03])
def test_a_tail_that_starts_beyond_the_draws_is_weighed(tail):
    draws = np.random.default_rng(0).standard_normal((4000, 1))

    def log_densities(points):
        x = points[:, 0]
        return np.log((1 - tail) * stats.norm.pdf(x) + tail * stats.norm.pdf(x, 7))

    (check,) = wide_tail_checks(draws, stats.norm.logpdf(draws[:, 0]), log_densities)
    assert check.value == pytest.approx(np.sqrt(1 + 49 * tail * (1 - tail)), rel=0.08)
    assert check.passed == (tail == 0)
