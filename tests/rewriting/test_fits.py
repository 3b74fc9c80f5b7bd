"""Centred models, fitted at the defaults, against quadrature and against each other."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from bayesuq._runtime.programs import reused_compilation
from benchmarks import hierarchies
from tests.rewriting import models

slow = pytest.mark.slow
# Almost no spread between groups, so that the funnel's neck holds much of the mass.
WEAK = {**models.DATA, "y": np.random.default_rng(5).normal(size=40)}


def assert_moments(posterior, moments, mean_error=0.15, sd_error=0.12):
    assert posterior.diagnostics.verdict == "ok", posterior.diagnostics.reasons
    for name, (mean, sd) in moments.items():
        draws = posterior.draws[name]
        assert (np.abs(draws.mean(axis=0) - mean) <= mean_error * sd + 1e-12).all(), name
        np.testing.assert_allclose(draws.std(axis=0), sd, sd_error, 1e-12, err_msg=name)


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "note"),
    [
        (bq.NUTS(), "integrated out"),
        pytest.param(bq.NUTS(marginalize=False), "was centred", marks=slow),
        (bq.NestedLaplace(), "Laplace's method"),
        pytest.param(bq.HMC(), "integrated out", marks=slow),
        pytest.param(bq.MCLMC(), "integrated out", marks=slow),
        pytest.param(bq.MCLMC(marginalize=False), "was centred", marks=slow),
    ],
)
def test_a_centred_hierarchy_matches_quadrature_with_weak_and_strong_groups(method, note):
    for data in WEAK, models.DATA:
        with reused_compilation() as reused:
            posterior = bq.fit(models.intercepts, data, method)
        moments, log_evidence = models.exact_intercepts(data)
        assert_moments(posterior, moments)
        assert note in " ".join(posterior.diagnostics.notes)
        if method.name == "nested_laplace":
            np.testing.assert_allclose(posterior.info["log_evidence"], log_evidence, atol=0.05)
    if method == bq.NestedLaplace():
        assert all(reused.found_ready.values())


@slow
@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
def test_both_switches_off_samples_the_model_as_written():
    plain = bq.NUTS(reparameterize=False, marginalize=False)
    notes = " ".join(bq.fit(models.intercepts, models.DATA, plain).diagnostics.notes)
    assert "centre" not in notes
    assert "integrated" not in notes


@slow
@pytest.mark.parametrize("method", ["nuts", "nested_laplace"])
def test_weights_are_repeats_and_zero_leaves_a_row_out(method):
    weights = np.where(models.GROUP == 5, 0, 1 + np.arange(40) % 2)
    repeated = {name: np.repeat(column, weights) for name, column in models.DATA.items()}
    posterior = bq.fit(models.intercepts, models.DATA, method, weights=weights)
    assert_moments(posterior, models.exact_intercepts(repeated)[0])


def test_a_switch_must_be_a_bool():
    with pytest.raises(bq.DataError, match="reparameterize must be True or False"):
        bq.NUTS(reparameterize="no")


@slow
@pytest.mark.parametrize("model", [models.correlated, models.walk, models.autoregression])
def test_integrating_out_and_centring_agree(model):
    integrated = bq.fit(model, models.DATA, bq.NUTS(reparameterize=False))
    assert "integrated out" in " ".join(integrated.diagnostics.notes)
    moments = {name: (v.mean(axis=0), v.std(axis=0)) for name, v in integrated.draws.items()}
    assert_moments(bq.fit(model, models.DATA, bq.NUTS(marginalize=False)), moments, 0.2, 0.2)


@slow
def test_a_centred_horseshoe_matches_quadrature():
    def model(y):
        overall = numpyro.sample("overall", dist.HalfCauchy(0.5))
        local = numpyro.sample("local", dist.HalfCauchy(1).expand([len(y)]))
        numpyro.sample(
            "obs", dist.Normal(numpyro.sample("beta", dist.Normal(0, overall * local)), 1), obs=y
        )

    y = np.array([0.2, -0.7, 6.0, 1.1, -3.0, 0.0])
    cauchy = np.tan(np.pi / 2 * (np.arange(600) + 0.5) / 600)
    variance = (0.5 * cauchy[:, None, None] * cauchy[:, None]) ** 2
    each = np.exp(-(y**2) / (2 + 2 * variance)) / np.sqrt(1 + variance)
    weights = each / each.sum(axis=1, keepdims=True) * each.mean(axis=1).prod(axis=1)[:, None, None]
    weights, share = weights / weights.sum(axis=(0, 1)), variance / (1 + variance)
    mean = (weights * share * y).sum(axis=(0, 1))
    sd = np.sqrt((weights * (share + (share * y - mean) ** 2)).sum(axis=(0, 1)))
    assert_moments(bq.fit(model, {"y": y}, bq.NUTS(marginalize=False)), {"beta": (mean, sd)})


@slow
@pytest.mark.parametrize("name", hierarchies.HIERARCHIES)
def test_the_five_hierarchies_are_ok_at_the_defaults(name, shared_data):
    diagnostics = bq.fit(*hierarchies.load(name)).diagnostics
    assert diagnostics.verdict == "ok", diagnostics.reasons


def test_nested_laplace_needs_gaussian_effects():
    def model(y):
        numpyro.sample("obs", dist.Normal(0, models.scale()), obs=y)

    with pytest.raises(bq.UnsupportedModelError, match="no effects with a Gaussian prior"):
        bq.fit(model, {"y": models.Y}, "nested_laplace")
