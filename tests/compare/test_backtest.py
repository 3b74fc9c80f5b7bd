from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scoringrules
from matplotlib.figure import Figure
from numpyro.contrib.control_flow import scan
from scipy import signal, stats

import bayesuq as bq
from bayesuq._runtime.programs import reused_compilation
from bayesuq._workbench.backtest import backtest, serial_error
from tests.compare.cases import Gaussian, MustNotRun

Y = np.cumsum(np.random.default_rng(0).normal(0.3, 1, 24))


def sliced(y):
    drift = numpyro.sample("drift", dist.Normal(0, 1))
    numpyro.sample("obs", dist.Normal(y[:-1] + drift, 1), obs=y[1:])


def scanned(y):
    drift = numpyro.sample("drift", dist.Normal(0, 1))

    def step(last, value):
        return numpyro.sample("obs", dist.Normal(last + drift, 1), obs=value), None

    scan(step, y[0], y[1:])


def drifting(origins, horizon, window=None):
    """The forecasts of both models, by origin and horizon; and what followed."""
    origins, steps = np.array(origins)[:, None], np.arange(1, horizon + 1)
    count = window or origins
    drift = (Y[origins - 1] - Y[origins - count]) / count
    normal = stats.norm(Y[origins - 1] + steps * drift, np.sqrt(steps + steps**2 / count))
    return normal, Y[origins + steps - 1]


@pytest.fixture(scope="module")
def result():
    return backtest(sliced, {"y": Y}, Gaussian(), start=6, horizon=3, every=5)


def test_scores_by_horizon_match_the_closed_form(result):
    normal, y = drifting([6, 11, 16, 21], 3)
    table = result.table
    np.testing.assert_allclose(result.forecasts.nll, -normal.logpdf(y).ravel(), atol=0.08)
    np.testing.assert_allclose(table.nll, -normal.logpdf(y).mean(0), atol=0.04)
    crps = scoringrules.crps_normal(y, normal.mean(), normal.std())
    np.testing.assert_allclose(table.crps, crps.mean(0), rtol=0.06)
    np.testing.assert_allclose(table.region_size, 3.29 * normal.std().mean(0), rtol=0.02)
    assert table.origins.to_dict() == {1: 4, 2: 4, 3: 4}


def test_the_fan_chart_draws_each_forecast_where_it_belongs(result):
    ax = result.plot(ax=Figure().add_subplot())
    normal, _ = drifting([6], 3)
    corners = ax.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(corners.max(axis=0), [8.5, normal.ppf(0.95).max()], atol=0.15)
    np.testing.assert_array_equal(ax.lines[-1].get_xydata()[0], [1, Y[1]])


def test_other_origins_compile_nothing(result):
    with reused_compilation() as reuse:
        backtest(sliced, {"y": Y}, Gaussian(), start=6, horizon=3, every=7)
    assert all(reuse.found_ready.values())


@pytest.mark.slow
def test_an_executor_changes_nothing(result):
    with ThreadPoolExecutor(2) as executor:
        other = backtest(
            sliced,
            pd.DataFrame({"y": Y}),
            Gaussian(),
            start=6,
            horizon=3,
            every=5,
            executor=executor,
        )
    pd.testing.assert_frame_equal(other.table, result.table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method", "window"),
    [(scanned, "laplace", None), (scanned, "nuts", None), (sliced, Gaussian(), 5)],
)
def test_a_scan_and_a_window_share_their_code_too(model, method, window):
    def run(every):
        return backtest(model, {"y": Y}, method, start=6, horizon=3, every=every, window=window)

    run(15)
    with reused_compilation() as reuse:
        found = run(5).forecasts.nll
    assert all(reuse.found_ready.values())
    normal, y = drifting([6, 11, 16, 21], 3, window)
    np.testing.assert_allclose(found, -normal.logpdf(y).ravel(), atol=0.12)


@pytest.mark.slow
def test_a_latent_walk_matches_the_closed_form():
    def level(y):
        walk = numpyro.sample("walk", dist.GaussianRandomWalk(1.0, len(y)))
        numpyro.sample("obs", dist.Normal(walk, 1), obs=y)

    found = backtest(level, {"y": Y}, Gaussian(), start=10, horizon=2, every=12).forecasts.nll
    covariance = np.minimum.outer(*[np.arange(1, 25)] * 2) + np.eye(24)
    for (origin, horizon), nll in found.items():
        row = origin + horizon - 1
        gain = np.linalg.solve(covariance[:origin, :origin], covariance[:origin, row])
        sd = np.sqrt(covariance[row, row] - gain @ covariance[:origin, row])
        assert nll == pytest.approx(-stats.norm.logpdf(Y[row], gain @ Y[:origin], sd), abs=0.08)


@pytest.mark.parametrize("overlap", [0, 5])
def test_errors_allow_for_overlapping_forecasts(overlap):
    shocks = np.random.default_rng(0).normal(size=(1000, 100 + overlap))
    losses = signal.convolve(shocks, np.ones((1, overlap + 1)), "valid")
    errors = np.array([serial_error(row, overlap) for row in losses])
    assert np.sqrt((errors**2).mean()) == pytest.approx(losses.mean(axis=1).std(), rel=0.12)


@pytest.mark.parametrize(
    "options", [{"start": 1}, {"start": 24}, {"horizon": 0}, {"every": 1.5}, {"window": 7}]
)
def test_mistakes_raise_before_any_fit(options):
    with pytest.raises(bq.DataError):
        backtest(sliced, {"y": Y}, MustNotRun(), **{"start": 6} | options)


@pytest.mark.slow
def test_compare_scores_a_series_on_the_rows_that_follow(tmp_path):
    methods = {"same": Gaussian(), "narrow": Gaussian(spread=0)}
    result = bq.compare(sliced, {"y": Y[:6]}, {"y": Y[6:12]}, methods, reference=Gaussian())
    normal, y = drifting([6], 6)
    assert result.table.nll["same"] == pytest.approx(-normal.logpdf(y).mean(), abs=0.04)
    assert result.table.matches_reference.tolist() == ["", "yes", "no"]
    assert not any(name.endswith("_se") for name in result.table)
    result.save_report(tmp_path / "report.html")
    assert "CRPS" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.long
def test_an_input_that_lags_the_target_is_refused_where_it_leaks():
    def regression(earlier, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        numpyro.sample("obs", dist.Normal(slope * earlier, 1), obs=y)

    data = {"earlier": 1 + Y[:-2] / 2, "y": Y[2:]}
    assert not any(
        "earlier" in n for n in backtest(regression, data, "map", start=20, horizon=2).notes
    )
    with pytest.raises(bq.DataError, match=r"'earlier' holds the target of 2 row.*horizon=2"):
        backtest(regression, data, "map", start=19, horizon=3)
