"""`auto` stops at the cheapest method that earns "ok", and says what it did."""

import numpy as np
import pytest
from scipy import stats

import bayesuq as bq
from benchmarks.posteriors import REFERENCES, against_reference, load
from tests.modes.multimodal import CASES
from tests.modes.test_missed_mass import is_right
from tests.modes.toys import exact_posterior, known_noise, known_noise_data, learnt_noise


def test_a_gaussian_posterior_needs_only_laplace():
    data = known_noise_data()
    posterior, (mean, covariance) = bq.fit(known_noise, data, "auto"), exact_posterior(data)
    assert (posterior.diagnostics.verdict, posterior.info["method"]) == ("ok", "laplace")
    assert "from laplace" in posterior.diagnostics.notes[0]
    names = [check.name for check in posterior.diagnostics.checks]
    assert names.count("pareto_k") == names.count("missed_mass") == 1
    white = np.linalg.solve(np.linalg.cholesky(covariance), (posterior.draws["beta"] - mean).T)
    assert np.abs(white.mean(axis=1)).max() < 4 / np.sqrt(2000)
    assert np.abs(np.cov(white) - np.eye(3)).max() < 4 * np.sqrt(2 / 2000)


def test_the_noise_is_corrected_where_the_mode_has_it_too_low():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(200, 8)), random.normal(size=200)
    posterior = bq.fit(learnt_noise, {"x": x, "y": y}, "auto")
    assert (posterior.diagnostics.verdict, posterior.info["method"]) == ("ok", "laplace")
    # Under priors this flat the variance is inverse gamma. The mode is 0.5 sd too low.
    exact = stats.invgamma((200 - 8 - 1) / 2, scale=np.linalg.lstsq(x, y)[1][0] / 2)
    variances = posterior.draws["sigma"] ** 2
    assert abs(variances.mean() - exact.mean()) < 0.15 * exact.std()
    assert variances.std() == pytest.approx(exact.std(), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["squared", "periodic", "needle"])
def test_several_modes_are_weighed(case):
    model, data, truth = CASES[case]
    posterior = bq.fit(model, data, "auto")
    assert posterior.diagnostics.verdict == "ok"
    assert is_right(posterior, *truth)


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCES)
def test_the_reference_posteriors_are_right(name, shared_data):
    posterior = bq.fit(*load(name), "auto")
    errors, ratios = against_reference(name, posterior.draws)
    assert posterior.diagnostics.verdict == "ok"
    assert errors.max() < 0.2
    assert np.abs(np.log(ratios)).max() < np.log(1.15)
    assert (posterior.info["method"] == "nuts") == (name in ("eight_schools", "gp_pois_regr"))
