import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scoringrules
from scipy import stats
from sklearn import metrics as sklearn

import bayesuq as bq
from bayesuq._workbench import scores
from tests.compare.cases import (
    CALIBRATION,
    COVARIANCE,
    MEAN,
    NOISE,
    TEST,
    TRAIN,
    Ball,
    Broken,
    Exact,
    Gaussian,
    MustNotRun,
    classifier,
    classifier_rows,
    line,
    line_rows,
)

METHODS = {
    "same": Exact(),
    "narrow": Exact(spread=0.5),
    "moved": Exact(shift=3),
    "few": Exact(num_draws=10),
    "point": Exact(num_draws=1, spread=0),
    "broken": Broken(),
}


def run(methods, test=TEST, **options):
    return bq.compare(line, TRAIN, test, methods, **{"reference": {"truth": Exact()}, **options})


@pytest.fixture(scope="module")
def result():
    return run(METHODS, calibration_data=CALIBRATION)


def test_scores_equal_the_closed_form(result):
    design = np.column_stack([np.ones(100), TEST["x"]])
    mean = design @ MEAN
    sd = np.sqrt(NOISE**2 + np.einsum("ij,jk,ik->i", design, COVARIANCE, design))
    losses, row = -stats.norm.logpdf(TEST["y"], mean, sd), result.table.loc["truth"]
    assert row.nll == pytest.approx(losses.mean(), abs=0.01)
    assert row.nll_se == pytest.approx(stats.sem(losses), rel=0.03)
    assert row.rmse == pytest.approx(sklearn.root_mean_squared_error(TEST["y"], mean), rel=0.01)
    assert row.crps == pytest.approx(scoringrules.crps_normal(TEST["y"], mean, sd).mean(), rel=0.02)
    assert row.region_size == pytest.approx(2 * 1.645 * sd.mean(), rel=0.01)
    covered = np.abs(TEST["y"] - mean) <= 1.645 * sd
    assert row.coverage == pytest.approx(covered.mean(), abs=0.021)
    exact = stats.kstest(stats.norm.cdf(TEST["y"], mean, sd), "uniform").statistic
    # Ranks among 2,000 samples move each PIT value by about 0.01.
    assert stats.kstwo.isf(row.calibration_p, 100) == pytest.approx(exact, abs=0.03)


def test_conformal_columns_are_those_of_conformalize(result):
    region = bq.conformalize(result.posteriors["moved"], CALIBRATION).region(TEST, level=0.9)
    row = result.table.loc["moved"]
    assert row.conformal_coverage == region.contains(TEST["y"]).mean()
    assert row.conformal_region_size == pytest.approx(region.sizes.mean())


def test_conformal_bayes_columns_are_those_of_conformal_bayes():
    result = run(
        {"same": Exact(), "few": Exact(num_draws=10)}, reference=None, conformal_bayes=True
    )
    region = bq.conformal_bayes(result.posteriors["same"]).region(TEST, level=0.9)
    row = result.table.loc["same"]
    assert row.conformal_bayes_coverage == region.contains(TEST["y"]).mean()
    assert row.conformal_bayes_region_size == pytest.approx(region.sizes.mean())
    assert result.findings[-1].startswith("few: No conformal Bayes regions")


def test_the_user_may_say_that_the_model_is_a_network():
    table = run({"same": Exact()}, network=True).table
    assert table.mean_error.isna().all()
    assert table.matches_reference["same"] == "yes"


def test_distances_recover_known_faults(result):
    table = result.table
    assert table.loc["narrow", "sd_ratio"] == pytest.approx(0.5, rel=0.1)
    assert table.loc["moved", "mean_error"] == pytest.approx(3, rel=0.1)
    shift = 3 * np.sqrt(np.diag(COVARIANCE))
    expected = np.abs(shift[0] + shift[1] * TEST["x"]).mean()
    assert table.loc["moved", "predictive_w1"] == pytest.approx(expected, rel=0.1)
    assert table.loc["same", "predictive_w1"] == pytest.approx(
        table.loc["same", "predictive_w1_floor"], rel=0.25
    )
    assert table.loc["truth", ["mean_error", "sd_ratio", "predictive_w1"]].tolist() == [0, 1, 0]


def test_matching_is_judged_against_tolerance_and_floor(result):
    words = result.table.matches_reference.drop("truth").to_dict()
    assert words == {
        **{"same": "yes", "narrow": "no", "moved": "no"},
        **{"few": "undecided", "point": "no", "broken": "undecided"},
    }
    assert result.findings[0].startswith("same matches the reference, truth")
    assert any("too narrow" in text and text.startswith("narrow") for text in result.findings)


@pytest.mark.parametrize(
    ("label", "seconds", "advice"),
    [
        ("same", 4, "To save time, use same."),
        ("same", 6, "Use truth, or same to save some time."),
        ("same", 11, "Use truth."),
        ("narrow", 4, "Use truth, or narrow if only predictions matter."),
        ("narrow", 6, "Use truth."),
    ],
)
def test_the_headline_ends_on_advice(result, label, seconds, advice):
    fits = {label: replace(result.posteriors[label], seconds=seconds)}
    reference = {"truth": replace(result.posteriors["truth"], seconds=10)}
    assert run(fits, reference=reference).findings[0].endswith(advice)


def test_a_failed_method_is_a_row_with_its_reason(result):
    row = result.table.loc["broken"]
    assert (row.verdict, row.reason) == ("failed", "ZeroDivisionError: <b>boom</b>")
    assert np.isnan(row.nll)
    assert list(result.table.index) == ["truth", *METHODS]
    assert "broken" not in result.posteriors
    assert "<b>boom" not in result._repr_html_()


def test_differences_are_paired(result):
    moved, same = (result.posteriors[name].predict(TEST) for name in ("moved", "same"))
    gaps = same.log_prob(TEST["y"]) - moved.log_prob(TEST["y"])
    row = result.differences("same").loc["moved"]
    assert (row.nll, row.nll_se) == pytest.approx((gaps.mean(), stats.sem(gaps)))
    assert row.rmse == pytest.approx(result.table.rmse["moved"] - result.table.rmse["same"])
    pd.testing.assert_series_equal(
        result.differences().nll, result.table.nll_diff, check_names=False
    )
    with pytest.raises(bq.DataError, match="baseline"):
        result.differences("broken")


@pytest.mark.parametrize("pool", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_neither_order_nor_executor_changes_a_result(result, pool):
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(2) if pool == "threads" else ProcessPoolExecutor(1, spawn) as executor:
        methods = {name: METHODS[name] for name in ("broken", "few", "same")}
        other = run(methods, calibration_data=CALIBRATION, executor=executor).table
    pd.testing.assert_frame_equal(
        other.drop(columns="seconds"), result.table.loc[other.index].drop(columns="seconds")
    )


def test_named_test_sets_share_one_table():
    result = run(
        {"same": Exact()}, {"clean": TEST, "far": pd.DataFrame(line_rows(100, 3, shift=3))}
    )
    table = result.table.loc["same"]
    assert list(table.index) == ["clean", "far"]
    assert table.nll["far"] > table.nll["clean"] + 5
    assert table.ood_auroc["far"] > 0.9
    assert table.calibration_p["far"] < 1e-6


def test_conformal_regions_that_a_shift_breaks_are_called_out():
    tests = {"clean": TEST, "far": line_rows(100, 3, shift=3)}
    clean, far = run({"same": Exact()}, tests, calibration_data=CALIBRATION).findings[-2:]
    assert "fall short" in far
    assert "fall short" not in clean


def test_fitted_and_recalibrated_predictors_stand_for_methods(result):
    fitted = result.posteriors["moved"]
    scaled = bq.recalibrate(fitted, CALIBRATION, "scale")
    other = run([fitted, scaled], reference=result.posteriors["truth"])
    assert list(other.table.index) == ["reference", "Exact", "Exact_recalibrated"]
    assert other.table.nll["Exact"] == result.table.nll["moved"]
    assert other.table.nll["Exact_recalibrated"] < other.table.nll["Exact"]
    with pytest.raises(bq.DataError):
        run([scaled, MustNotRun()], calibration_data=CALIBRATION)


def test_a_fit_of_another_scale_is_refused():
    def doubled(x, y=None):
        line(x, 2 * y)

    with pytest.raises(bq.DataError, match="another target"):
        run({"doubled": bq.fit(doubled, TRAIN, Exact()), "late": MustNotRun()})


def tight(x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([2]).to_event(1))
    numpyro.sample("obs", dist.Normal(beta[0] + beta[1] * x, NOISE), obs=y)


@pytest.mark.parametrize(
    ("model", "data"), [(line, line_rows(40, 5)), (line, line_rows(39, 0)), (tight, TRAIN)]
)
def test_a_fit_of_another_posterior_is_scored_but_is_no_reference(model, data):
    fitted = bq.fit(model, data, Exact())
    with pytest.raises(bq.DataError, match="other data, or under another prior"):
        run([MustNotRun()], reference=fitted)
    result = run({"other": fitted})
    assert result.table.matches_reference["other"] == "undecided"
    assert result.table.nll["other"] == -fitted.predict(TEST).log_prob(TEST["y"]).mean()
    assert any(text.startswith("other was fitted to other data") for text in result.findings)
    assert "nll" in run({"other": fitted, "same": Exact()}, reference=None).table


def test_rows_in_another_order_give_the_same_posterior(tmp_path):
    bq.fit(line, {name: rows[::-1] for name, rows in TRAIN.items()}, Exact()).save(
        tmp_path / "a.nc"
    )
    for model in (line, None):
        table = run({"same": Exact()}, None, reference=bq.load(tmp_path / "a.nc", model)).table
        assert table.matches_reference["same"] == "yes"


def test_a_reference_may_be_written_in_other_coordinates():
    def centred():
        scale = numpyro.sample("scale", dist.HalfNormal(1))
        numpyro.sample("effect", dist.Normal(0, scale).expand([2]))

    def standard(spread):
        scale = numpyro.sample("scale", dist.HalfNormal(1))
        z = numpyro.sample("z", dist.Normal(0, spread).expand([2]))
        numpyro.deterministic("effect", scale * z)

    same, other = (bq.fit(standard, {"spread": np.array([s])}, Ball()) for s in (1.0, 1.1))
    table = bq.compare(centred, methods={"ball": Ball()}, reference=same).table
    assert table.matches_reference["ball"] == "yes"
    with pytest.raises(bq.DataError, match="another prior"):
        bq.compare(centred, methods=[MustNotRun()], reference=other)


@pytest.mark.parametrize("reference", [Exact(passes=False), Broken()])
def test_nothing_matches_an_unsound_reference(reference):
    with pytest.warns(bq.InferenceWarning, match="The reference, truth"):
        result = run({"same": Exact()}, reference={"truth": reference})
    row = result.table.loc["same"]
    assert row.matches_reference == "undecided"
    assert row.reference_verdict in ("bad", "failed")
    assert np.isfinite(row.nll)
    assert "no method" in result.findings[0]


def test_a_reference_of_one_draw_has_no_floor_and_decides_nothing():
    result = run({"same": Exact()}, reference=Exact(num_draws=1))
    assert result.table.loc["same", ["mean_error", "predictive_w1_floor"]].isna().all()
    assert result.table.matches_reference["same"] == "undecided"
    assert "too few distinct draws" in result.findings[-1]


def test_no_test_set_or_no_reference_drops_their_columns():
    assert {"mean_error", "nll"} & set(run([Exact()], None).table) == {"mean_error"}
    assert {"mean_error", "nll"} & set(run([Exact()], reference=None).table) == {"nll"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": {"x": TEST["x"]}}, "In test"),
        ({"test": {"a": TEST, "b": {**TEST, "x": TEST["x"] * np.nan}}}, "test set 'b'"),
        ({"calibration_data": {"y": TEST["y"]}}, "calibration_data"),
        ({"calibration_data": TEST}, "test data itself"),
        ({"calibration_data": TEST, "test": None}, "needs test rows"),
        ({"level": 90}, "level"),
        ({"seed": 0.5}, "seed"),
        ({"executor": 4}, "executor"),
        ({"methods": [MustNotRun(), "lapalce"]}, "lapalce"),
        ({"methods": [MustNotRun(), MustNotRun()]}, "Label them"),
        ({"methods": {1: MustNotRun()}}, "Labels"),
        ({"methods": [], "reference": None}, "nothing to compare"),
    ],
)
def test_mistakes_raise_before_any_fit(options, message):
    with pytest.raises(bq.DataError, match=message):
        run(**{"methods": [], "reference": MustNotRun(), **options})


def test_a_model_that_cannot_predict_is_compared_on_parameters():
    def mirrored(x, y=None):
        line(x[::-1], y)

    result = bq.compare(mirrored, TRAIN, TEST, {"same": Exact()}, reference=Exact())
    assert "nll" not in result.table
    assert result.table.matches_reference["same"] == "yes"
    assert result.findings[-1].startswith("Only parameters are compared")


def test_rows_that_serve_twice_are_noted(result):
    assert not any("rows equal" in text for text in result.findings)
    leaky = run([Exact()], TRAIN, reference=None, calibration_data=dict(CALIBRATION))
    assert leaky.findings[-1].startswith("40 test rows equal training rows")


def test_masked_rows_are_left_out(result):
    def masked(x, seen, y=None):
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
        numpyro.sample("obs", dist.Normal(beta[0] + beta[1] * x, NOISE).mask(seen), obs=y)

    seen = np.arange(100) % 4 > 0
    test = {**TEST, "seen": seen, "y": np.where(seen, TEST["y"], 1e3)}
    train = {**TRAIN, "seen": np.arange(40) > 0}
    row = bq.compare(masked, train, test, {"same": Exact()}, reference=None).table.loc["same"]
    predictive = result.posteriors["same"].predict(TEST)
    assert row.nll == pytest.approx(-predictive.log_prob(TEST["y"])[seen].mean())
    assert row.rmse < 1
    assert row.crps < 1


@pytest.mark.long
def test_censored_rows_are_scored_by_their_likelihood():
    def capped(x, cut, y=None):
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
        outcome = dist.Normal(beta[0] + beta[1] * x, NOISE)
        numpyro.sample("obs", dist.RightCensoredDistribution(outcome, cut), obs=y)

    train, test, held_out = (
        {"x": rows["x"], "y": rows["y"].clip(max=1.5), "cut": rows["y"] > 1.5}
        for rows in (TRAIN, TEST, CALIBRATION)
    )
    methods = {"same": Exact(), "ignores it": bq.fit(line, train, Gaussian())}
    with pytest.warns(bq.InferenceWarning, match="censored"):
        result = bq.compare(
            capped, train, test, methods, reference=Exact(), calibration_data=held_out
        )
    design = np.column_stack([np.ones(100), TEST["x"]])
    sd = np.sqrt(NOISE**2 + np.einsum("ij,jk,ik->i", design, COVARIANCE, design))
    exact = stats.norm(design @ MEAN, sd)
    losses = -np.where(test["cut"], exact.logsf(1.5), exact.logpdf(TEST["y"]))
    table = result.table
    assert table.nll["same"] == pytest.approx(losses.mean(), abs=0.01)
    assert table.nll["ignores it"] > table.nll["same"] + 0.1
    assert table.calibration_p["ignores it"] < 0.01 < table.calibration_p["same"]
    assert table.region_size["same"] == pytest.approx(2 * 1.645 * sd.mean(), rel=0.01)
    assert not {"rmse", "crps", "coverage", "conformal_coverage", "interval_score"} & set(table)
    assert any("are censored" in text for text in result.findings)
    with pytest.raises(bq.DataError, match="knows to be censored"):
        bq.compare(line, train, test, [result.posteriors["same"]], reference=None)


def test_classes_are_scored_as_scikit_learn_does():
    train, test, held_out = (classifier_rows(300, seed) for seed in range(3))
    methods = {"same": Ball(centre=1), "sharp": Ball(centre=3)}
    result = bq.compare(
        classifier, train, test, methods, reference=Ball(centre=1), calibration_data=held_out
    )
    probs, base = (result.posteriors[name].predict(test).probs for name in ("sharp", "Ball"))
    row = result.table.loc["sharp"]
    assert row.nll == pytest.approx(sklearn.log_loss(test["y"], probs))
    assert row.brier == pytest.approx(sklearn.brier_score_loss(test["y"], probs))
    assert row.accuracy == sklearn.accuracy_score(test["y"], probs.argmax(1))
    assert row.ece == pytest.approx(bq.metrics.ece(probs, test["y"]))
    assert row.total_variation == pytest.approx(bq.metrics.total_variation(probs, base))
    assert row.agreement == bq.metrics.agreement(probs, base)
    assert row.ece > 2 * row.ece_floor
    assert row.calibration_p < 0.01 < result.table.calibration_p["same"]
    assert result.table.matches_reference.tolist() == ["", "yes", "no"]
    assert row.conformal_coverage == pytest.approx(0.9, abs=0.08)


@pytest.mark.slow
def test_vectors_of_counts_are_calibrated_when_the_model_is_right():
    def counts(x, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 1).expand([2]).to_event(1))
        numpyro.sample("obs", dist.Poisson(jnp.exp(x[:, None] * slope)).to_event(1), obs=y)

    random = np.random.default_rng(0)
    x = random.normal(size=400)
    rate = np.exp(0.5 * x)[:, None] * np.ones(2)
    y = random.poisson(rate)
    train, test = {"x": x[:100], "y": y[:100]}, {"x": x[100:], "y": y[100:]}
    truth = Ball(centre=0.5, spread=1e-4)
    row = bq.compare(counts, train, test, {"same": truth}, reference=Ball(centre=0.5)).table.loc[
        "same"
    ]
    assert row.nll == pytest.approx(-stats.poisson.logpmf(y, rate)[100:].sum(1).mean(), rel=1e-3)
    assert row.calibration_p > 0.001
    assert row.coverage > 0.9


def test_a_network_is_judged_on_predictions():
    def network(x, y=None):
        inner = numpyro.sample("inner", dist.Normal(0, 1).expand([1, 4]).to_event(2))
        outer = numpyro.sample("outer", dist.Normal(0, 1).expand([4]).to_event(1))
        numpyro.sample("obs", dist.Normal(jnp.tanh(x[:, None] @ inner) @ outer, 1), obs=y)

    # Flipping every sign leaves the function as it was.
    result = bq.compare(network, TRAIN, TEST, {"mirror": Ball(centre=-1)}, reference=Ball(centre=1))
    assert result.table.mean_error.isna().all()
    assert result.table.matches_reference["mirror"] == "yes"


def test_a_comparison_saves_and_loads(result, tmp_path):
    result.save(tmp_path / "result.nc")
    bare = bq.load(tmp_path / "result.nc")
    pd.testing.assert_frame_equal(bare.table, result.table)
    pd.testing.assert_frame_equal(bare.differences(), result.differences())
    assert bare.findings == result.findings
    whole = bq.load(tmp_path / "result.nc", line)
    np.testing.assert_array_equal(
        whole.posteriors["few"].predict(TEST).mean, result.posteriors["few"].predict(TEST).mean
    )


@pytest.mark.long
def test_the_built_in_methods_are_told_apart_on_correlated_coefficients():
    shifted = {"x": TRAIN["x"] + 5, "y": TRAIN["y"]}
    table = bq.compare(line, shifted, methods=["laplace", "mean_field"]).table
    assert table.matches_reference.to_dict() == {"nuts": "", "laplace": "yes", "mean_field": "no"}
    assert table.sd_ratio["mean_field"] < 0.3


@dataclass(frozen=True, kw_only=True)
class Compiling(Exact):
    """Uses a program that is on record as having taken an hour to compile."""

    def run(self, problem, key):
        program = problem.compile(bq.Problem.log_density, np.zeros(2), problem.data, quick=True)
        program.charge.seconds = 3600.0
        return super().run(problem, key)


def test_compiled_code_is_charged_to_each_method_that_uses_it():
    methods = {"first": Compiling(), "without": Exact(), "again": Compiling()}
    hours = run(methods, None, reference=None).table.seconds // 3600
    assert hours.to_dict() == {"first": 0, "without": 0, "again": 1}


def test_a_further_method_does_not_trace_the_model_again():
    calls = []

    def counted(x, y=None):
        calls.append(1)
        line(x, y)

    def count(labels):
        calls.clear()
        methods = dict.fromkeys(labels, Exact())
        bq.compare(counted, TRAIN, TEST, methods, reference=None, calibration_data=CALIBRATION)
        return len(calls)

    count("a")
    assert count("abc") == count("a")


def test_many_rows_are_all_scored_and_some_measured(result, monkeypatch):
    monkeypatch.setattr(scores, "MANY_ROWS", 40)
    thinned = run({"moved": METHODS["moved"]})
    row, whole = thinned.table.loc["moved"], result.table.loc["moved"]
    assert row.nll == whole.nll
    assert row.crps == pytest.approx(whole.crps, rel=0.02)
    assert row.predictive_w1 == pytest.approx(whole.predictive_w1, abs=3 * row.predictive_w1_se)
    assert row.predictive_w1_se > 1.2 * whole.predictive_w1_se
    assert any("random 40 of the test rows" in text for text in thinned.findings)
