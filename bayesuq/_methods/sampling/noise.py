"""Random numbers for compiled chains, made by hashing a counter.

JAX's own generator compiles a loop wherever a key is used, which would double the time of a small
fit. A key here is (2,) uint32, as JAX's raw keys are.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def hash_word(word: Any, counter: Any) -> jax.Array:
    """32 random bits from 32 others and a counter: SplitMix, with MurmurHash3's finaliser."""
    word += np.uint32(0x9E3779B9) * counter.astype(np.uint32)
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def random_bits(key: jax.Array, first: Any, count: int) -> jax.Array:
    """`count` words of the key's stream, from number `first`.

    The streams of `hash_word` are stretches of one cycle, and may overlap. Hashing them again with
    the key's other half makes those of different keys unrelated.
    """
    return hash_word(hash_word(key[0], first + jnp.arange(count, dtype=np.uint32)), key[1])


def uniform(bits: jax.Array) -> jax.Array:
    """On [0, 1), from the top 24 bits, which float32 holds exactly."""
    return (bits >> 8).astype(float) / 2**24


def normal(key: jax.Array, count: int) -> jax.Array:
    """Standard normal draws from the first `2 * count` words of the key's stream.

    This is Box and Muller's method, in float32: JAX's, by `erf_inv`, compiles to six kernels.
    """
    radius, angle = (
        ((random_bits(key, first, count) >> 8) + 1).astype(np.float32) / 2**24
        for first in (0, count)
    )
    draws = jnp.sqrt(-2 * jnp.log(radius)) * jnp.cos(np.float32(2 * np.pi) * angle)
    # XLA would otherwise compute the draws again inside everything that reads them.
    return jax.lax.optimization_barrier(draws.astype(float))
