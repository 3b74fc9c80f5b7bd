"""The numbers, tables and files of a finished study."""

import json
import runpy
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesuq as bq
from bayesuq._studies.plan import read_plan
from bayesuq._studies.summary import _is_positive, is_near_floor
from tests.studies.example import Example

HOSTILE = "[1]<b>&_%#|$x^$\\{~ é α 中"  # noqa: RUF001


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    example = Example(tmp_path_factory.mktemp("study"))
    example.edit("splits = 2", f"splits = 5\ntitle = '{HOSTILE}'\ncolumns = ['nll', 'mean_error']")
    example.edit('load"', 'load"\narguments = { scale = 10, stored = true }')
    example.edit("shift = 1.5", "shift = -4")
    example.edit("shifted = ", f"'{HOSTILE}' = ")
    example.add("'=1+1' = { method = 'method.py:Exact', fault = 'always' }")
    example.add("[[published]]\nlabel = 'Theirs'\nsource = 'Somebody (2020).'\nnll = 3.25")
    result = bq.study(example.path)
    return example, result, lambda name: (result.folder / name).read_text("utf-8")


def test_scores_are_in_the_targets_units_with_errors_over_splits(finished):
    example, result, _ = finished
    namespace = {}
    exec((example.folder / "data.py").read_text(), namespace)
    expected = []
    for split in range(5):
        train, test = namespace["load"](split).values()
        mean = test["x"] + np.mean(train["y"] - train["x"])
        expected.append(-stats.norm.logpdf(10 * test["y"], 10 * mean, 10 * 1.025**0.5).mean())
    found = result.cells.query("method == 'exact' and test == 'near'")
    assert found["nll"].to_numpy() == pytest.approx(expected, abs=0.02)
    row = result.table.loc["toy", "near", "model", "exact"]
    assert (row["nll"], row["nll_se"]) == pytest.approx((found["nll"].mean(), found["nll"].sem()))
    assert row["region_size"] == pytest.approx(33.3, rel=0.02)
    assert (found[["seconds", "cpu_seconds"]] > 0).all(axis=None)


def test_tables_show_failures_floors_published_rows_and_a_clear_winner(finished):
    _, _, read = finished
    lines = read("README.md").splitlines()
    near = lines[lines.index("### toy, near") :]
    assert near[4].startswith("| exact | 5 ok | **")
    assert "(floor " in near[4]
    assert "5 failed" in near[6]
    assert near[7].startswith("| Theirs † | published | 3.25 |")
    assert "Somebody (2020)." in read("README.md")


def test_a_wrong_fit_that_was_ok_is_listed(finished):
    _, result, _ = finished
    assert any("5 of 10 fits are wrong" in sentence for sentence in result.findings)
    missed = next(text for text in result.findings if text.startswith("Wrong, yet ok"))
    assert missed.count(HOSTILE) == 5
    assert "exact" not in missed


def test_text_stays_text_and_the_record_has_no_absolute_path(finished):
    example, result, read = finished
    assert "<b>" not in read("report.html") + read("README.md")
    assert "'=1+1" in set(pd.read_csv(result.folder / "summary.csv")["method"])
    for name in ("scores", "cost", "test_sets"):
        assert HOSTILE in "".join(ElementTree.fromstring(read(f"figures/{name}.svg")).itertext())
        assert (result.folder / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    record = json.loads(read("record.json"))
    assert record["command"] == "bayesuq study study.toml"
    assert record["sources"]["prior.py"] == "SCALE = 10.0\n"
    assert record["sources"]["study.toml"] == example.path.read_text("utf-8")
    assert record["runs"][4]["sizes"]["test"] == {"near": 40, "far": 40}
    assert str(example.folder) not in read("record.json") + read("report.html")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_compiles_and_fits_the_page(finished):
    folder = finished[1].folder
    (folder / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("runs", "caption"), [("splits = 1", "over test rows"), ("seeds = 2", "2 seeds")]
)
def test_equal_methods_get_no_bold(example, runs, caption):
    example.edit("splits = 2", runs)
    example.add('twin = "method.py:Exact"')
    bq.study(example.path)
    page = (example.out / "README.md").read_text("utf-8")
    assert "**" not in page
    assert caption in page


@pytest.mark.usefixtures("no_figures")
def test_splits_that_repeat_their_test_rows_do_not_pass_for_independent(example):
    example.edit("default_rng(split)", "default_rng(0)", "data.py")
    example.edit("splits = 2", "splits = 4\ncolumns = ['nll']")
    # Fixed draws differ by the same amount in every split, however little that is for the rows.
    example.edit("default_rng(key)", "default_rng(0)", "method.py")
    train, test = runpy.run_path(example.folder / "data.py")["load"](0).values()
    errors = test["y"] - test["x"] - np.mean(train["y"] - train["x"])
    example.edit("shift = 1.5", f"shift = {0.25 * -np.sign(errors.mean())}")
    result = bq.study(example.path)
    assert result.table["nll_se"].iloc[0] == pytest.approx(stats.sem(errors**2 / 2), rel=0.1)
    gaps = (errors + 0.25 * np.sign(errors.mean())) ** 2 - errors**2
    assert ("**" in (example.out / "README.md").read_text("utf-8")) == (
        stats.ttest_1samp(gaps, 0).pvalue < 0.05
    )


@pytest.mark.usefixtures("no_figures")
def test_matching_is_judged_as_in_a_comparison(example):
    example.edit("splits = 2", 'splits = 2\nreference = "truth"')
    example.edit("num_draws: int = 64", "num_draws: int = 1000", "method.py")
    example.add('truth = "method.py:Exact"')
    result = bq.study(example.path)
    assert result.cells["matches_reference"].fillna("").tolist() == ["", "yes", "no"] * 2
    assert result.table["matches_reference"].tolist()[1:] == ["yes", "no"]
    assert "| Matches |" in (example.out / "README.md").read_text("utf-8")


@pytest.mark.slow
def test_a_series_is_scored_on_the_rows_that_follow_and_never_on_random_ones(example):
    example.edit(
        "mean + x, 1), obs=y", "mean + x + 1e-9 * np.arange(len(x)), 1), obs=y", "model.py"
    )
    example.edit("import prior", "import prior, jax.numpy as np", "model.py")
    example.edit("splits = 2", "splits = 1")
    cells = bq.study(example.path).cells
    assert cells["nll"][1] > cells["nll"][0] + 0.5
    assert "crps_se" not in cells
    pd.DataFrame({"x": np.sin(range(50)), "y": np.cos(range(50))}).to_csv(example.folder / "a.csv")
    example.edit('loader = "data.py:load"', 'file = "a.csv"\ntarget = "y"')
    split = read_plan(example.path).groups[0].split
    assert split.test["y"] == pytest.approx(np.cos(range(40, 50)))


def test_a_distance_is_near_its_floor_on_either_scale():
    assert is_near_floor(
        {"total_variation": 0.014, "total_variation_floor": 0.01}, "total_variation"
    )
    assert is_near_floor({"agreement": 0.986, "agreement_floor": 0.99}, "agreement")
    assert not is_near_floor({"agreement": 0.98, "agreement_floor": 0.99}, "agreement")
    assert not is_near_floor({"ece": 0.01, "ece_floor": 0.01}, "ece")


def test_the_paired_test_is_students_and_allows_for_shared_rows():
    gaps = np.random.default_rng(0).normal(0.8, 1, (200, 8))
    found = np.array([_is_positive(row) for row in gaps])
    expected = stats.ttest_1samp(gaps, 0, axis=1, alternative="greater").pvalue < 0.025
    assert (found == expected).all()
    assert sum(_is_positive(row, 0.25) for row in gaps) < found.sum()


@pytest.mark.slow
def test_a_table_with_a_ready_model_and_ones_own(example):
    random = np.random.default_rng(0)
    x = random.normal(size=200)
    rows = pd.DataFrame({"x": x, "Price": 2 + x + random.normal(size=200)})
    rows.to_csv(example.folder / "rows.csv", sep=";", decimal=",", index=False)
    example.path.write_text(
        'models = ["glm", "model.py"]\nmethods = ["laplace"]\nconformal_bayes = true\nsplits = 2\n'
        '[datasets."rows.csv"]\ntarget = "price"\n'
    )
    cells = bq.study(example.path).cells
    tests = [group.split.test for group in read_plan(example.path).groups[2:]] * 2
    errors = np.abs([test["y"] - test["x"] - 2 for test in tests])
    assert cells["rmse"].to_numpy() == pytest.approx((errors**2).mean(axis=1) ** 0.5, abs=0.03)
    for kind in ("", "conformal_", "conformal_bayes_"):
        inside = errors <= cells[[f"{kind}region_size"]].to_numpy() / 2
        assert cells[f"{kind}coverage"].to_numpy() == pytest.approx(inside.mean(axis=1), abs=0.08)


@pytest.mark.usefixtures("no_figures")
def test_a_list_of_settings_is_an_entry_for_each(example):
    example.edit("shift = 1.5", "shift = [0.5, 1.5], num_draws = [32]")
    example.edit('load"', 'load"\nmethods = ["shifted"]\nmodels = ["model"]')
    example.edit('models = ["model.py"]', "")
    example.add("[models]\nmodel = 'model.py'\nmlp = { hidden_sizes = [[5], [5, 5]] }")
    example.add("one = { model = 'mlp', hidden_sizes = [5, 5] }")
    assert [model.settings for model in read_plan(example.path).models.values()][1:] == [
        {"hidden_sizes": sizes} for sizes in ((5,), (5, 5), (5, 5))
    ]
    scores = bq.study(example.path).table["nll"].droplevel([0, 1, 2])
    assert list(scores.index) == [f"shifted, shift={shift}, num_draws=32" for shift in (0.5, 1.5)]
    assert scores.is_monotonic_increasing
    example.edit("splits = 2", "reference = 'shifted'")
    with pytest.raises(bq.DataError, match="reference: 'shifted' has a list"):
        read_plan(example.path)


OUTSIDE = """
from types import SimpleNamespace
import numpy as np
from scipy import stats

def train(data, seed, sd: float = 1.0):
    offset = np.mean(data["y"] - data["x"])
    data["y"] *= 0

    def predict(new):
        law = stats.norm(new["x"] + offset, sd)
        sample = lambda count, seed: law.rvs((count, len(new["x"])), seed)
        return SimpleNamespace(
            kind="continuous", mean=law.mean(), log_prob=law.logpdf, quantile=law.ppf, sample=sample
        )

    return SimpleNamespace(predict=predict, observed=lambda new: new["y"])
"""


@pytest.mark.usefixtures("no_figures")
def test_another_librarys_predictor_is_trained_and_scored_on_each_split(example):
    (example.folder / "outside.py").write_text(OUTSIDE)
    example.edit("splits = 2", "splits = 2\nreference = 'exact'")
    example.add("theirs = { method = 'outside.py:train', sd = [1.0, 2.0] }")
    cells = bq.study(example.path).cells.set_index(["method", "split"])
    for split in range(2):
        train, test = runpy.run_path(example.folder / "data.py")["load"](split).values()
        law = stats.norm(test["x"] + np.mean(train["y"] - train["x"]), 2)
        row = cells.loc["theirs, sd=2.0", split]
        assert row["nll"] == pytest.approx(-law.logpdf(test["y"]).mean())
        assert (row["verdict"], row["matches_reference"]) == ("unchecked", "undecided")
    example.edit("sd = [1.0, 2.0]", "sd = 1.0")
    example.edit("'exact'", "'theirs'")
    with pytest.raises(bq.DataError, match="reference: It needs draws"):
        read_plan(example.path)


@pytest.mark.usefixtures("no_figures")
def test_a_data_set_may_have_a_reference_of_its_own(example):
    example.edit('load"', 'load"\nreference = "exact"')
    cells = bq.study(example.path).cells.set_index("method")
    assert (cells.loc["exact", "mean_error"] == 0).all()
    assert (cells.loc["shifted", "mean_error"] > 1).all()
    assert cells.loc["shifted", "matches_predictions"].notna().all()
