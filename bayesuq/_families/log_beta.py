"""The log of the beta function, from logarithms and products alone.

The derivatives of JAX's own take seconds to compile and most of a gradient's time. Differences of
`gammaln` are quick, but lose their digits where one argument is far larger than the other.
"""

from typing import Any

import jax
import jax.numpy as jnp

# From here on, five terms of Stirling's series are exact to about 1e-14.
_SHIFT = 10
_STIRLING = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def log_beta(first: Any, second: Any) -> jax.Array:
    """Elementwise, for positive arguments."""
    first, second = (jnp.asarray(each, float) for each in (first, second))
    is_less = first < second
    small, large = jnp.where(is_less, first, second), jnp.where(is_less, second, first)
    return _log_rising(1.0, small) - jnp.log(small) - _log_rising(large, small)


def _log_rising(start: Any, steps: Any) -> jax.Array:
    """log Gamma(start + steps) - log Gamma(start)."""
    # Gamma's recursion lifts the start into the series' range. Two products cannot overflow.
    ratios = [1 + steps / (start + shift) for shift in range(_SHIFT)]
    lifted = sum(jnp.log(a * b * c * d * e) for a, b, c, d, e in (ratios[::2], ratios[1::2]))
    low = start + _SHIFT
    leading = (low + steps - 0.5) * jnp.log1p(steps / low) + steps * (jnp.log(low) - 1)
    return leading + _stirling(low + steps) - _stirling(low) - lifted


def _stirling(value: Any) -> Any:
    inverse, total = 1 / value, 0.0
    for coefficient in _STIRLING:
        total = total * inverse * inverse + coefficient
    return total * inverse
