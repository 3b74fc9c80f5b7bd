"""The columns on rankings, groups and batches of test rows."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from scipy import stats

import bayesuq as bq
from bayesuq._seeds import derive_key, generator
from bayesuq._workbench.pooled_scores import area_under_risk, worst_group_coverage
from bayesuq._workbench.scores import Scores
from tests.compare.cases import COVARIANCE, MEAN, NOISE, TEST, TRAIN, Exact, MustNotRun, line

SIDES = np.where(TEST["x"] > 0, "right", "left")


@pytest.fixture(scope="module")
def result():
    methods = {"wide": Exact(spread=3, num_draws=4000), "narrow": Exact(spread=0.01)}
    return bq.compare(line, TRAIN, TEST | {"side": SIDES}, methods, reference=None, groups="side")


def test_the_joint_log_loss_is_the_multivariate_normals(result):
    batches = generator(derive_key(0, "batches")).permutation(100).reshape(10, 10)
    design, losses = np.column_stack([np.ones(100), TEST["x"]]), []
    for rows in batches:
        covariance = 9 * design[rows] @ COVARIANCE @ design[rows].T + NOISE**2 * np.eye(10)
        losses.append(
            -stats.multivariate_normal.logpdf(TEST["y"][rows], design[rows] @ MEAN, covariance)
        )
    table = result.table
    # The likelihood of a batch varies by about twice its mean, over 4,000 draws.
    assert table["joint_nll"]["wide"] == pytest.approx(np.mean(losses) / 10, abs=0.004)
    assert table["joint_nll"]["narrow"] == pytest.approx(table["nll"]["narrow"], abs=1e-4)


def test_the_worst_group_is_the_least_covered_of_those_named(result):
    covered = result.posteriors["narrow"].predict(TEST).region(0.9).contains(TEST["y"])
    row, sides = result.table.loc["narrow"], (SIDES == "left", SIDES == "right")
    assert row["worst_group_coverage"] == pytest.approx(min(covered[each].mean() for each in sides))
    sizes = np.sum(sides, axis=1)
    exact = np.random.default_rng(0).binomial(sizes, 0.9, (40_000, 2)) / sizes
    assert row["worst_group_coverage_floor"] == pytest.approx(exact.min(axis=1).mean(), abs=0.001)
    with pytest.raises(bq.DataError, match="'side' names no column"):
        bq.compare(line, TRAIN, TEST, [], reference=MustNotRun(), groups="side")


def test_classes_are_the_groups_and_rare_ones_are_pooled():
    labels = np.repeat([0, 1, 2], [20, 6, 6])
    scores = Scores(np.ones(32, bool), rows={"labels": labels[:, None], "coverage": labels != 2})
    assert worst_group_coverage(scores, None, None, 0.9)["worst_group_coverage"] == 0.5


def test_the_area_is_that_under_the_plotted_curve(result):
    predictive = result.posteriors["wide"].predict(TEST)
    errors = abs(predictive.mean - TEST["y"])[np.argsort(predictive.std)]
    risks = errors.cumsum() / np.arange(1, 101)
    ax = bq.plots.risk_coverage(predictive, TEST["y"], ax=Figure().add_subplot())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), risks)
    assert result.table["aurc"]["wide"] == pytest.approx(risks.mean())


@pytest.mark.parametrize("distinct", [1, 10**6])
def test_the_areas_standard_error_is_its_spread_over_test_sets(distinct):
    random, found = np.random.default_rng(0), []
    for _ in range(500):
        sds = np.exp(2 * random.integers(distinct, size=200) / distinct)
        scores = Scores(np.ones(200, bool), rows={"rmse": (sds * random.normal(size=200)) ** 2})
        found.append(list(area_under_risk(scores, SimpleNamespace(std=sds)).values()))
    areas, errors = np.transpose(found)
    # An sd from 500 values is good to 3%.
    assert errors.mean() == pytest.approx(areas.std(), rel=0.1)


@pytest.mark.slow
def test_rows_that_a_draw_leaves_dependent_get_no_joint_loss():
    def process(x, y=None):
        noise = numpyro.sample("noise", dist.LogNormal()) * jnp.eye(len(x))
        covariance = jnp.exp(-((x[:, None] - x) ** 2)) + noise
        numpyro.sample("obs", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)

    table = bq.compare(process, TRAIN, TEST, ["map"], reference=None).table
    assert "nll" in table
    assert "joint_nll" not in table
