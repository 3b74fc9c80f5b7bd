"""The four approximations that correct themselves on a centred hierarchy, against quadrature."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special

import bayesuq as bq
from bayesuq._methods.optimising.anchored import anchored_optima
from bayesuq._methods.problem import bound_model
from bayesuq._seeds import derive_key
from tests.rewriting import models
from tests.rewriting.test_fits import WEAK, assert_moments

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
METHODS = ["laplace", "full_rank", "pathfinder", "sample_then_optimize"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_skewed_scales_are_corrected(method):
    for data in WEAK, models.DATA:
        posterior = bq.fit(models.intercepts, data, method)
        assert_moments(posterior, models.exact_intercepts(data)[0])
        assert posterior.info["rewrites"] == "integrated out, reweighted"


@pytest.mark.long
def test_a_table_says_what_ran_and_mean_field_keeps_its_family(tmp_path):
    textbook = bq.SampleThenOptimize(num_members=20, reparameterize=False, marginalize=False)
    methods = {"laplace": "laplace", "plain": textbook, "family": bq.MeanField(marginalize=True)}
    bq.compare(models.intercepts, WEAK, None, methods, reference=None).save(tmp_path / "all.nc")
    result = bq.load(tmp_path / "all.nc", models.intercepts)
    assert result.table["rewrites"].tolist() == ["integrated out, reweighted", "", "integrated out"]
    assert "(integrated out, reweighted)" in " ".join(result.findings)


def test_anchored_optima_are_exact_for_a_gaussian():
    covariance = np.array([[400, -1.9], [-1.9, 0.01]])

    def model():
        numpyro.sample("x", dist.MultivariateNormal(np.array([50.0, 1]), covariance))

    draws = anchored_optima(bound_model(bq.Problem(model, {})), derive_key(0), 4000, None).positions
    np.testing.assert_allclose(np.cov(draws[0].T), covariance, rtol=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_effects_that_are_not_gaussian_are_integrated_out_by_laplace(method):
    def counts(y):
        sd = numpyro.sample("sd", dist.HalfNormal(1))
        a = numpyro.sample("a", dist.Normal(0, sd).expand([len(y)]))
        numpyro.sample("obs", dist.Binomial(10, logits=a), obs=y)

    y = np.random.default_rng(0).binomial(10, special.expit(np.linspace(-0.8, 0.8, 30)))
    sd, (z, weights) = np.linspace(0.002, 2, 500), np.polynomial.hermite_e.hermegauss(40)
    a = sd[:, None, None] * z
    each = weights * np.exp(y[:, None] * a - 10 * np.logaddexp(0, a))
    shares = special.softmax(np.log(each.sum(axis=2)).sum(axis=1) - sd**2 / 2)
    first, second = (shares @ ((each * a**k).sum(axis=2) / each.sum(axis=2)) for k in (1, 2))
    moments = {
        "sd": (shares @ sd, np.sqrt(shares @ (sd - shares @ sd) ** 2)),
        "a": (first, np.sqrt(second - first**2)),
    }
    assert_moments(bq.fit(counts, {"y": y}, method), moments, 0.3, 0.3)
