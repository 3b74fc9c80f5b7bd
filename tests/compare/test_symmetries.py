"""Chains in mirror images disagree on parameters, and agree on predictions."""

from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq

DATA = {"y": 4 + np.random.default_rng(0).normal(size=20)}
pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")


def squared(y=None):
    numpyro.sample("obs", dist.Normal(numpyro.sample("root", dist.Normal(0, 5)) ** 2), obs=y)


@dataclass(frozen=True)
class Around(bq.Method):
    centres: tuple

    def run(self, problem, key):
        noise = np.random.default_rng(key).normal(0, 0.05, (len(self.centres), 500, 1))
        return bq.Approximation(np.reshape(self.centres, (-1, 1, 1)) + noise, markov=True)


@pytest.mark.parametrize(
    ("centres", "verdict", "words"),
    [((2, -2), "ok", ["yes", "no"]), ((2, -2.1), "bad", ["undecided", "no"])],
)
def test_predictions_are_decided_where_parameters_cannot_be(centres, verdict, words, tmp_path):
    methods = {"near": Around((2, 2)), "far": Around((3, 3)), "mirrored": Around(centres)}
    result = bq.compare(squared, DATA, {"y": DATA["y"] + 0.1}, methods, reference="mirrored")
    assert result.table.loc[["near", "far"], "matches_predictions"].tolist() == words
    assert set(result.table["matches_reference"]) == {"", "undecided"}
    result.posteriors["mirrored"].save(tmp_path / "fit.nc")
    diagnostics = bq.load(tmp_path / "fit.nc").diagnostics
    assert (diagnostics.verdict, diagnostics.prediction_verdict) == ("bad", verdict)
