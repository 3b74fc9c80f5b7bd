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


@pytest.mark.long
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


@pytest.mark.long
@pytest.mark.parametrize("as_factor", [False, True])
def test_an_area_s_own_effect_is_integrated_out_when_it_is_left_out(as_factor):
    line = np.eye(12, k=1) + np.eye(12, k=-1)
    precision = np.diag(line.sum(axis=1)) - 0.9 * line

    def model(x, y=None):
        if as_factor:
            field = numpyro.sample("field", dist.ImproperUniform(dist.constraints.real, (), (12,)))
            numpyro.factor("map", -field @ precision @ field / 2)
        else:
            field = numpyro.sample("field", dist.CAR(0.0, 0.9, 1.0, line))
        numpyro.sample("obs", dist.Normal(x + field, 0.3), obs=y)

    y = np.random.default_rng(0).normal(size=12).cumsum() / 2
    inverse = np.linalg.inv(np.linalg.inv(precision) + 0.09 * np.eye(12))
    exact = stats.norm.logpdf(inverse @ y / np.diag(inverse), 0, np.diag(inverse) ** -0.5)
    scores = bq.fit(model, {"x": np.zeros(12), "y": y}, "laplace").loo(max_refits=0)
    assert scores.reliable.all()
    np.testing.assert_allclose(scores.pointwise, exact, atol=0.1)


@pytest.mark.long
def test_a_count_that_was_a_default_makes_room_for_a_new_group():
    def model(site, count=2, y=None):
        effect = numpyro.sample("effect", dist.Normal().expand([count]))
        numpyro.sample("obs", dist.Normal(effect[site]), obs=y)

    posterior = bq.fit(model, pd.DataFrame({"site": list("abababab"), "y": Y}), "map")
    found = posterior.predict({"site": ["a", "new"], "count": 3}).std
    np.testing.assert_allclose(found, [1, np.sqrt(2)], 0.05)


def test_a_longer_series_starts_from_the_last_fitted_state():
    class Stay(bq.Method):
        def run(self, problem, key):
            return bq.Approximation(problem.initial_positions(key, 4)[None])

    def model(y):
        level = numpyro.sample("level", dist.GaussianRandomWalk(1.0, len(y)))
        numpyro.sample("obs", dist.Normal(level), obs=y)

    earlier = bq.fit(model, {"y": Y[:6]}, "map")
    levels = bq.fit(model, {"y": Y}, Stay(), start=earlier).draws["level"]
    np.testing.assert_allclose(levels[0], earlier.draws["level"][0, [0, 1, 2, 3, 4, 5, 5, 5]])
