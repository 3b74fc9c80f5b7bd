"""Tails that chains cannot enter, against quadrature."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq
from bayesuq._methods.sampling import tails
from tests.binding import bind_model

SIGMA = 0.45 * np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
DATA = {"sigma": SIGMA, "y": Y}


def centred(sigma, y=None):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("obs", dist.Normal(theta, sigma), obs=y)


def exact_draws(lowest):
    """(1, 2000, 10) positions, with log tau at evenly spaced quantiles above `lowest`."""
    grid, rng = np.linspace(lowest, 5, 20_000), np.random.default_rng(0)
    variances = SIGMA**2 + np.exp(2 * grid)[:, None]
    precision, shift = 1 / 25 + (1 / variances).sum(1), (Y / variances).sum(1)
    misfit = (
        (np.log(variances) + Y**2 / variances).sum(1) + np.log(precision) - shift**2 / precision
    )
    cdf = np.cumsum(np.exp(grid - misfit / 2) * stats.halfcauchy(scale=5).pdf(np.exp(grid)))
    at = rng.permutation(np.searchsorted(cdf / cdf[-1], (np.arange(2000) + 0.5) / 2000))
    mu = rng.normal(shift[at] / precision[at], precision[at] ** -0.5)[:, None]
    share = 1 - SIGMA**2 / variances[at]
    theta = rng.normal(mu + share * (Y - mu), np.sqrt(share) * SIGMA)
    return np.column_stack([mu, grid[at], theta])[None]


@pytest.fixture(scope="module")
def bound():
    return bind_model(centred, DATA)


def test_a_missed_neck_is_weighed_as_quadrature_weighs_it(bound):
    whole, cut = exact_draws(-15), exact_draws(0.5)
    assert whole[..., 1].std() == pytest.approx(0.575, abs=0.015)
    (check,) = tails.tail_checks(bound, 1, cut)
    assert not check.passed
    assert "'tau'" in check.reason
    assert check.value == pytest.approx(0.575 / cut[..., 1].std() - 1, rel=0.25)
    assert all(check.passed for check in tails.tail_checks(bound, 1, whole))


def test_a_neck_is_still_weighed_with_the_other_hyperparameters_held(bound):
    held, cut = tails._scales_and_siblings(bound, "tau"), exact_draws(0.5)[0]
    assert set(held) == {0, 1}
    missed = tails._sd_missed(bound.value_and_grad, cut, 1, -1, held, persist=True)
    assert missed == pytest.approx(0.575 / cut[:, 1].std() - 1, rel=0.5)


def test_divergences_stand_against_a_funnel_that_is_too_large_to_weigh(bound, monkeypatch):
    monkeypatch.setattr(tails, "_MAX_SIZE", 5)
    cut = exact_draws(0.5)
    (check,) = tails.tail_checks(bound, 1, cut, diverged_at=[cut[0, cut[0, :, 1].argmin()]])
    assert not check.passed
    assert "1 trajectories diverged" in check.reason


@pytest.mark.slow
@pytest.mark.parametrize("method", [bq.NUTS, bq.HMC, bq.MCLMC])
@pytest.mark.parametrize("seed", range(3))
def test_a_centred_hierarchy_is_right_or_not_ok(method, seed):
    with warnings.catch_warnings(action="ignore", category=bq.InferenceWarning):
        posterior = bq.fit(
            centred, DATA, method(reparameterize=False, marginalize=False), seed=seed
        )
    is_right = np.log(posterior.draws["tau"]).std() == pytest.approx(0.575, rel=0.12)
    assert is_right or posterior.diagnostics.verdict != "ok"


def test_a_tail_that_the_draws_followed_past_the_reach_of_rounding_is_not_missed():
    # The logarithm of an exponential, whose left tail is long, beside a standard normal.
    def density(position):
        value = position[0] - np.exp(position[0]) - position[1] ** 2 / 2
        gradient = np.array([1 - np.exp(position[0]), -position[1]])
        return (value, gradient) if position[0] > -9 else (np.nan, gradient * np.nan)

    rng = np.random.default_rng(0)
    draws = np.column_stack([np.log(rng.exponential(size=4000)), rng.normal(size=4000)])
    draws[0, 0] = -11
    # Beyond it lies exp(-11) of the mass, at about 9 sds.
    assert 0 <= tails._sd_missed(density, draws, 0, -1, held=[]) < 0.005


def test_a_curved_ridge_is_integrated_from_where_the_density_is_not_concave():
    # u is standard normal and v is N(u ** 2, 0.1). Both are free, so the mass is their constant.
    def density(position):
        u, v = position
        pull = (v - u**2) / 0.01
        return -(u**2) / 2 - pull * (v - u**2) / 2, np.array([-u + 2 * u * pull, -pull])

    mass = tails._log_mass(density, np.array([0.2, 1.0]), np.ones(2), np.arange(2), np.inf, True)
    # The climb may stop 0.14 sds off the ridge, where its curvature is 3.8 times as great.
    assert mass == pytest.approx(np.log(0.1), abs=np.log(3.8) / 2)
