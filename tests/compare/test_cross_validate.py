import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bayesuq as bq
from bayesuq._runtime.programs import reused_compilation
from bayesuq._workbench.folds import assign_folds
from tests.compare.cases import NOISE, TRAIN, Broken, Exact, Gaussian, MustNotRun, line, line_rows

X, Y = TRAIN["x"], TRAIN["y"]
LINE = 100 * (1 + np.outer(X, X)) + NOISE**2 * np.eye(40)
GROUP = np.repeat(np.arange(6), [2, 3, 4, 5, 6, 10])
_random = np.random.default_rng(0)
GROUPED = {"group": GROUP, "y": 1 + _random.normal(size=6)[GROUP] + _random.normal(0, NOISE, 30)}
HIERARCHY = 100 + (GROUP[:, None] == GROUP) + NOISE**2 * np.eye(30)


def closed_form(covariance, y, folds):
    """Each row's log density given the other folds, if all rows are jointly normal."""
    logs = np.empty(len(y))
    for held in (folds == fold for fold in np.unique(folds)):
        gain = np.linalg.solve(covariance[~held][:, ~held], covariance[~held][:, held]).T
        variance = np.diag(covariance[held][:, held] - gain @ covariance[~held][:, held])
        logs[held] = stats.norm.logpdf(y[held], gain @ y[~held], np.sqrt(variance))
    return logs


def hierarchy(group, y=None):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    with numpyro.plate("groups", 6):
        effect = numpyro.sample("effect", dist.Normal(mean, 1))
    numpyro.sample("obs", dist.Normal(effect[group], NOISE), obs=y)


@pytest.fixture(scope="module")
def scores():
    return bq.cross_validate(line, TRAIN, Gaussian(), folds=3)


def test_folds_match_the_closed_form(scores):
    expected = closed_form(LINE, Y, assign_folds(3, None, TRAIN, 40, 0))
    np.testing.assert_allclose(scores.pointwise, expected, atol=0.05)
    assert scores.se == pytest.approx(40 * stats.sem(expected), rel=0.02)
    assert (scores.scheme, scores.reliable.all(), scores.is_discrete) == ("3-fold", True, False)


@pytest.mark.slow
def test_an_outlier_that_few_draws_reach_is_refitted():
    far, folds = np.arange(40) == 7, np.arange(40) % 3
    data = {"x": np.where(far, 5, X), "y": np.where(far, 21, Y)}
    scores = bq.cross_validate(line, data, Gaussian(), folds=folds)
    covariance = 100 * (1 + np.outer(data["x"], data["x"])) + NOISE**2 * np.eye(40)
    errors = np.abs(scores.pointwise - closed_form(covariance, data["y"], folds))
    assert scores.reliable[7]
    assert scores.reliable.mean() > 0.8
    assert errors[scores.reliable].max() < 0.6  # three times the error that is allowed


@pytest.mark.parametrize("members", [1, 5])
def test_a_mode_or_a_small_ensemble_is_its_own_prediction(members):
    data = {"x": X, "y": Y + 20 * (np.arange(40) == 7)}
    assert bq.cross_validate(line, data, Exact(num_draws=members), folds=3).reliable.all()


def test_other_folds_compile_nothing(scores):
    with reused_compilation() as reuse:
        bq.cross_validate(line, line_rows(40, 1), Gaussian(), folds=np.arange(40) // 10 > 0)
    assert all(reuse.found_ready.values())


@pytest.mark.parametrize("pool", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_an_executor_changes_nothing(scores, pool):
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(2) if pool == "threads" else ProcessPoolExecutor(1, spawn) as executor:
        other = bq.cross_validate(line, pd.DataFrame(TRAIN), Gaussian(), folds=3, executor=executor)
    np.testing.assert_array_equal(other.pointwise, scores.pointwise)


@pytest.mark.long
def test_a_held_out_group_is_new():
    scores = bq.cross_validate(hierarchy, GROUPED, Gaussian(), groups="group")
    expected = closed_form(HIERARCHY, GROUPED["y"], GROUP)
    np.testing.assert_allclose(scores.pointwise, expected, atol=0.1)
    assert scores.scheme == "6-fold by group"
    by_group = np.bincount(GROUP, expected - expected.mean())
    assert scores.se == pytest.approx(6 * stats.sem(by_group), rel=0.1)


def test_a_point_estimate_integrates_over_a_new_groups_effect_too():
    scores = bq.cross_validate(hierarchy, GROUPED, Gaussian(spread=0), groups="group")
    for held in (group == GROUP for group in range(6)):
        kept = HIERARCHY[~held][:, ~held]
        mean = 100 * np.linalg.solve(kept, GROUPED["y"][~held]).sum()
        expected = stats.norm.logpdf(GROUPED["y"][held], mean, np.hypot(1, NOISE))
        np.testing.assert_allclose(scores.pointwise[held], expected, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["laplace", "nuts"])
def test_labelled_groups_that_the_model_counts(method):
    def counted(group, y=None):
        mean = numpyro.sample("mean", dist.Normal(0, 10))
        z = numpyro.sample("z", dist.Normal(0, 1).expand([len(np.unique(group))]))
        numpyro.sample("obs", dist.Normal(mean + z[group], NOISE), obs=y)

    expected = closed_form(HIERARCHY, GROUPED["y"], GROUP)
    named = pd.DataFrame(GROUPED | {"group": np.array(list("fedcba"))[GROUP]})
    for model, data in ((counted, GROUPED), (hierarchy, named)):
        scores = bq.cross_validate(model, data, method, groups="group")
        np.testing.assert_allclose(scores.pointwise, expected, atol=0.15)


@pytest.mark.slow
def test_a_rows_own_latent_is_integrated_over():
    def noisy(x, y=None):
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
        with numpyro.plate("rows", len(x)):
            true = numpyro.sample("true", dist.Normal(beta[0] + beta[1] * x, 0.4))
            numpyro.sample("obs", dist.Normal(true, 0.3), obs=y)

    folds = np.arange(40) % 3
    scores = bq.cross_validate(noisy, TRAIN, "laplace", folds=folds)
    np.testing.assert_allclose(scores.pointwise, closed_form(LINE, Y, folds), atol=0.15)


@pytest.mark.slow
def test_a_prior_from_the_rows_does_not_see_the_held_out_ones():
    def empirical(y):
        mean = numpyro.sample("mean", dist.Normal(jnp.mean(y), 1e-3))
        numpyro.sample("obs", dist.Normal(mean, 1), obs=y)

    folds = np.repeat([0, 1], 20)
    y = np.sort(Y)
    scores = bq.cross_validate(empirical, {"y": y}, Gaussian(), folds=folds)
    expected = stats.norm.logpdf(y, np.where(folds, y[:20].mean(), y[20:].mean()))
    np.testing.assert_allclose(scores.pointwise, expected, atol=0.01)


@pytest.mark.slow
def test_a_statistic_of_the_rows_is_that_of_the_fitted_ones():
    def centred(x, y=None):
        level = numpyro.sample("level", dist.Normal(0, 1e-3))
        numpyro.sample("obs", dist.Normal(level + x - x.mean(), 1), obs=y)

    def standardised(x, y=None):
        line(x, (y - y.mean()) / y.std())

    folds = np.median(X) < X
    scores = bq.cross_validate(centred, TRAIN, Gaussian(), folds=folds)
    expected = stats.norm.logpdf(Y, X - np.where(folds, X[~folds].mean(), X[folds].mean()))
    np.testing.assert_allclose(scores.pointwise, expected, atol=0.01)
    with pytest.raises(bq.UnsupportedModelError, match="outside the model"):
        bq.cross_validate(standardised, TRAIN, Gaussian(), folds=folds)


@pytest.mark.slow
def test_a_ready_model_is_standardised_by_the_fitted_rows_alone():
    @dataclass(frozen=True)
    class Origin(bq.Method):
        def run(self, problem, key):
            return bq.Approximation(np.zeros((1, 1, problem.size)))

    model, folds = bq.MLP(hidden_sizes=(2,)), np.median(Y) < Y
    scores = bq.cross_validate(model, TRAIN, Origin(), folds=folds)
    alone = bq.fit(model, {"x": X[folds], "y": Y[folds]}, Origin())
    expected = alone.predict({"x": X[~folds]}).log_prob(Y[~folds])
    np.testing.assert_allclose(scores.pointwise[~folds], expected)


def test_a_bad_fold_is_unreliable_and_a_failed_one_raises():
    with pytest.warns(bq.InferenceWarning, match="bad in 2 of 2 folds"):
        assert not bq.cross_validate(line, TRAIN, Gaussian(passes=False), folds=2).reliable.any()
    with pytest.raises(ZeroDivisionError):
        bq.cross_validate(line, TRAIN, Broken())


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_even_and_keep_groups_whole(seed):
    random = np.random.default_rng(seed)
    groups, count = pd.factorize(random.integers(12, size=100))[0], random.integers(2, 8)
    assert np.ptp(np.bincount(assign_folds(count, None, {}, 100, seed))) <= 1
    folds = assign_folds(count, groups, {}, 100, seed)
    assert all(np.ptp(folds[groups == group]) == 0 for group in set(groups))
    assert np.ptp(np.bincount(folds, minlength=count)) <= np.bincount(groups).max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "from 2"),
        ({"folds": 41}, "from 2"),
        ({"folds": 2.5}, "whole number"),
        ({"groups": "county"}, "not in the data"),
        ({"groups": [0, 1]}, "40 rows"),
        ({"groups": np.zeros(40)}, "same in every row"),
        ({"groups": [None, *range(39)]}, "missing in row 0"),
        ({"groups": np.arange(40) // 4, "folds": np.arange(40) % 2}, "splits a group"),
    ],
)
def test_mistakes_raise_before_any_fit(options, message):
    with pytest.raises(bq.DataError, match=message):
        bq.cross_validate(line, TRAIN, MustNotRun(), **options)
