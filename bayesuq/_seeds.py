"""Random keys made on the host, since every eager JAX operation costs a compilation."""

import hashlib
from numbers import Integral

import numpy as np

from bayesuq._errors import DataError


def derive_key(seed: int, *labels: str | int) -> np.ndarray:
    """A raw JAX key, (2,) uint32, that depends on the seed and the labels alone."""
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise DataError(f"seed must be a whole number, such as seed=0; got {seed!r}.")
    text = repr((int(seed), *(str(label) for label in labels)))
    return np.frombuffer(hashlib.sha256(text.encode()).digest()[:8], dtype="<u4").copy()


def generator(key: np.ndarray) -> np.random.Generator:
    """NumPy's generator for a key."""
    return np.random.default_rng(np.asarray(key))


def split_key(key: np.ndarray, count: int) -> np.ndarray:
    """Independent keys, (count, 2) uint32. The first keys do not depend on `count`."""
    stream = np.random.default_rng([*np.asarray(key), 1])
    return stream.integers(2**32, size=(count, 2), dtype=np.uint32)
