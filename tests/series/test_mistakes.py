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


def test_a_forecast_from_a_placeholder_warns():
    with pytest.warns(bq.InferenceWarning, match="obs_mask"):
        fixed(zero_filled, {"y": np.append(Y, np.nan)}, a=1.0).forecast(steps=2)


def test_reversed_dates_and_misspelt_arguments_are_named():
    frame = pd.DataFrame({"y": Y}, pd.date_range("2020", periods=20))
    posterior = fixed(zero_filled, frame[::-1], a=1.0)
    with pytest.warns(bq.InferenceWarning, match="newest to oldest"):
        posterior.forecast(steps=2)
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "y"), [(heavy_tailed, np.append(np.nan, Y)), (counted_process, Y)]
)
def test_fitted_rows_that_cannot_be_smoothed_say_so(model, y):
    with pytest.warns(bq.InferenceWarning, match="from the rows before it alone"):
        fixed(model, {"y": y}).predict()


@pytest.mark.slow
def test_a_gap_in_a_joint_normal_is_refused_for_the_right_reason():
    with pytest.raises(bq.DataError, match="scores values jointly"):
        bq.Problem(counted_process, {"y": np.append(np.nan, Y)})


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


@pytest.mark.slow
def test_a_carry_of_32_bits_is_named_and_fits_in_float32():
    data = {"y": [3.0, 5.0], "dtype": jnp.float32}
    with pytest.raises(bq.DataError, match="mixes 32 and 64 bits"):
        bq.Problem(carries_its_mean, data)
    assert bq.Problem(carries_its_mean, data, dtype="float32").size == 1
