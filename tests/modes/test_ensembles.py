import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq
from benchmarks.posteriors import against_reference, load
from tests.modes import toys

TEXTBOOK = {"reparameterize": False, "marginalize": False}
THOUSAND = bq.SampleThenOptimize(num_members=1000)


def assert_follows(draws, mean, covariance):
    """Within 10% in every sd, and 4.5 standard errors of 1,000 draws otherwise."""
    assert draws.std(axis=0) == pytest.approx(np.sqrt(np.diag(covariance)), rel=0.1)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    assert white.mean(axis=1) == pytest.approx(0, abs=0.15)
    assert np.cov(white) == pytest.approx(np.eye(len(mean)), abs=0.2)


@pytest.mark.parametrize("prior", [100.0, 0.03])
def test_sample_then_optimize_is_exact_under_weak_and_strong_priors(prior):
    data = toys.known_noise_data(prior)
    posterior = bq.fit(toys.known_noise, data, THOUSAND)
    assert_follows(posterior.draws["beta"], *toys.exact_posterior(data))
    assert posterior.diagnostics.verdict == "unchecked"


@pytest.mark.slow
def test_weights_masks_factors_and_correlated_priors_are_respected():
    data, shape = toys.regression_data(), 0.01 * np.array([[1, 0.8, 0], [0.8, 1, 0], [0, 0, 2]])
    keep, weights = np.arange(toys.ROWS) % 2 == 0, np.linspace(0.1, 3, toys.ROWS)

    def model(x, keep, y=None):
        beta = numpyro.sample("beta", dist.MultivariateNormal(jnp.zeros(3), shape))
        numpyro.factor("pull", 20 * beta[2])
        with numpyro.plate("rows", len(x)):
            numpyro.sample("obs", dist.Normal(x @ beta, 0.5).mask(keep), obs=y)

    posterior = bq.fit(model, {**data, "keep": keep}, THOUSAND, weights=weights)
    weighted = data["x"].T * weights * keep / 0.25
    covariance = np.linalg.inv(weighted @ data["x"] + np.linalg.inv(shape))
    assert_follows(
        posterior.draws["beta"], covariance @ (weighted @ data["y"] + [0, 0, 20]), covariance
    )


def test_learnt_noise_is_neither_inflated_nor_too_sure():
    data = toys.regression_data()
    sigma = bq.fit(toys.learnt_noise, data, THOUSAND).draws["sigma"]
    squares = np.linalg.lstsq(data["x"], data["y"])[1][0]
    # The priors are all but flat, so that the variance is inverse gamma.
    exact = np.sqrt(
        stats.invgamma((toys.ROWS - 4) / 2, scale=squares / 2).rvs(10**5, random_state=0)
    )
    assert abs(sigma.mean() - exact.mean()) < 0.5 * exact.std()
    assert sigma.std() == pytest.approx(exact.std(), rel=0.15)


@pytest.mark.long
def test_counts_get_the_conjugate_spread():
    def model(y=None):
        rate = numpyro.sample("rate", dist.Gamma(200.0, 40.0))
        numpyro.sample("obs", dist.Poisson(rate).expand([100]), obs=y)

    # A sample with just the Poisson's spread, since random weights follow the sample's own.
    y = stats.poisson.ppf((np.arange(100) + 0.5) / 100, 5).astype(int)
    rate, exact = (
        bq.fit(model, {"y": y}, THOUSAND).draws["rate"],
        stats.gamma(200 + y.sum(), scale=1 / 140),
    )
    assert abs(rate.mean() - exact.mean()) < 0.15 * exact.std()
    assert rate.std() == pytest.approx(exact.std(), rel=0.1)


@pytest.mark.slow
def test_without_data_the_members_are_prior_draws():
    def model():
        numpyro.sample("tilted", dist.Beta(2.0, 5.0))
        numpyro.sample("shifted", dist.StudentT(4.0, 1.0, 2.0))

    draws = bq.fit(model, {}, THOUSAND).draws
    assert stats.kstest(draws["tilted"], stats.beta(2, 5).cdf).pvalue > 1e-3
    assert stats.kstest(draws["shifted"], stats.t(4, 1, 2).cdf).pvalue > 1e-3


@pytest.mark.slow
def test_a_flat_prior_works_without_its_anchor(shared_data):
    posterior = bq.fit(*load("kidiq"), THOUSAND)
    errors, ratios = against_reference("kidiq", posterior.draws)
    assert errors.max() < 0.25
    assert np.abs(ratios - 1).max() < 0.1
    assert "['beta']" in posterior.diagnostics.notes[0]


def test_a_collapsing_hierarchy_is_bad():
    method = bq.SampleThenOptimize(num_members=30, **TEXTBOOK)
    toys.fit_bad("did not converge", toys.funnel, toys.FUNNEL_DATA, method)


@pytest.mark.slow
def test_an_inflated_hierarchy_is_bad(shared_data):
    toys.fit_bad("one side", *load("radon"), bq.SampleThenOptimize(**TEXTBOOK))


@pytest.mark.parametrize(
    "method", [bq.DeepEnsemble(), bq.SampleThenOptimize(num_members=10, perturb=False)]
)
def test_members_that_only_start_apart_collapse(method):
    toys.fit_bad("members collapsed", toys.known_noise, toys.known_noise_data(), method)


def test_each_bootstrap_member_is_the_estimate_on_its_own_resample():
    data = toys.known_noise_data(prior=0.2)
    for prior in (False, True):
        posterior = bq.fit(toys.known_noise, data, bq.Bootstrap(num_members=40, prior=prior))
        counts = posterior.info["row_counts"]
        assert (counts.sum(axis=1) == toys.ROWS).all()
        assumed = data if prior else {**data, "prior": np.full(3, np.inf)}
        expected = [toys.exact_posterior(assumed, row)[0] for row in counts]
        assert posterior.draws["beta"] == pytest.approx(np.array(expected), abs=1e-6)


def test_the_bayesian_bootstrap_has_the_sandwich_covariance():
    data = toys.known_noise_data()
    posterior = bq.fit(toys.known_noise, data, bq.Bootstrap(num_members=1000, bayesian=True))
    projection = np.linalg.pinv(data["x"])
    residuals = data["y"] - data["x"] @ projection @ data["y"]
    sandwich = np.sqrt(projection**2 @ residuals**2)
    assert posterior.draws["beta"].std(axis=0) == pytest.approx(sandwich, rel=0.12)
    assert "row_counts" not in posterior.info


def test_the_bootstrap_needs_rows():
    with pytest.raises(bq.UnsupportedModelError, match="bootstrap"):
        bq.fit(toys.gamma, {}, "bootstrap")


def test_the_plain_recipe_keeps_the_prior_where_the_data_say_nothing():
    data = toys.known_noise_data()
    data["x"][:, 2] = 3 * data["x"][:, 0]
    method = bq.SampleThenOptimize(num_members=1000, perturb=False)
    draws = toys.fit_bad("collapsed", toys.known_noise, data, method).draws["beta"]
    assert stats.kstest(draws @ [3, 0, -1] / 10**0.5, "norm").pvalue > 1e-3
    assert (draws @ data["x"].T).std(axis=0).max() < 1e-4


def test_members_keep_the_modes_that_their_draws_lead_to():
    def model(y=None):
        value = numpyro.sample("value", dist.Normal(0, 3))
        numpyro.sample("obs", dist.Normal(value**2, 0.1), obs=y)

    draws = bq.fit(model, {"y": np.array([4.0])}, THOUSAND).draws["value"]
    assert (draws > 0).mean() == pytest.approx(0.5, abs=0.08)
    assert np.abs(draws).std() == pytest.approx(0.1 / 4, rel=0.1)
