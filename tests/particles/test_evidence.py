"""`posterior.evidence()` against closed forms and quadrature."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers

import bayesuq as bq
from bayesuq._methods.particles.integral import annealed
from bayesuq._methods.problem import bound_model
from tests.particles.exact import CASES

QUICK = [("regression", "nuts"), ("regression", "laplace"), ("gaps", "laplace")]
SLOW = [(case, method) for case in CASES for method in ("nuts", "smc")]
SLOW += [("hierarchy", "nested_laplace"), ("regression", "pathfinder"), ("regression", "mclmc")]


@pytest.mark.parametrize(
    ("case", "method"),
    QUICK + [pytest.param(*each, marks=pytest.mark.slow) for each in SLOW if each not in QUICK],
)
def test_known_evidences(case, method):
    model, data, exact = CASES[case]
    found = bq.fit(model, data, method).evidence()
    assert found.reliable
    assert abs(found.log_evidence - exact) < min(0.1, 4 * found.se + 0.002)


@pytest.mark.long
def test_the_standard_error_is_the_spread_over_seeds():
    model, data, exact = CASES["regression"]
    found = [bq.fit(model, data, seed=seed).evidence() for seed in range(10)]
    scores = np.array([(each.log_evidence - exact) / each.se for each in found])
    assert 0.4 < np.sqrt(np.mean(scores**2)) < 2


def test_annealing_mends_draws_that_are_far_off():
    model, data, exact = CASES["regression"]
    random = np.random.default_rng(0)
    found = annealed(
        bound_model(bq.Problem(model, data)), random.normal(size=(500, 3)), 1000, random
    )
    assert abs(found.value - exact) < 4 * found.se < 0.3


@pytest.mark.filterwarnings("ignore:Do not trust this nuts fit")
def test_a_bad_fit_is_not_reliable():
    posterior = bq.fit(*CASES["regression"][:2], bq.NUTS(num_draws=50))
    with pytest.warns(bq.InferenceWarning, match="The fit is bad"):
        assert not posterior.evidence().reliable


@pytest.mark.parametrize("kind", ["flat", "masked", "scaled"])
def test_improper_priors_are_refused(kind):
    def model():
        priors = {"flat": dist.ImproperUniform(dist.constraints.real, (), ())}
        priors["masked"] = dist.Normal().mask(False)
        with handlers.scale(scale=0.5 if kind == "scaled" else 1.0):
            mean = numpyro.sample("mean", priors.get(kind, dist.Normal()))
        numpyro.sample("obs", dist.Normal(mean), obs=1.0)

    with pytest.raises(bq.UnsupportedModelError, match="prior of 'mean' is improper"):
        bq.fit(model, {}, "auto").evidence()


@pytest.mark.parametrize("method", ["prior", "map", bq.NUTS(temperature=2.0)], ids=str)
def test_draws_that_are_not_the_posteriors_are_refused(method):
    with pytest.raises(bq.UnsupportedModelError, match="Fit with smc"):
        bq.fit(*CASES["regression"][:2], method).evidence()
