"""Log densities that replace NumPyro's where those are clipped or lose their digits in a tail."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import Distribution
from numpyro.distributions.util import log1mexp

from bayesuq._families.censoring import observation
from bayesuq._families.tails import TRUNCATED, log_kept, log_mass, log_tail
from bayesuq._families.wrappers import components_of, parts_of


def corrected(distribution: Distribution) -> Distribution:
    """The distribution itself; or, if it needs one, a copy whose `log_prob` is exact."""
    if not any(
        type(part).log_prob in _CORRECTIONS or _is_ordinal(part) for part in parts_of(distribution)
    ):
        return distribution
    twin = copy.copy(distribution)
    inner = {id(part) for part in components_of(twin)} | {id(getattr(twin, "base_dist", twin))}
    for name, held in vars(distribution).items():
        if id(held) in inner:
            setattr(twin, name, corrected(held))
        elif isinstance(held, list | tuple) and inner.intersection(map(id, held)):
            setattr(twin, name, [corrected(part) for part in held])
    if exact := _ordinal if _is_ordinal(twin) else _CORRECTIONS.get(type(twin).log_prob):
        twin.log_prob = partial(exact, copy.copy(twin))
    return twin


def _is_ordinal(distribution: Distribution) -> bool:
    return type(distribution) is dist.OrderedLogistic


def _truncated(distribution: Any, value: Any) -> jax.Array:
    log_prob = distribution.base_dist.log_prob(value) - log_kept(distribution)
    return jnp.where(distribution.support(value), log_prob, -jnp.inf)


def _ordinal(distribution: Any, value: Any) -> jax.Array:
    """A difference of two logistic CDFs is a product of three terms that never cancel."""
    gaps = distribution.cutpoints - jnp.expand_dims(distribution.predictor, -1)
    widths = log1mexp(-jnp.diff(distribution.cutpoints, axis=-1))

    def padded(terms: jax.Array, before: int, after: int) -> jax.Array:
        return jnp.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(before, after)])

    table = padded(jax.nn.log_sigmoid(gaps), 0, 1) + padded(jax.nn.log_sigmoid(-gaps), 1, 0)
    is_label = jnp.expand_dims(value, -1) == jnp.arange(table.shape[-1])
    log_prob = jnp.where(is_label, table + padded(widths, 1, 1), 0.0).sum(axis=-1)
    return jnp.where(is_label.any(axis=-1), log_prob, -jnp.inf)


def _one_sided(distribution: Any, value: Any, *, above: bool) -> jax.Array:
    base = distribution.base_dist
    return jnp.where(distribution.censored, log_tail(base, value, above), base.log_prob(value))


def _interval(distribution: Any, value: Any) -> jax.Array:
    base = distribution.base_dist
    point, lower, upper = observation(distribution, jnp.asarray(value))
    is_outside = distribution.left_censored & distribution.right_censored
    inside = log_mass(base, jnp.where(is_outside, -jnp.inf, lower), upper)
    beyond = log_tail(base, jnp.where(is_outside, lower, -jnp.inf), True)
    outside = jnp.logaddexp(jnp.where(is_outside, inside, 0.0), beyond)
    exact = base.log_prob(jnp.where(lower == upper, point, base.support.feasible_like(point)))
    return jnp.where(lower == upper, exact, jnp.where(is_outside, outside, inside))


# By method, so that a subclass is corrected unless it has a density of its own.
_CORRECTIONS: dict[Any, Callable[..., jax.Array]] = {
    **{family.log_prob: _truncated for family in TRUNCATED},
    dist.LeftCensoredDistribution.log_prob: partial(_one_sided, above=False),
    dist.RightCensoredDistribution.log_prob: partial(_one_sided, above=True),
    dist.IntervalCensoredDistribution.log_prob: _interval,
}
