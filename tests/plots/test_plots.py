import io
import subprocess
import sys

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import bayesuq as bq
from bayesuq import plots
from bayesuq._families.censoring import with_bounds
from tests.compare.cases import COVARIANCE, MEAN, TEST, TRAIN, Exact, line

RANDOM = np.random.default_rng(0)
PROBS, LABELS = RANDOM.dirichlet(np.ones(3), 200), RANDOM.integers(3, size=200)
DRAWS = {"beta": RANDOM.multivariate_normal([0, 5], [[1, 0.99], [0.99, 1]], 4000)}
PLOTS = {
    "reliability": lambda label, ax: plots.reliability({label: PROBS}, LABELS, ax=ax),
    "pit": lambda label, ax: plots.pit({label: PROBS[:, 0]}, ax=ax),
    "coverage": lambda label, ax: plots.coverage([0.5, 0.9], {label: PROBS.T[:2] > 0.2}, ax=ax),
    "risk_coverage": lambda label, ax: plots.risk_coverage({label: PROBS}, LABELS, ax=ax),
    "set_sizes": lambda label, ax: plots.set_sizes({label: PROBS[:, 0]}, ax=ax),
    "marginals": lambda label, ax: plots.marginals({label: DRAWS}, parameters=["beta[0]"], ax=ax)[
        0
    ],
    "pairs": lambda label, ax: plots.pairs({label: DRAWS}, ax=ax)[0],
    "error_against_cost": lambda label, ax: plots.error_against_cost(
        pd.DataFrame({"seconds": [2.0], "nll": [1.0]}, [label]), ax=ax
    ),
}


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def predictive():
    return bq.fit(line, TRAIN, Exact()).predict(TEST)


@pytest.mark.parametrize("name", PLOTS)
def test_labels_stay_text_and_settings_stay_put(name, ax):
    label, before = r"_$\frac{$", dict(matplotlib.rcParams)
    assert PLOTS[name](label, ax) is ax
    ax.figure.savefig(io.BytesIO())
    assert ax.get_legend().get_texts()[0].get_text() == label
    assert dict(matplotlib.rcParams) == before


@pytest.mark.parametrize("name", PLOTS)
def test_a_method_keeps_its_colour(name):
    ax = PLOTS[name]("laplace", None)
    assert "#0072B2" in [item.get_color() for item in ax.lines]
    plt.close(ax.figure)


def test_other_labels_never_take_a_method_s_colour(ax):
    plots.pit(dict.fromkeys(["mine", "laplace", "yours"], PROBS[:, 0]), ax=ax)
    assert len({item.get_color() for item in ax.lines[1:]}) == 3


def test_a_marginal_is_a_density(ax):
    plots.marginals({"a": DRAWS}, parameters=["beta[1]"], ax=ax)
    x, density = ax.lines[0].get_data()
    np.testing.assert_allclose(density, stats.norm.pdf(x, 5), atol=0.04)


def test_a_contour_holds_ninety_percent_of_a_thin_ridge(ax):
    plots.pairs({"a": DRAWS}, ax=ax)
    inside = ax.collections[0].get_paths()[0].contains_points(DRAWS["beta"])
    assert inside.mean() == pytest.approx(0.9, abs=0.02)


def test_points_few_draws_and_heavy_tails_keep_a_readable_view(ax):
    heavy = {"a": RANDOM.standard_cauchy(4000)}
    given = {"nuts": heavy, "map": {"a": np.zeros(1)}, "few": {"a": np.arange(5.0)}}
    plots.marginals(given, reference="nuts", ax=ax)
    assert np.abs(ax.get_xlim()).max() < 20


def test_the_inner_band_is_the_uncertainty_of_the_mean(predictive, ax):
    plots.predictive_band(TEST["x"], predictive, ax=ax)
    outer, inner = (item.get_paths()[0].vertices for item in ax.collections)
    design = np.array([1, TEST["x"].max()])
    reach = 1.645 * np.sqrt(design @ COVARIANCE @ design)
    assert inner[:, 1].max() - design @ MEAN == pytest.approx(reach, rel=0.15)
    assert outer[:, 1].max() == predictive.region(level=0.9).upper.max()


def test_the_map_spans_the_chosen_uncertainty(predictive, ax):
    plots.uncertainty_map(np.column_stack([TEST["x"], TEST["y"]]), predictive, ax=ax)
    assert ax.collections[0].zmax == pytest.approx(np.sqrt(predictive.epistemic_variance.max()))


def test_maps_with_the_same_limits_give_a_value_the_same_colour(predictive, ax):
    points = np.column_stack([TEST["x"], TEST["y"]])
    for kind in ("epistemic", "total"):
        plots.uncertainty_map(points, predictive, kind=kind, limits=(0, 0.4), ax=ax)
    first, second = ax.collections
    np.testing.assert_array_equal(first.to_rgba([0.1, 0.3]), second.to_rgba([0.1, 0.3]))
    assert (second.levels[0], second.levels[-1], second.extend) == (0, 0.4, "both")


def test_censored_rows_stay_in_the_pit_and_are_refused_by_scores(predictive, ax):
    cut = TEST["y"] > predictive.mean
    seen = np.minimum(TEST["y"], predictive.mean)
    y = with_bounds(seen, seen, np.where(cut, np.inf, seen))
    plots.pit(predictive, y, ax=ax)
    assert np.abs(ax.lines[1].get_ydata()).max() < stats.kstwo.isf(0.001, 100)
    with pytest.raises(bq.DataError, match="censored"):
        bq.metrics.crps(predictive.sample(10), y)


def test_pit_of_a_predictive_is_its_cdf(predictive, ax):
    plots.pit(predictive, TEST["y"], ax=ax)
    largest = bq.metrics.pit_test(predictive.cdf(TEST["y"])).statistic
    assert np.abs(ax.lines[1].get_ydata()).max() == pytest.approx(largest, abs=0.003)


def test_label_sets_are_bars_and_infinite_intervals_stop_the_curve(ax):
    plots.set_sizes([0, 1, 1, 3], ax=ax)
    assert [bar.get_height() for bar in ax.patches] == [0.25, 0.5, 0, 0.25]
    x, y = plots.set_sizes([0.5, np.inf], ax=ax).lines[0].get_data()
    assert y[np.isfinite(x)].max() == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ax: plots.marginals({"a": DRAWS}, parameters=["gamma"], ax=ax), "gamma"),
        (lambda ax: plots.marginals({"a": DRAWS}, reference="nuts", ax=ax), "nuts"),
        (lambda ax: plots.marginals({"a": DRAWS}, ax=ax), "needs 2 axes"),
        (lambda ax: plots.pairs({"a": DRAWS}, parameters=["beta[0]"], ax=ax), "pairs needs"),
        (lambda ax: plots.coverage([0.9], [[True], [False]], ax=ax), "same shape"),
        (lambda ax: plots.pit({}, ax=ax), "empty"),
        (lambda ax: plots.error_against_cost(pd.DataFrame({"seconds": [1]}), ax=ax), "columns"),
    ],
)
def test_mistakes_are_refused(call, message, ax):
    with pytest.raises(bq.DataError, match=message):
        call(ax)


def test_importing_metrics_and_plots_loads_nothing_heavy():
    code = "import sys, bayesuq.metrics, bayesuq.plots; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "scipy", "pandas", "matplotlib"} & set(loaded)
