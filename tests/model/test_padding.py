import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayesuq as bq
from bayesuq._analysis.padding import padded
from bayesuq._model.bound import bind
from bayesuq._model.source import read_source
from bayesuq._runtime.programs import reused_compilation

X, Y = np.random.default_rng(0).normal(size=(2, 90))


def line(mean, prior=lambda x: 1.0):
    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, prior(x)))
        numpyro.sample("obs", dist.Normal(mean(b, x)), obs=y)

    return model


def in_plate(size):
    def model(x, y):
        b = numpyro.sample("b", dist.Normal())
        with numpyro.plate("rows", size(x)):
            numpyro.sample("obs", dist.Normal(b * x), obs=y)

    return model


@pytest.mark.parametrize(
    ("model", "is_padded"),
    [
        (line(jnp.multiply), True),
        (in_plate(len), True),
        (in_plate(lambda x: 90), False),
        (line(lambda b, x: b * (x - x.mean())), False),
        (line(lambda b, x: b * x / len(x)), False),
        (line(lambda b, x: b * jnp.roll(x, 1)), False),
        (line(lambda b, x: b * x * (2.0 if len(x) > 100 else 3.0)), False),
        (line(lambda b, x: b * x ** (2 if len(x) > 100 else 3)), False),
        (line(lambda b, x: b * (jnp.sin if len(x) > 100 else jnp.cos)(x)), False),
        (line(jnp.multiply, prior=lambda x: x.std()), False),
        (line(jnp.multiply, prior=lambda x: len(x) ** -0.5), False),
    ],
)
def test_rows_are_padded_only_where_the_density_stays(model, is_padded):
    bound = bind(read_source(model, {"x": X, "y": Y}))
    assert (padded(bound) is not bound) == is_padded
    if is_padded:
        both = (np.hstack(each.value_and_grad([0.3])) for each in (bound, padded(bound)))
        np.testing.assert_allclose(*both)


@pytest.mark.long
def test_one_more_row_compiles_nothing_and_counts():
    model = line(jnp.multiply)
    bq.fit(model, {"x": X[:80], "y": Y[:80]})
    x, y = np.append(X[:80], 20), np.append(Y[:80], 60)
    with reused_compilation() as reuse:
        posterior = bq.fit(model, {"x": x, "y": y})
    assert not reuse.made
    sd = (1 + x @ x) ** -0.5
    draws = posterior.draws["b"]
    assert (draws.mean(), draws.std()) == pytest.approx((x @ y * sd**2, sd), abs=0.1 * sd)
    assert posterior.predict().mean.shape == (81,)


def test_a_deterministic_site_sees_no_padding():
    def model(x, y):
        mean = numpyro.deterministic("mean", numpyro.sample("b", dist.Normal()) * x)
        numpyro.deterministic("total", mean.sum())
        numpyro.sample("obs", dist.Normal(mean), obs=y)

    draws = bq.fit(model, {"x": X, "y": Y}, "laplace").draws
    np.testing.assert_allclose(draws["mean"], draws["b"][:, None] * X)
    np.testing.assert_allclose(draws["total"], draws["b"] * X.sum())


def test_a_bad_row_is_counted_once():
    with pytest.raises(bq.DataError, match="1 in all") as caught:
        bq.fit(line(jnp.multiply), {"x": X[:24], "y": np.append(Y[:23], np.inf)})
    assert "row 23" in str(caught.value)


@pytest.mark.parametrize("is_observed", [False, True])
def test_one_term_in_the_rows_plate_counts_for_each_real_row(is_observed):
    def model(y):
        b = numpyro.sample("b", dist.Normal())
        with numpyro.plate("rows", len(y)):
            numpyro.sample("obs", dist.Normal(b), obs=y)
            if is_observed:
                numpyro.sample("extra", dist.Normal(b), obs=0.0)
            else:
                numpyro.factor("extra", -(b**2) / 2)

    for weight in None, 2.0:
        weights = weight and np.full(21, weight)
        draws = bq.fit(model, {"y": Y[:21]}, "laplace", weights=weights).draws["b"]
        assert draws.var() == pytest.approx(1 / (1 + 42 * (weight or 1)), rel=0.1)


def test_outcomes_in_another_order_than_their_rows_are_refused():
    rows = pd.DataFrame({"x": X, "y": Y}).sample(frac=1, random_state=0)
    posterior = bq.fit(line(jnp.multiply), rows, "laplace")
    predictive = posterior.predict(rows)
    conformal = bq.conformalize(posterior, rows + np.random.default_rng(0).normal(size=rows.shape))
    regions = predictive.region(), conformal.region(rows)
    np.testing.assert_array_equal(*map(predictive.log_prob, (rows["y"], rows["y"].to_numpy())))
    for method in predictive.log_prob, predictive.cdf, *(region.contains for region in regions):
        with pytest.raises(bq.DataError, match="another order"):
            method(rows["y"].sort_index())
