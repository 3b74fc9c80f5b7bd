import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayesuq as bq

Y = np.random.default_rng(0).normal(size=8).cumsum() * 0.3 + 7


def test_a_first_state_outside_scan_is_filtered_with_the_rest():
    def model(y):
        sd = numpyro.sample("sd", dist.LogNormal(np.log(0.3), 1e-3))

        def step(level, value):
            level = numpyro.sample("level", dist.Normal(level, sd))
            numpyro.sample("obs", dist.Normal(level, 0.5), obs=value)
            return level, None

        scan(step, numpyro.sample("first", dist.Normal(0, 10)), y)

    steps = np.arange(1, 9)
    covariance = 100 + 0.09 * np.minimum.outer(steps, steps) + 0.25 * np.eye(8)
    exact = stats.multivariate_normal.logpdf(Y, cov=covariance)
    assert bq.fit(model, {"y": Y}, "nested_laplace").loo().elpd == pytest.approx(exact, abs=0.01)


def test_a_fitted_field_is_not_given_to_other_areas_or_another_map():
    def model(x, adjacency, y=None):
        field = numpyro.sample("field", dist.CAR(jnp.zeros(len(x)), 0.9, 1.0, adjacency))
        numpyro.sample("obs", dist.Normal(x + field), obs=y)

    x, line = pd.Series(np.arange(8.0), list("ABCDEFGH")), np.eye(8, k=1) + np.eye(8, k=-1)
    posterior = bq.fit(model, {"x": x, "adjacency": line, "y": Y}, "laplace")
    moved = posterior.predict({"x": x + 1, "adjacency": line}).mean
    np.testing.assert_allclose(moved, posterior.predict().mean + 1)
    with pytest.raises(bq.DataError, match="the fit's order"):
        posterior.predict({"x": x[::-1]})
    with pytest.raises(bq.DataError, match="'adjacency' differs"):
        posterior.predict({"x": x, "adjacency": 1 - np.eye(8)})
