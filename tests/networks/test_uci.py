"""The UCI benchmark's bookkeeping."""

import pandas as pd
import pytest

from benchmarks import uci


def test_a_stopped_run_resumes_without_repeating_or_skipping(tmp_path, monkeypatch):
    seeds = []

    def score(method, train, test, seed):
        seeds.append(seed)
        if len(seeds) == 4:
            raise KeyboardInterrupt
        return {"rmse": seed}

    monkeypatch.setattr(uci, "uci_split", lambda folder, split: ({}, {}))
    monkeypatch.setattr(uci, "score", score)
    path = tmp_path / "uci.csv"
    with pytest.raises(KeyboardInterrupt):
        uci.run(path, ["mclmc"], ["yacht", "power"], 7)
    uci.run(path, ["mclmc"], ["yacht", "power"], 7)
    splits = pd.read_csv(path).groupby("dataset")["split"].agg(list).to_dict()
    assert splits == {"yacht": list(range(7)), "power": list(range(5))}
    assert len(seeds) == 13
