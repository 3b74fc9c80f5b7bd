"""Forecasts that would be the model's, but not what its user meant."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayesuq as bq
from tests.series.fixed import fixed

Y = np.linspace(1, 2, 20)


def zero_filled(y):
    is_seen = ~jnp.isnan(y)
    y = jnp.where(is_seen, y, 0)
    step = dist.Normal(numpyro.sample("a", dist.Normal()) * y[:-1], 1)
    numpyro.sample("obs", step.mask(is_seen[1:] & is_seen[:-1]), obs=y[1:])


@pytest.mark.long
def test_a_forecast_from_a_placeholder_is_refused():
    with pytest.raises(bq.UnsupportedModelError, match="obs_mask"):
        fixed(zero_filled, {"y": np.append(Y, np.nan)}, a=1.0).forecast(steps=2)


def test_reversed_dates_and_misspelt_arguments_are_named():
    frame = pd.DataFrame({"y": Y}, pd.date_range("2020", periods=20))
    for disordered in (
        frame[::-1],
        frame.sample(frac=1, random_state=0),
        frame[::-1].reset_index(),
        frame.assign(year=2020 - np.arange(20)).reset_index(drop=True),
        {"y": Y, "Date": 20200130 - np.arange(20)},
    ):
        with pytest.raises(bq.DataError, match="oldest to newest"):
            fixed(zero_filled, disordered, a=1.0)
    posterior = fixed(zero_filled, frame, a=1.0)
    with pytest.raises(bq.DataError, match=r"none of \['prom'\]"):
        posterior.forecast({"prom": 5.0}, steps=2)
    with pytest.raises(bq.DataError, match="steps="):
        posterior.forecast(3)


def heavy_tailed(y):
    def step(last, value):
        shock = dist.StudentT(4, last, 1)
        return numpyro.sample("obs", shock, obs=value, obs_mask=~jnp.isnan(value)), None

    scan(step, 0.0, y)


def counted_process(y):
    t = jnp.arange(len(y))
    kernel = jnp.exp(-((t[:, None] - t) ** 2) / 8) + 0.1 * jnp.eye(len(y))
    numpyro.sample(
        "obs", dist.MultivariateNormal(numpyro.sample("a", dist.Normal()), kernel), obs=y
    )


@pytest.mark.long
def test_gaps_in_a_joint_normal_leave_its_margin():
    y, t = np.where(np.arange(20) % 7 == 3, np.nan, Y), np.arange(20)
    kernel, known = np.exp(-((t[:, None] - t) ** 2) / 8) + 0.1 * np.eye(20), ~np.isnan(y)
    margin = stats.multivariate_normal(np.ones(17), kernel[known][:, known]).logpdf(y[known])
    value = bq.Problem(counted_process, {"y": y}).value_and_grad([1.0])[0]
    assert value == pytest.approx(margin + stats.norm.logpdf(1))
    mean = 1 + kernel[~known][:, known] @ np.linalg.solve(kernel[known][:, known], y[known] - 1)
    np.testing.assert_allclose(fixed(counted_process, {"y": y}, a=1.0).predict().mean[~known], mean)


@pytest.mark.slow
def test_a_gap_with_heavy_tails_is_given_both_sides():
    grid = np.linspace(-60, 60, 12001)
    weights = stats.t.pdf(grid, 4) * stats.t.pdf(4 - grid, 4)
    predictive = bq.fit(heavy_tailed, {"y": [0, 0, np.nan, 4, 3.6]}).predict()
    sd = np.sqrt(np.average((grid - 2) ** 2, weights=weights))
    assert (predictive.mean[2], predictive.std[2]) == pytest.approx((2, sd), abs=0.15)


def carries_its_mean(y, dtype=float):
    rate = numpyro.sample("rate", dist.Normal())

    def step(last, value):
        mean, is_seen = jnp.exp(rate * jnp.log1p(last)), ~jnp.isnan(value)
        value = jnp.where(is_seen, value, 0)
        numpyro.sample("obs", dist.Poisson(mean).mask(is_seen), obs=value)
        return jnp.where(is_seen, value, mean), None

    scan(step, jnp.zeros((), dtype), y)


def test_a_mask_inside_scan_may_deal_with_its_own_gaps():
    value, _ = bq.Problem(carries_its_mean, {"y": [3, np.nan, 5]}).value_and_grad([1.0])
    assert value == pytest.approx(stats.poisson.logpmf([3, 5], [1, 5]).sum() + stats.norm.logpdf(1))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int32])
def test_a_carry_of_32_bits_is_widened(dtype):
    def counted(y):
        slope = numpyro.sample("slope", dist.Normal())

        def step(count, value):
            numpyro.sample(f"obs_{count}", dist.Normal(slope * count), obs=value)
            return count + 1, None

        scan(step, jnp.zeros((), dtype), y)

    posterior = fixed(counted, {"y": [0.0, 1.0, 2.0]}, slope=2.0)
    np.testing.assert_allclose(posterior.forecast(steps=2).mean, [6, 8])
    assert list(posterior.to_arviz()["observed_data"]) == ["obs"]
