"""The quick forms of counts and shares, against NumPyro's own and exact arithmetic."""

import itertools
import math
from decimal import Decimal, localcontext

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from bayesuq._families.corrections import corrected
from bayesuq._families.log_beta import log_beta

COUNTS = np.array([0, 1, 2, 9, 40, 3000, 10**6])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 1e-5)])
def test_log_beta_keeps_its_digits_whatever_the_sizes(dtype, tolerance):
    pairs = list(itertools.product([1e-20, 1e-3, 0.5, 1, 7.25, 1e3, 1e9, 1e30], [1, 2, 11, 500]))
    with localcontext(prec=60):
        expected = [
            float((math.factorial(n - 1) / math.prod(Decimal(a) + k for k in range(n))).ln())
            for a, n in pairs
        ]
    with jax.enable_x64(dtype is np.float64):
        found = jax.jit(log_beta)(*np.array(pairs, dtype).T)
    np.testing.assert_allclose(found, expected, tolerance, tolerance)


def test_probabilities_are_scipys():
    def log_probs(counts):
        families = (
            dist.NegativeBinomial2(3.0, 0.5),
            dist.NegativeBinomialLogits(0.5, np.log(6.0)),
            dist.BetaBinomial(3.0, 0.5, 3000),
        )
        return [corrected(family).log_prob(counts) for family in families]

    counts = np.append(COUNTS, -1)
    expected = [stats.nbinom(0.5, 1 / 7)] * 2 + [stats.betabinom(3000, 3, 0.5)]
    with jax.enable_x64():
        found = jax.jit(log_probs)(counts)
    np.testing.assert_allclose(found, [each.logpmf(counts) for each in expected], 1e-10)


def test_a_beta_regression_s_density_is_scipys_and_its_gradient_is_finite():
    first, second, value = map(
        np.ravel, np.meshgrid([1e-4, 1, 2.5, 1e5], [1e-3, 1, 3e4], [0, 1e-200, 0.3, 1 - 1e-12, 1])
    )

    def log_prob(first):
        each = corrected(dist.Beta(first, second)).log_prob(value)
        return each.sum(), each

    with jax.enable_x64():
        gradient, found = jax.jit(jax.grad(log_prob, has_aux=True))(first)
    np.testing.assert_allclose(found, stats.beta.logpdf(value, first, second), 1e-9, 1e-9)
    assert np.isfinite(gradient).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        dist.NegativeBinomial2,
        lambda a, b: dist.NegativeBinomialLogits(b, jax.numpy.log(a)),
        lambda a, b: dist.BetaBinomial(a, b, 10**6),
        lambda a, b: dist.ZeroInflatedNegativeBinomial2(a, b, gate=0.2),
    ],
)
def test_values_and_gradients_are_numpyros(family):
    def both(a, b, count):
        forms = lambda each: each, corrected
        return [
            jax.value_and_grad(lambda p, f=f: f(family(*p)).log_prob(count))((a, b)) for f in forms
        ]

    points = np.meshgrid([1e-4, 0.7, 3.0, 2e4], [1e-3, 1.0, 2.0, 1e5], COUNTS)
    with jax.enable_x64():
        theirs, ours = jax.jit(jax.vmap(both))(*map(np.ravel, points))
    # NumPyro's series for large arguments is good to about six digits.
    np.testing.assert_allclose(jax.tree.leaves(ours), jax.tree.leaves(theirs), 2e-5, 2e-5)
