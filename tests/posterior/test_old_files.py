"""Files that earlier releases saved. They are never regenerated: a new format adds its own."""

from pathlib import Path

import numpy as np
import pytest
import xarray
from scipy import stats

import bayesuq as bq
from tests.posterior.example import HELD_OUT, model

FILES = Path(__file__).parent / "files"
NEW = {"x": np.array([-0.5, 2.0])}


def open_file(kind):
    return bq.load(FILES / f"v1-{kind}.nc", model)


def test_a_posterior_opens_whole():
    posterior, raw = open_file("posterior"), xarray.load_datatree(FILES / "v1-posterior.nc")
    a, b, noise = (
        raw["posterior"][name].values.reshape(-1, 1) for name in ("line.a", "line.b", "noise")
    )
    np.testing.assert_array_equal(posterior.draws["line/b"], b[:, 0])
    assert (posterior.method, posterior.diagnostics.verdict) == ("nuts", "bad")
    assert posterior.to_arviz()["sample_stats"]["diverging"].shape == (2, 25)
    expected = stats.norm(a + b * NEW["x"], noise).pdf(1.0).mean(axis=0)
    np.testing.assert_allclose(posterior.predict(NEW).log_prob(np.ones(2)), np.log(expected))


def test_a_comparison_opens_whole():
    comparison = open_file("comparison")
    assert list(comparison.table.index) == ["nuts", "map"]
    for label, posterior in comparison.posteriors.items():
        nll = -posterior.predict(HELD_OUT).log_prob(HELD_OUT["y"]).mean()
        assert comparison.table.loc[label, "nll"] == pytest.approx(nll)


@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
@pytest.mark.parametrize(
    ("kind", "upper"),
    [
        ("conformal", [1.00866, 6.01903]),
        ("recalibrated", [0.95465, 5.86164]),
        ("conformal_bayes", [0.61565, 5.61887]),
        ("jackknife_plus", [0.61028, 5.15249]),
    ],
)
def test_a_calibrated_predictor_gives_the_regions_that_it_gave_when_saved(kind, upper):
    predictor = open_file(kind)
    region = (
        predictor.predict(NEW).region(0.8) if kind == "recalibrated" else predictor.region(NEW, 0.8)
    )
    np.testing.assert_allclose(region.upper, upper, rtol=1e-3)
