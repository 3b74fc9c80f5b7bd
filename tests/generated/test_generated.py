"""A few of the random models of `python -m benchmarks.generated`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.generated import __main__ as command
from benchmarks.generated.quadrature import integrate
from benchmarks.generated.report import judge, write_report
from benchmarks.generated.trials import draw_model, plan, run_trial


def test_quadrature_finds_two_narrow_modes_and_a_skewed_scale():
    def conditional(a, b):
        modes = np.logaddexp(*(stats.norm.logpdf(a, centre, 0.02) for centre in (-1, 2)))
        return modes + 7 * np.log(b) - 2 * b, {"a": (a, 0.0), "b": (b, 0.0), "sum": (a + b, 4.0)}

    found = integrate(conditional, (stats.norm(), stats.gamma(3)), (64, 64))
    shrink = 1 / (1 + 0.02**2)
    centres = np.array([-1, 2])
    weights = stats.norm.pdf(centres, 0, shrink**-0.5)
    mean = np.average(shrink * centres, weights=weights)
    variance = np.average((shrink * centres - mean) ** 2, weights=weights) + 0.02**2 * shrink
    np.testing.assert_allclose(found["a"], (mean, variance**0.5), rtol=1e-3)
    np.testing.assert_allclose(found["b"], (10 / 3, 10**0.5 / 3), rtol=1e-3)
    np.testing.assert_allclose(found["sum"].sd, (variance + 10 / 9 + 4) ** 0.5, rtol=1e-3)


def test_each_kind_of_fault_is_counted(tmp_path):
    right = {"structure": "line", "method": "nuts", "verdict": "ok", "respelt": False}
    right |= {"mean_error": 0.0, "sd_factor": 1.0, "new_mean_error": 0.0, "new_sd_factor": 1.0}
    changes = [
        {"model": 0, "sd_factor": np.nan},
        {"model": 1, "new_mean_error": 0.6},
        {"model": 2, "verdict": "bad"},
        {"model": 3, "batch_gap": 0.01},
        {"model": 3, "respelt": True, "spelling_gap": 0.6},
    ]
    fits = pd.DataFrame([right | {"batch_gap": 0.0} | change for change in changes])
    counts = judge(fits)[["false_ok", "false_alarm", "batch_matters", "spelling_matters"]].sum()
    assert counts.tolist() == [2, 1, 1, 1]
    write_report(fits, tmp_path, 0)
    assert "2 of 4: 50.0%" in (tmp_path / "README.md").read_text()


def test_changed_code_is_measured_on_other_models(tmp_path, monkeypatch):
    tried, code = [], {"HEAD:bayesuq": "00000a1"}

    def trial(number, method, both_spellings, seed):
        tried.append(draw_model(number, seed)[1].data["y"])
        record = {"model": number, "structure": "", "method": method, "respelt": False}
        return [record | {"verdict": "bad", "mean_error": 1.0, "sd_factor": 1.0}]

    monkeypatch.setattr(command, "git", lambda *words: code.get(words[-1], ""))
    monkeypatch.setattr(command, "FOLDER", tmp_path)
    monkeypatch.setattr(command, "model_numbers", lambda most: [100])
    monkeypatch.setattr(command, "run_trial", trial)
    for code["HEAD:bayesuq"] in ("00000a1", "00000a1", "00000b2"):
        command.measure_blind()
    assert len(tried) == 4  # Each model meets its own method, and auto.
    assert not np.array_equal(tried[0], tried[2])
    assert pd.read_csv(tmp_path / "fits.csv")["seed"].tolist() == [0xB2] * 2


def assert_properties(trials):
    fits = judge(pd.DataFrame([record for trial in trials for record in trial]))
    faults = fits[["false_ok", "batch_matters", "spelling_matters", "refused"]].any(axis=1)
    assert not faults.any(), fits[faults].T
    return fits


@pytest.mark.slow
def test_laplace_is_ok_only_where_it_is_right_on_a_link_with_two_modes():
    fits = assert_properties(run_trial(n, "laplace", n < 1507) for n in range(1506, 1516))
    assert fits["wrong"].any()


@pytest.mark.slow
@pytest.mark.parametrize("structure", [4, 8, 9, 18])
def test_the_properties_hold(structure):
    numbers = 100 * structure + np.arange(3)
    assert assert_properties(run_trial(n, *plan(n)) for n in numbers.tolist())["ok"].any()
