"""Hierarchies, series, discrete latents and networks that a release saved still open whole."""

import json
from pathlib import Path

import numpy as np
import pytest

import bayesuq as bq
from tests.posterior.stored_models import MODELS, QUESTIONS

FILES = Path(__file__).parent / "files"
RECORDED = json.loads((FILES / "v1-answers.json").read_text())


def assert_whole(posterior, recorded):
    assert posterior.method == recorded["method"]
    assert posterior.diagnostics.verdict == recorded["verdict"]
    assert set(posterior.draws) == set(recorded["draws"])
    for site, expected in recorded["draws"].items():
        draws = posterior.draws[site]
        assert list(draws.shape) == expected["shape"]
        np.testing.assert_allclose(draws.mean(axis=0, dtype=float), expected["mean"], rtol=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_without_its_model_a_file_gives_its_draws_and_verdict(name):
    assert_whole(bq.load(FILES / f"v1-{name}.nc"), RECORDED[name])


def test_labels_need_no_model():
    effect = bq.load(FILES / "v1-hierarchy.nc").to_arviz()["posterior"]["effect"]
    assert list(effect["towns"].values) == ["Bath", "Leeds", "York", "Åre"]


@pytest.mark.parametrize("name", MODELS)
def test_with_its_model_a_file_answers_as_the_release_did(name):
    posterior = bq.load(FILES / f"v1-{name}.nc", MODELS[name]())
    assert_whole(posterior, RECORDED[name])
    count = len(next(iter(posterior.draws.values())))
    for question, (ask, is_drawn) in QUESTIONS[name].items():
        predictive, expected = ask(posterior), RECORDED[name]["answers"][question]
        region = predictive.region(0.8)
        if "probs" in expected:
            np.testing.assert_allclose(predictive.probs, expected["probs"], atol=1e-4)
            np.testing.assert_array_equal(region.mask, expected["mask"])
            continue
        # Four standard errors of the difference between two means of that many draws.
        tolerance = 4 * np.sqrt(2 / count) if is_drawn else 1e-3
        found = {"mean": predictive.mean, "std": predictive.std}
        for what, value in {**found, "lower": region.lower, "upper": region.upper}.items():
            error = abs(value - expected[what]) / expected["std"]
            # A normal's 10% quantile has 1.7 times the standard error of its mean.
            assert error.max() < tolerance * (1 if what in found else 1.7), (question, what)
