"""The command, from a user's files to a user's files."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor

import bayesuq as bq
from bayesuq._cli import main
from bayesuq._commands.inputs import prepare_table
from bayesuq._commands.settings import Modelling, Reading

HOSTILE = ["<b>&_%", "=1+1", "[red]$x^$"]
HIERARCHY = """
import numpyro, numpyro.distributions as dist, jax.numpy as jnp

def model(town, num_towns, price=None):
    mean = numpyro.sample("mean", dist.Normal(12, 3))
    with numpyro.plate("towns", num_towns):
        effect = numpyro.sample("effect", dist.Normal(0, 1))
    numpyro.sample("obs", dist.Normal(mean + effect[town], 0.1), obs=jnp.log(price))
"""


def houses(rows, seed):
    random = np.random.default_rng(seed)
    area, town = random.uniform(4e5, 2e6, rows), random.integers(3, size=rows)
    price = 1e5 + 0.2 * area + 5e4 * town + random.normal(0, 2e4, rows)
    return pd.DataFrame({HOSTILE[0]: area, "Town": np.array(HOSTILE)[town], "Price": price.round()})


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    # The cache is a setting of the whole process; a test of its own runs it in another.
    monkeypatch.setattr("bayesuq._commands.runtime.cache_compilation", lambda: None)
    monkeypatch.chdir(tmp_path)
    houses(500, 0).to_csv("houses.csv", index=False)

    def command(line, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed.err
        return printed.err if status else printed.out + printed.err

    return command


def test_help_needs_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "bayesuq", "compare", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "target" in done.stdout
    assert "typer" in imported
    assert not imported & {"jax", "pandas", "numpy"}


@pytest.mark.long
def test_compare_reports_in_the_targets_units(run, tmp_path):
    printed = run("compare houses.csv --target price --reference laplace --methods map")
    rmse = next(line for line in printed.splitlines() if line.startswith("rmse")).split()[1]
    assert float(rmse.replace(",", "")) == pytest.approx(2e4, rel=0.25)
    assert "normal likelihood" in printed
    assert HOSTILE[0] in printed
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;&amp;_%" in page
    assert "<b>&" not in page


@pytest.mark.long
def test_fit_then_predict_numbers(run):
    printed = run("fit houses.csv --target price --method laplace")
    slope = next(line for line in printed.splitlines() if line.startswith(HOSTILE[0])).split()[1]
    assert float(slope) == pytest.approx(0.2, abs=0.01)
    assert "Town=[red]$x^$" in printed
    assert bq.load("fit.nc").draws["coefficients"].shape[1] == 3

    new = houses(400, 1)
    new.loc[3, HOSTILE[0]] = np.nan
    new.iloc[:, ::-1].to_csv("new.csv", index=False, sep=";", decimal=",")
    assert "line 5" in run("predict fit.nc new.csv", 1)
    assert "conformal" in run("predict fit.nc new.csv --missing drop --level 0.8")
    out = pd.read_csv("predictions.csv")
    assert out.Price_mean.isna().tolist() == [row == 3 for row in range(400)]
    assert set(out.Town) == {"<b>&_%", "'=1+1", "[red]$x^$"}
    np.testing.assert_allclose(out[HOSTILE[0]], new[HOSTILE[0]])
    out, new = out.drop(3), new.drop(3)
    truth = 1e5 + 0.2 * new[HOSTILE[0]] + 5e4 * new.Town.map(HOSTILE.index)
    np.testing.assert_allclose(out.Price_mean, truth, atol=8e3)
    np.testing.assert_allclose(out.Price_sd, 2e4, rtol=0.15)
    # 100 calibration rows and 400 new ones give coverage a standard deviation of 0.045.
    assert new.Price.between(out.Price_lower, out.Price_upper).mean() == pytest.approx(
        0.8, abs=0.14
    )
    assert "credible" in run("predict fit.nc new.csv --missing drop --level 0.999")
    assert "already has" in run("predict fit.nc predictions.csv --missing drop --out again.csv", 1)


@pytest.mark.slow
def test_fit_writes_a_report_in_the_columns_own_units(run, tmp_path):
    assert "--report fit.txt must end in" in run("fit houses.csv --report fit.txt", 1)
    printed = run("fit houses.csv --target price --method laplace --report fit.html")
    slope = next(line for line in printed.splitlines() if line.startswith(HOSTILE[0])).split()[1]
    page = (tmp_path / "fit.html").read_text(encoding="utf-8")
    assert f">{slope}<" in page
    assert "&lt;b&gt;&amp;_%" in page
    assert "<b>&" not in page


AUTOREGRESSION = """
import numpyro, numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

def model(y):
    memory = numpyro.sample("memory", dist.Normal(0, 1))
    def step(last, now):
        return numpyro.sample("obs", dist.Normal(memory * last, 1), obs=now), None
    scan(step, 0.0, y)
"""


def test_a_series_is_split_by_time(tmp_path):
    (tmp_path / "series.py").write_text(AUTOREGRESSION)
    path, y = tmp_path / "series.csv", np.cos(np.arange(20))
    modelling = Modelling(target="y", model=str(tmp_path / "series.py"))
    pd.DataFrame({"t": range(20), "y": y}).to_csv(path, index=False)
    parts = prepare_table(Reading(str(path)), modelling, 0.25, 0.2)[0].parts
    assert {name: part["y"].tolist() for name, part in parts.items()} == {
        "training": y[:15].tolist(),
        "test": y[15:].tolist(),
    }
    path.write_text(path.read_text().replace(str(y[7]), ""))
    with pytest.raises(bq.DataError, match="line 9 lacks a value"):
        prepare_table(Reading(str(path), "drop"), modelling, 0.0, 0.2)


@pytest.mark.long
def test_fit_then_predict_labels(run):
    run("fit houses.csv --target town --method map")
    assert "1 row(s)" in run(f"predict fit.nc {one_row()} --out out.parquet")
    out = pd.read_parquet("out.parquet").iloc[0]
    assert out.Town_predicted == out.Town_set.split(" | ")[0] == HOSTILE[2]
    assert sum(out[f"Town_probability_{label}"] for label in HOSTILE) == pytest.approx(1)


def one_row():
    pd.DataFrame({HOSTILE[0]: [1e6], "Price": [4.2e5]}).to_csv("one.csv", index=False)
    return "one.csv"


@pytest.mark.long
def test_own_model_meets_a_new_group(run, tmp_path):
    (tmp_path / "own.py").write_text(HIERARCHY)
    options = "--method laplace --calibration-fraction 0 --model own.py:model"
    printed = run(f"fit houses.csv --target price {options}")
    assert "that site's units" in printed
    assert "effect[=1+1]" in printed
    run("compare houses.csv --target price --model own.py --reference laplace --methods map")
    assert "Posterior of effect[=1+1]" in (tmp_path / "report.html").read_text("utf-8")
    (tmp_path / "new.csv").write_text("town\n=1+1\nElsewhere\n")
    assert "--model own.py:model" in run("predict fit.nc new.csv", 1)
    assert "'Elsewhere' count as new groups" in run("predict fit.nc new.csv --model own.py:model")
    out, train = pd.read_csv("predictions.csv"), houses(500, 0)
    expected = np.log(train.Price[train.Town == "=1+1"]).mean()
    assert out.Price_as_observed_mean[0] == pytest.approx(expected, abs=0.01)
    # A new town has the prior's variance, its mean's (a third of that) and the noise's.
    np.testing.assert_allclose(out.Price_as_observed_sd, [0.1, np.sqrt(1.34)], rtol=0.1)
    (tmp_path / "own.py").write_text(HIERARCHY.replace("0.1)", "0.2)"))
    assert "not the model" in run("predict fit.nc new.csv --model own.py:model", 1)


@pytest.mark.parametrize(
    ("likelihood", "oracle"),
    [
        ("normal", LinearRegression()),
        ("bernoulli", LogisticRegression()),
        ("poisson", PoissonRegressor(alpha=0)),
        pytest.param("negative-binomial", PoissonRegressor(alpha=0), marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_glm_on_unscaled_data_agrees_with_scikit_learn(likelihood, oracle, run):
    random = np.random.default_rng(2)
    x = random.normal(size=(2000, 2))
    linear = 0.5 + x @ [0.6, -0.3]
    y = {
        "normal": 1e9 + 1e3 * random.normal(linear),
        "bernoulli": random.binomial(1, special.expit(linear)),
        "poisson": random.poisson(np.exp(linear)),
        "negative-binomial": random.negative_binomial(2, 2 / (2 + np.exp(linear))),
    }[likelihood]
    pd.DataFrame({"a": 1e-6 * x[:, 0], "b": 1e7 + x[:, 1], "y": y}).to_csv("t.csv", index=False)
    assert f"{likelihood} likelihood" in run(
        "fit t.csv --target y --method map --calibration-fraction 0"
    )
    run("predict fit.nc t.csv")
    out = pd.read_csv("predictions.csv")
    oracle.fit(x, y)
    if likelihood == "bernoulli":
        found, expected = out.y_probability_1, oracle.predict_proba(x)[:, 1]
    else:
        found, expected = out.y_mean, oracle.predict(x)
    # The negative binomial weighs rows otherwise than its oracle, which is only consistent.
    tolerance = 0.1 if likelihood == "negative-binomial" else 0.01
    assert np.sqrt(np.mean((found - expected) ** 2)) < tolerance * expected.std()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare absent.csv --target y", "no file 'absent.csv'"),
        ("compare . --target y", "directory"),
        ("compare houses.csv", "--target"),
        ("compare houses.csv --target prize", "Did you mean 'Price'"),
        ("compare houses.csv --target price --methods laplas", "Did you mean 'laplace'"),
        ("compare houses.csv --target price --out houses.csv", "overwrite the input"),
        ("compare houses.csv --target price --out other.csv", "must end in .html"),
        ("compare houses.csv --target price --out houses.csv/report.html", "cannot be written"),
        ("compare houses.csv --target price --test-fraction 0.9", "leave some for training"),
        ("fit houses.csv --target price --out .", "is a folder"),
        ("fit houses.csv --target price --encoding runes", "--encoding 'runes'"),
        ("fit houses.csv --target price --model absent.py:model", "no file 'absent.py'"),
        ("fit houses.csv --target price --model broken.py:other", "defines 'model'"),
        ("fit houses.csv --target price --model broken.py:model", "undefined"),
        ("predict houses.csv houses.csv", "not a saved bayesuq file"),
        ("predict fit.nc houses.csv --out ./houses.csv", "overwrite the input"),
    ],
)
def test_mistake_is_one_line(line, message, run, tmp_path):
    (tmp_path / "broken.py").write_text("def model(x, y):\n    undefined\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (error,) = run(line, 1).splitlines()
    assert message in error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("line", ["compare iris --level 90", "compare iris --levle 0.9", "plot"])
def test_misused_option_is_one_line(line, run):
    (error,) = run(line, 2).splitlines()
    assert error.endswith("See --help.")


@pytest.mark.slow
@pytest.mark.parametrize("line", ["diabetes", "breast_cancer", "iris --model mlp"])
def test_defaults_run_on_bundled_data(line, run, tmp_path):
    printed = run(f"compare {line}")
    verdicts = next(line for line in printed.splitlines() if line.startswith("verdict")).split()
    assert "failed" not in verdicts
    assert (tmp_path / "report.html").stat().st_size > 10_000


def test_study_checks_without_writing(run, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text('methods = ["map"]\n[datasets."houses.csv"]\ntarget = "price"\n')
    assert "0 saved, 1 to run" in run("study study.toml --check")
    assert not (tmp_path / "study").exists()
    assert "give one" in run("study study.toml --workers 2 --scheduler 127.0.0.1:1", status=2)
    study.write_text('methods = ["mpa"]\ndatasets = ["iris"]\n')
    assert "methods.mpa: There is no method" in run("study study.toml", status=1)
