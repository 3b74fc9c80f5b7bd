from dataclasses import replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq
from bayesuq._checking.held_out import HeldOutScores
from tests.compare.cases import NOISE, Gaussian

Y = np.random.default_rng(0).lognormal(size=200)


def scores(pointwise, observed=Y, **fields):
    plain = {"target": "obs", "is_discrete": False, "scheme": "leave-one-out"}
    reliable = np.ones(len(observed), bool)
    return HeldOutScores(
        pointwise=pointwise, observed=observed, **plain | {"reliable": reliable} | fields
    )


RIGHT = scores(stats.lognorm.logpdf(Y, 1))


def test_differences_are_paired():
    wide = stats.lognorm.logpdf(Y, 2)
    result = bq.compare_models({"wide": scores(wide), "right": RIGHT})
    gaps, row = wide - RIGHT.pointwise, result.table.loc["wide"]
    assert list(result.table.index) == ["right", "wide"]
    assert (row.elpd, row.elpd_se) == pytest.approx((wide.sum(), 200 * stats.sem(wide)))
    assert (row.elpd_diff, row.elpd_diff_se) == pytest.approx((gaps.sum(), 200 * stats.sem(gaps)))
    assert result.findings[0].startswith("right predicts clearly better than wide")


@pytest.mark.parametrize("change", [-0.01, 3 * np.cos(np.arange(200)) - 0.1])
def test_a_small_or_noisy_gap_is_no_clear_difference(change):
    result = bq.compare_models({"<b>": RIGHT, "other": scores(RIGHT.pointwise + change)})
    assert "no clear difference" in repr(result)
    assert "<b>" not in result._repr_html_()


@pytest.mark.parametrize("seed", range(10))
def test_no_mixture_scores_better_than_the_stack(seed):
    random = np.random.default_rng(seed)
    logs = stats.norm.logpdf(np.log(Y), random.normal(size=(4, 1)), random.lognormal(size=(4, 1)))
    weights = bq.compare_models({str(n): scores(row) for n, row in enumerate(logs)}).table.weight
    weights = weights.sort_index().to_numpy()
    # The log score is concave, so its gradient shows the optimum (Karush, Kuhn and Tucker).
    gradient = (np.exp(logs) / (weights @ np.exp(logs))).mean(axis=1)
    assert weights.sum() == pytest.approx(1)
    assert gradient.max() < 1 + 1e-4
    np.testing.assert_allclose(gradient[weights > 0], 1, atol=1e-4)


def test_models_that_each_rule_out_some_rows_are_weighed_by_their_shares():
    first = np.where(np.arange(200) < 50, 0, -np.inf)
    result = bq.compare_models({"a": scores(first), "b": scores(np.where(first, 0, -np.inf))})
    assert result.table.weight.to_dict() == pytest.approx({"a": 0.25, "b": 0.75}, abs=1e-4)


def test_unreliable_rows_and_unlike_schemes_are_called_out():
    other = replace(RIGHT, reliable=np.arange(200) > 2, scheme="5-fold")
    _, unreliable, schemes = bq.compare_models({"a": RIGHT, "b": other}).findings
    assert "3 of b" in unreliable
    assert "5-fold" in schemes


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"observed": np.log(Y)}, "'b' observes the log of what 'a'"),
        ({"observed": np.exp(Y)}, "'a' observes the log of what 'b'"),
        ({"observed": stats.zscore(Y)}, "rescaling"),
        ({"observed": Y[::-1]}, "different orders"),
        ({"observed": Y[:150]}, "200 rows, and 'b' 150"),
        ({"observed": np.where(np.arange(200) == 7, 0, Y)}, "row 7"),
        ({"observed": np.ma.array(Y, mask=np.arange(200) == 9)}, "Row 9 is masked"),
        ({"is_discrete": True}, "'b' is discrete"),
        ({"groups": np.arange(200) // 10}, "same groups"),
    ],
)
def test_other_rows_or_units_are_refused_by_name(fields, message):
    with pytest.raises(bq.DataError, match=message):
        bq.compare_models({"a": RIGHT, "b": replace(RIGHT, **fields)})


@pytest.mark.parametrize("models", [[RIGHT, RIGHT], {"a": RIGHT}, {"a": RIGHT, "b": "nuts"}])
def test_mistakes_are_refused(models):
    with pytest.raises(bq.DataError):
        bq.compare_models(models)


@pytest.mark.slow
def test_the_stack_predicts_and_can_be_conformalised():
    def model(x, y=None, sign=1.0):
        level = numpyro.sample("level", dist.Normal(0, 0.01))
        numpyro.sample("obs", dist.Normal(level + sign * x, NOISE), obs=y)

    def rows(count):
        x, signs = random.normal(0, 3, count), random.choice([1, -1], count, p=[0.7, 0.3])
        return {"x": x, "y": signs * x + random.normal(0, NOISE, count)}

    random = np.random.default_rng(0)
    train, held_out, test = rows(400), rows(1000), rows(1000)
    up = bq.fit(model, train, Gaussian())
    down = bq.cross_validate(model, train | {"sign": -1.0}, Gaussian(), folds=2)
    result = bq.compare_models({"up": up, "down": down})
    share = result.table.weight["up"]
    assert share == pytest.approx(0.7, abs=3 * np.sqrt(0.21 / 300))
    each = [up.predict(test), down.get_posterior().predict(test)]
    expected = np.array([share, 1 - share]) @ np.exp([p.log_prob(test["y"]) for p in each])
    np.testing.assert_allclose(np.exp(result.predict(test).log_prob(test["y"])), expected)
    covered = bq.conformalize(result, held_out).region(test, level=0.9).contains(test["y"])
    assert covered.mean() == pytest.approx(0.9, abs=3 * np.sqrt(2 * 0.09 / 1000))
