import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.special import expit, softmax

from bayesuq._methods.curvature.gaussians import Dense, Diagonal, Kronecker, LowRank
from bayesuq._methods.curvature.matrices import GaussNewton
from bayesuq._seeds import derive_key
from tests.binding import bind_model
from tests.modes import toys

# Each likelihood as a function of the linear predictor, with its textbook Fisher information.
FAMILIES = {
    "bernoulli": (lambda f: dist.Bernoulli(logits=f), lambda f: expit(f) * expit(-f), 1e-8),
    "binomial": (
        lambda f: dist.Binomial(5, 1 / (1 + jnp.exp(-f))),
        lambda f: 5 * expit(f) * expit(-f),
        1e-8,
    ),
    "poisson": (lambda f: dist.Poisson(jnp.exp(f)), np.exp, 1e-8),
    "spread": (lambda f: dist.Normal(f, jnp.exp(f)), lambda f: np.exp(-2 * f) + 2, 1e-8),
    "student": (lambda f: dist.StudentT(4.0, f, 0.5), lambda f: 5 / 7 / 0.25 + 0 * f, 0.1),
    "gamma": (lambda f: dist.Gamma(3.0, jnp.exp(-f)), lambda f: 3 + 0 * f, 0.15),
}


def gauss_newton(problem, position, budget=100_000, seed=0):
    everything, zeros = np.arange(problem.size), np.zeros(problem.size)
    return GaussNewton(problem, position, everything, zeros, derive_key(seed), budget)


@pytest.mark.long
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("binomial", "gamma")))
        for name in FAMILIES
    ],
)
def test_gauss_newton_is_the_prior_plus_the_weighted_fisher_information(family):
    likelihood, information, tolerance = FAMILIES[family]

    def model(x, y=None):
        beta = numpyro.sample("beta", dist.Normal(0, 0.5).expand([3]))
        numpyro.sample("obs", likelihood(x @ beta), obs=y)

    x, beta = toys.regression_data()["x"], np.array([0.3, -0.2, 0.1])
    weights = np.arange(toys.ROWS) % 3
    problem = bind_model(model, {"x": x, "y": np.ones(toys.ROWS, int)}, weights=weights)
    expected = x.T * (weights * information(x @ beta)) @ x + 4 * np.eye(3)
    found = gauss_newton(problem, beta).dense()
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


def softmax_model(x, y=None):
    weights = numpyro.sample("weights", dist.Normal().expand([3, 4]).to_event())
    numpyro.sample("obs", dist.Categorical(logits=x @ weights), obs=y)


@pytest.fixture(scope="module")
def classifier():
    x = toys.regression_data()["x"]
    return x, bind_model(softmax_model, {"x": x, "y": np.arange(toys.ROWS) % 4})


def softmax_precision(x, position):
    probs = softmax(x @ position.reshape(3, 4), axis=1)
    parts = [
        np.kron(np.outer(row, row), np.diag(p) - np.outer(p, p))
        for row, p in zip(x, probs, strict=True)
    ]
    return np.eye(12) + sum(parts)


@pytest.mark.slow
def test_a_sketch_of_few_gradients_is_unbiased(classifier):
    x, problem = classifier
    position = np.random.default_rng(0).normal(size=12)
    expected = softmax_precision(x, position)
    assert gauss_newton(problem, position).dense() == pytest.approx(expected)
    # Seven rows to a gradient, so that the last group is padded.
    sketches = (gauss_newton(problem, position, budget=9, seed=seed) for seed in range(400))
    blocks = np.vstack([block for sketch in sketches for block in sketch.gradients()])
    error = np.eye(12) + blocks.T @ blocks / 400 - expected
    assert np.linalg.norm(error) < 0.1 * np.linalg.norm(expected)


def test_kronecker_is_exact_where_the_matrix_is_a_product(classifier):
    x, problem = classifier
    # With zero weights every row has the same class probabilities.
    gaussian = Kronecker(gauss_newton(problem, np.zeros(12)))
    root = gaussian.unwhiten(np.eye(12))
    assert root.T @ root == pytest.approx(np.linalg.inv(softmax_precision(x, np.zeros(12))))


@pytest.mark.parametrize("seed", range(3))
def test_every_structure_agrees_with_itself(classifier, seed):
    random = np.random.default_rng(seed)
    curvature = gauss_newton(classifier[1], random.normal(size=12))
    for gaussian in (
        Dense(curvature.dense()),
        Diagonal(curvature.diagonal()),
        Kronecker(curvature),
        LowRank(curvature, 5, random),
    ):
        root = gaussian.unwhiten(np.eye(12))
        assert gaussian.whiten(root) == pytest.approx(np.eye(12), abs=1e-9)
        assert gaussian.variances() == pytest.approx((root**2).sum(axis=0))
        assert gaussian.log_determinant == pytest.approx(-2 * np.linalg.slogdet(root)[1])
