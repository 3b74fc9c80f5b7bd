"""Forecasts that would be the model's, but not what its user meant."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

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
