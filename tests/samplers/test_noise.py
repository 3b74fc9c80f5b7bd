import jax.numpy as jnp
import numpy as np
from scipy import stats

from bayesuq._methods.sampling.noise import hash_word, normal, random_bits


def is_uniform(*words):
    """Whether the top three bits of each array, and the low three of the first, are independent."""
    sample = np.column_stack([*(np.asarray(word) >> 29 for word in words), words[0] & 7])
    counts = np.histogramdd(sample, 8, [(0, 8)] * sample.shape[1])[0]
    return stats.chisquare(counts.ravel()).pvalue > 1e-4


def test_successive_counters_give_independent_bits():
    words = jnp.arange(100_000, dtype=np.uint32)
    assert is_uniform(*(hash_word(words, jnp.int32(counter)) for counter in (2, 3)))


def test_streams_are_independent_even_for_keys_one_bit_apart():
    keys = np.array([[0, 0], [0, 1], [1, 0]], np.uint32)
    first, *others = (random_bits(jnp.array(key), 0, 200_001) for key in keys)
    assert is_uniform(first[:-1], first[1:], *(other[1:] for other in others))


def test_normal_draws_are_normal_and_independent():
    draws = np.asarray(normal(jnp.array([5, 7], np.uint32), 200_001))
    assert stats.kstest(draws, "norm").pvalue > 1e-3
    assert abs(draws.var() - 1) < 4 * np.sqrt(2 / len(draws))
    for values in draws, draws**2:
        assert stats.pearsonr(values[1:], values[:-1]).pvalue > 1e-3
