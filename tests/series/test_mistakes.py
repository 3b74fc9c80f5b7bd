"""Forecasts that would be the model's, but not what its user meant."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan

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
