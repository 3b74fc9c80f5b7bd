import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesuq as bq
from tests.estimates.models import TABLE, chosen, coefficients, trial
from tests.series.fixed import fixed


@pytest.fixture(autouse=True)
def _closed_figures():
    yield
    plt.close("all")


def test_a_summary_names_elements_and_prints_the_digits_that_it_can_support():
    fit = chosen(trial, TABLE, 400, b=[1.0, 0, 0], tau=0.0, z=[1.0, -1.0, 0.5])
    table, b = fit.summary(0.5, ["b", "z"]), fit.draws["b"][:, 1]
    assert list(table.index[2:4]) == ["b[2]", "z[Hull]"]
    assert_allclose(
        table.loc["b[1]"], [b.mean(), b.std(), *np.quantile(b, [0.25, 0.75]), (b > 0).mean()]
    )
    # An sd of 0.1 over 400 draws leaves an error of 0.005.
    mean = f"{table['mean'].iloc[0]:.3f}"
    assert f"b{{[}}0{{]}} & {mean} &" in table[:2].to_latex()
    assert r"p\_positive" in table.to_latex()
    assert f"| {mean} |" in table.to_markdown()
    bars = bq.plots.forest(table).collections[0].get_segments()
    assert_allclose([bar[:, 0] for bar in bars], table[["lower", "upper"]])


def test_a_survival_curve_on_a_grid_beside_kaplan_meier():
    def model(censored, time=None):
        rate = numpyro.sample("rate", dist.HalfNormal())
        family = dist.RightCensoredDistribution(dist.Exponential(rate), censored)
        numpyro.sample("obs", family, obs=time)

    fit = fixed(model, {"censored": np.array([0, 1, 0, 0]) > 0, "time": [1.0, 2, 3, 4]})
    predictive, grid = fit.predict(), np.linspace(0, 3, 5)
    assert_allclose(predictive.cdf(grid[:, None]), np.tile(stats.expon.cdf(grid), (4, 1)).T)
    with pytest.raises(bq.DataError, match="one value for each row, or a grid"):
        predictive.cdf(grid[:4, None])
    curve, steps = bq.plots.survival(predictive, fit.observed(), times=grid).lines
    assert_allclose(curve.get_ydata(), np.exp(-grid))
    assert_allclose(steps.get_ydata(), [1, 0.75, 0.75, 0.375, 0])


def test_a_calibration_plot_sets_shares_against_probabilities():
    ax = bq.plots.calibration([0.2] * 4 + [0.9] * 2, [0, 0, 0, 1, 1, 1])
    assert_allclose(ax.lines[-1].get_xydata(), [[0.2, 0.25], [0.9, 1]])


@pytest.mark.slow
def test_a_method_is_judged_on_each_question(tmp_path):
    def model(x, y=None):
        b = coefficients(2)
        numpyro.sample("obs", dist.Normal(b[0] + b[1] * x, 1), obs=y)

    # The two coefficients are so correlated that mean-field is far too sure of each.
    data = {"x": 5 + TABLE["x"], "y": TABLE["m"]}
    estimands = {
        "effect": lambda p: p.slope("x"),
        "curve": lambda p: p.average(at={"x": [4, 5, 6]}),
        "first": lambda p: p.draws["b"][:, 0],
    }
    result = bq.compare(model, data, None, ["laplace", "mean_field"], estimands=estimands)
    assert result.table["effect_matches"].tolist() == ["", "yes", "no"]
    exact = np.sqrt(data["x"].var(ddof=0) / (data["x"] ** 2).mean())
    assert result.table["effect_sd_ratio"]["mean_field"] == pytest.approx(exact, rel=0.15)
    assert any(text.startswith("For effect, nuts gives") for text in result.findings)
    assert len(result.plot_estimand("curve").collections) == 3
    result.save(tmp_path / "saved.nc")
    loaded = bq.load(tmp_path / "saved.nc", model)
    pd.testing.assert_frame_equal(loaded.estimates, result.estimates)
    assert loaded.findings == result.findings
    loaded.save_report(tmp_path / "compared.html")
    assert "<h2>Estimands</h2>" in (tmp_path / "compared.html").read_text("utf-8")

    nuts = result.posteriors["nuts"]
    assert (nuts.summary()["r_hat"] < 1.01).all()
    nuts.save_report(tmp_path / "fit.html", {"The curve": estimands["curve"](nuts)})
    assert "<h3>The curve</h3>" in (tmp_path / "fit.html").read_text("utf-8")
    with pytest.raises(bq.DataError, match="another name"):
        bq.compare(model, data, estimands={"seconds": estimands["effect"]})


def test_a_table_keeps_its_digits_as_it_is_cut_and_joined_for_a_paper():
    table = chosen(trial, TABLE, 400, b=[1.0, 0, 0], tau=0.0, z=[0.0] * 3).summary(sites="b")
    mean, lower = (f"{table[name].iloc[0]:.3f}" for name in ("mean", "lower"))
    assert f"| {mean} |" in pd.concat([table, table]).to_markdown()
    assert f"\n| {mean} | {lower} |" in table[["mean", "lower", "upper"]].to_markdown(index=False)
    assert "| 100.00 |" in (100 * table).to_markdown()
    text = table.rename({"b[0]": r"$\alpha$"}).to_latex(
        escape=False, columns=["mean", "p_positive"]
    )
    assert r"{lrr}" in text
    assert r"mean & p\_positive" in text
    assert rf"$\alpha$ & {mean} & \textgreater{{}} 0.99" in text


def test_a_forest_plots_legend_hides_no_interval():
    table = pd.DataFrame({"mean": [1.0], "lower": 0.0, "upper": 2.0})
    ax = bq.plots.forest({"first": table, "second": table})
    ax.figure.canvas.draw()
    assert ax.bbox.x1 <= ax.get_legend().get_window_extent().x0 < ax.figure.bbox.x1
