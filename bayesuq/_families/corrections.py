"""Log densities that replace NumPyro's where those are clipped, slow, or inexact in a tail."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import xlog1py, xlogy
from numpyro.distributions import Distribution
from numpyro.distributions.util import log1mexp

from bayesuq._families.censoring import observation
from bayesuq._families.log_beta import log_beta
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
    cutpoints, predictor = jnp.asarray(distribution.cutpoints), distribution.predictor
    last = cutpoints.shape[-1]
    is_label = jnp.expand_dims(value, -1) == jnp.arange(last + 1)

    def of_label(table: jax.Array, before: int, after: int) -> jax.Array:
        padded = jnp.pad(table, [(0, 0)] * (table.ndim - 1) + [(before, after)])
        return jnp.where(is_label, padded, 0.0).sum(axis=-1)

    below = jnp.where(value < last, jax.nn.log_sigmoid(of_label(cutpoints, 0, 1) - predictor), 0.0)
    above = jnp.where(value > 0, jax.nn.log_sigmoid(predictor - of_label(cutpoints, 1, 0)), 0.0)
    width = of_label(log1mexp(-jnp.diff(cutpoints, axis=-1)), 1, 1)
    return jnp.where(is_label.any(axis=-1), below + above + width, -jnp.inf)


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


def _on_support(distribution: Any, value: Any, log_prob: Any) -> jax.Array:
    return jnp.where(distribution.support(value), log_prob, -jnp.inf)


def _log_ways(shape: Any, count: Any) -> jax.Array:
    """log Gamma(shape + count) - log Gamma(shape) - log count!"""
    return -log_beta(shape, count + 1) - jnp.log(shape + count)


def _gamma_poisson(distribution: Any, value: Any) -> jax.Array:
    shape, rate, count = distribution.concentration, distribution.rate, jnp.asarray(value, float)
    log_prob = (
        _log_ways(shape, count) - shape * jnp.log1p(jnp.divide(1.0, rate)) - xlog1py(count, rate)
    )
    return _on_support(distribution, value, log_prob)


def _negative_binomial(distribution: Any, value: Any) -> jax.Array:
    shape, logits, count = distribution.total_count, distribution.logits, jnp.asarray(value, float)
    trials = shape * jax.nn.softplus(logits) + count * jax.nn.softplus(-logits)
    return _on_support(distribution, value, _log_ways(shape, count) - trials)


def _beta_binomial(distribution: Any, value: Any) -> jax.Array:
    first, second = distribution.concentration1, distribution.concentration0
    count, total = jnp.asarray(value, float), jnp.asarray(distribution.total_count, float)
    ways = _log_ways(first, count) + _log_ways(second, total - count)
    return _on_support(distribution, value, ways - _log_ways(first + second, total))


def _beta(distribution: Any, value: Any) -> jax.Array:
    first, second = distribution.concentration1, distribution.concentration0
    if jnp.size(first) == jnp.size(second) == 1:
        return dist.Beta.log_prob(distribution, value)

    def powers(value: Any) -> jax.Array:
        return xlogy(first - 1.0, value) + xlog1py(second - 1.0, -value)

    # The powers have no derivative at the ends of the support.
    value, is_end = jnp.asarray(value, float), (value == 0) | (value == 1)
    inside = powers(jnp.where(is_end, 0.5, value))
    log_prob = jnp.where(is_end, jax.lax.stop_gradient(powers(value)), inside)
    return _on_support(distribution, value, log_prob - log_beta(first, second))


# By method, so that a subclass is corrected unless it has a density of its own.
_CORRECTIONS: dict[Any, Callable[..., jax.Array]] = {
    **{family.log_prob: _truncated for family in TRUNCATED},
    dist.LeftCensoredDistribution.log_prob: partial(_one_sided, above=False),
    dist.RightCensoredDistribution.log_prob: partial(_one_sided, above=True),
    dist.IntervalCensoredDistribution.log_prob: _interval,
    dist.GammaPoisson.log_prob: _gamma_poisson,
    dist.NegativeBinomialLogits.log_prob: _negative_binomial,
    dist.Beta.log_prob: _beta,
    dist.BetaBinomial.log_prob: _beta_binomial,
}
