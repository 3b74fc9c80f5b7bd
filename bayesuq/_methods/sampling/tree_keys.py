"""Random keys for the few coin tosses inside one trajectory.

JAX's own generator compiles a loop wherever a key is used, which is a third of the time that a
NUTS kernel takes to compile. This one hashes a counter, as SplitMix does (Steele, Lea and Flood
2014), with MurmurHash3's finaliser. Its 32 bits are enough only because every transition gets a
fresh key, and its momentum, from NumPy.
"""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl


def tree_key(word: jax.Array) -> jax.Array:
    """A key for `jax.random` from a (1,) uint32 array of random bits."""
    return jax.random.wrap_key_data(word, impl=_implementation())


@cache
def _implementation() -> Any:
    return define_prng_impl(
        key_shape=(1,),
        seed=lambda seed: jnp.uint32(seed)[None],
        split=_split,
        random_bits=_bits,
        fold_in=_fold_in,
        name="bayesuq_tree",
    )


def _fold_in(key: jax.Array, counter: Any) -> jax.Array:
    word = key + np.uint32(0x9E3779B9) * (jnp.uint32(counter) + 1)
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _split(key: jax.Array, shape: Any) -> jax.Array:
    return _fold_in(key, np.arange(math.prod(shape), dtype=np.uint32).reshape(*shape, 1))


def _bits(key: jax.Array, width: int, shape: Any) -> jax.Array:
    # A key is already a hash, and so serves as the one word that a coin toss needs.
    word = (_split(key, shape) if shape else key)[..., 0]
    return word if width == 32 else word.astype(jnp.uint64) << 32
