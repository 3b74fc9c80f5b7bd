"""Chains in mirror images disagree on parameters, and agree on predictions."""

from dataclasses import dataclass

import jax.numpy as jnp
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


def network(x, y=None):
    shapes = {"w": (x.shape[1], 20), "b": (20,), "v": (20,), "c": ()}
    w, b, v, c = (numpyro.sample(n, dist.Normal().expand(shape)) for n, shape in shapes.items())
    noise = numpyro.sample("noise", dist.HalfNormal(0.5))
    numpyro.sample("obs", dist.Normal(jnp.tanh(x @ w + b) @ v + c, noise), obs=y)


@pytest.mark.slow
def test_a_small_network_gets_a_reference_that_decides_every_method(tmp_path):
    random = np.random.default_rng(0)
    x = np.append(random.uniform(0.6, 2, 80) * random.choice([-1, 1], 80), np.linspace(-2, 2, 100))
    y = np.sin(2 * x) + 0.1 * random.normal(size=180)
    train, test = ({"x": x[rows, None], "y": y[rows]} for rows in (np.s_[:80], np.s_[80:]))
    result = bq.compare(network, train, test, ["map", "deep_ensemble", "prior"])
    assert result.table["prediction_verdict"]["mclmc"] == "ok"
    assert set(result.table["matches_predictions"].drop("mclmc")) <= {"yes", "no"}
    assert result.table["matches_predictions"]["prior"] == "no"
    result.save_report(tmp_path / "report.html")
    assert "with nuts" not in (tmp_path / "report.html").read_text()
    assert "cannot be relied on" not in " ".join(result.findings)
