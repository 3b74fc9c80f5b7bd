"""Maps under nested_laplace: the coloured Hessian, the proposals, and whole fits."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import linalg, special, stats

import bayesuq as bq
from bayesuq._conditioning.colouring import Colouring
from bayesuq._methods.particles.proposals import Bent, Proposal, StudentT, Trial
from bayesuq._methods.particles.ridges import ridges
from bayesuq._seeds import derive_key

LINE = np.eye(8, k=1) + np.eye(8, k=-1)
GRID = np.kron(LINE, np.eye(8)) + np.kron(np.eye(8), LINE)
LAPLACIAN = np.diag(GRID.sum(axis=1)) - GRID


@pytest.mark.parametrize("level", [0, 100])
def test_a_few_products_give_the_dense_factorisation(level):
    random = np.random.default_rng(level)
    design = np.hstack([np.eye(64), np.eye(64), random.normal(size=(64, 2))])

    def precision():
        prior = linalg.block_diag(random.gamma(2) * LAPLACIAN + random.gamma(2) * level, np.eye(66))
        return prior + design.T * random.gamma(2, size=64) @ design

    seen, other = precision(), precision()
    colouring = Colouring.of(lambda rows: -rows @ seen, [64, 64, 2])
    assert len(colouring.pattern.directions) < 16
    factor = colouring.factorise(-colouring.pattern.directions @ other, 0)
    root, vector = factor.correlate(np.eye(130)), random.normal(size=130)
    assert factor.half_log_determinant == pytest.approx(np.linalg.slogdet(other)[1] / 2)
    np.testing.assert_allclose(other @ factor.solve(vector), vector, atol=1e-8)
    np.testing.assert_allclose(root.T @ root @ other, np.eye(130), atol=1e-8)


def test_a_dense_hessian_has_no_colouring():
    root = np.random.default_rng(0).normal(size=(300, 300))
    assert Colouring.of(lambda rows: rows @ root @ root.T, [300]) is None


def test_a_bent_proposal_integrates_a_density_with_long_tails():
    def log_p(points):  # the logs of two half-normal scales
        return (stats.halfnorm.logpdf(np.exp(points)) + points).sum(axis=1)

    first = StudentT(np.zeros(2), np.eye(2) / 2)
    points = first.draw(600, derive_key(0))
    proposal = Bent.fitted(
        [Trial(Proposal(first, None), points, log_p(points))], 0.85, derive_key(1)
    )
    points = proposal.draw(4000, derive_key(2))
    weights = np.exp(
        Trial(Proposal(proposal, None), points, log_p(points.clip(max=20))).log_weights
    )
    assert weights.std() < 1
    assert weights.mean() == pytest.approx(1, abs=4 * weights.std() / np.sqrt(4000))


@pytest.mark.long
def test_a_map_under_a_normal_likelihood_has_its_closed_form():
    def model(adjacency, y=None):
        sd = numpyro.sample("sd", dist.HalfNormal())
        field = numpyro.sample("field", dist.CAR(0.0, 0.9, sd**-2, adjacency))
        numpyro.sample("obs", dist.Normal(field, 0.5), obs=y)

    y, sds = np.random.default_rng(0).normal(size=64), np.linspace(0.005, 5, 1000)
    unit = np.linalg.inv(LAPLACIAN + 0.1 * GRID)
    heights = [stats.multivariate_normal(cov=s**2 * unit + np.eye(64) / 4).logpdf(y) for s in sds]
    heights += stats.halfnorm.logpdf(sds)
    posterior = bq.fit(model, {"adjacency": GRID, "y": y}, "nested_laplace")
    assert "lists of neighbours" in posterior.diagnostics.notes[0]
    expected = special.logsumexp(heights) + np.log(0.005)
    assert posterior.info["log_evidence"] == pytest.approx(expected, abs=0.05)
    draws = posterior.draws["sd"]
    assert draws.mean() == pytest.approx(special.softmax(heights) @ sds, abs=0.12 * draws.std())


def test_hundreds_of_skewed_effects_are_corrected_by_weights_alone():
    def model(y):
        sd = numpyro.sample("sd", dist.HalfNormal())
        effect = numpyro.sample("effect", dist.Normal(0, sd).expand([len(y)]))
        numpyro.sample("obs", dist.Poisson(4 * jnp.exp(effect)), obs=y)

    random = np.random.default_rng(0)
    y, sds = random.poisson(4 * np.exp(random.normal(0, 0.5, 200))), np.linspace(0.2, 0.9, 141)
    nodes, weights = special.roots_hermitenorm(80)
    terms = stats.poisson.pmf(y[:, None, None], 4 * np.exp(np.outer(sds, nodes)))
    heights = np.log(terms @ weights / weights.sum()).sum(axis=0) + stats.halfnorm.logpdf(sds)
    posterior = bq.fit(model, {"y": y}, bq.NestedLaplace(finish=False))
    assert posterior.diagnostics.verdict == "ok"
    expected = special.logsumexp(heights) + np.log(0.005)
    # The weights are worth at least 200 points.
    assert posterior.info["log_evidence"] == pytest.approx(expected, abs=3 * np.sqrt(4 / 1000))
    draws = posterior.draws["sd"]
    assert draws.mean() == pytest.approx(special.softmax(heights) @ sds, abs=0.2 * draws.std())


@pytest.mark.long
def test_a_noise_that_may_vanish_keeps_its_lower_tail():
    def model(y):
        sd, noise = numpyro.sample("sd", dist.HalfNormal().expand([2]))
        effect = numpyro.sample("effect", dist.Normal(0, sd * spread))
        numpyro.sample("obs", dist.Normal(effect, noise), obs=y)

    spread = np.linspace(0.6, 1.4, 100)
    y = np.random.default_rng(0).normal(0, np.hypot(0.5 * spread, 0.5))
    sds, noises = np.meshgrid(*[(np.arange(300) + 0.5) / 200] * 2)
    total = np.hypot(sds[..., None] * spread, noises[..., None])
    masses = special.softmax(stats.norm.logpdf(y, 0, total).sum(axis=-1) - (sds**2 + noises**2) / 2)
    draws = bq.fit(model, {"y": y}, bq.NestedLaplace(finish=False)).draws["sd"]
    for found, grid in zip(draws.T, (sds, noises), strict=True):
        for edge in 0.05, 0.2:
            mass = masses[grid < edge].sum()
            assert np.mean(found < edge) == pytest.approx(mass, abs=4 * np.sqrt(mass / 400))


def test_a_bent_ridge_is_followed_to_its_end():
    def height(point):  # the second coordinate follows the first, whose lower tail is long
        return point[0] - np.exp(point[0]) - 50 * (point[1] - np.exp(point[0])) ** 2

    found = ridges(height, np.array([0.0, 1.0]), np.array([[1, 1], [1, 1.01]]))
    means = np.array([component.mean for component in found.components])
    assert means[:, 0].min() < -6
    np.testing.assert_allclose(means[:, 1], np.exp(means[:, 0]), atol=0.1)
    assert ridges(lambda point: -point @ point / 2, np.zeros(3), np.eye(3)) is None
