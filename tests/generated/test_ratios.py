"""The benchmarks' ratios to other samplers."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.ratios import against_best_peer


def test_a_ratio_is_to_the_best_right_run_of_any_peer():
    rows = [
        ("a", "bayesuq", "", 80, 0.1),
        ("a", "numpyro", "default", 1, 0.1),
        ("a", "numpyro", "tuned", 10, 0.1),
        ("a", "nutpie", "", 1000, 0.3),
        ("b", "bayesuq", "", 30, 0.1),
        ("b", "numpyro", "default", 5, 0.1),
        ("b", "nutpie", "", 60, 0.1),
    ]
    runs = pd.DataFrame(rows, columns=["model", "contestant", "settings", "ess", "mean_error"])
    runs = runs.assign(call="compiled", cpu_seconds=1.0, sd_factor=1.0)
    table, left_out = against_best_peer(runs)
    assert table["ratio"].tolist() == pytest.approx([8, 0.5, 2])
    assert table["best"].tolist()[:2] == ["numpyro", "nutpie"]
    assert left_out["contestant"].tolist() == ["nutpie"]
    runs.loc[4, "sd_factor"] = np.nan
    assert np.isnan(next(against_best_peer(runs)).loc["geometric mean", "ratio"])
