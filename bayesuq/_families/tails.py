"""Log probabilities of tails and intervals, exact where a CDF has rounded to 0 or 1."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr, logsumexp
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import biject_to
from numpyro.distributions.util import log1mexp

from bayesuq._families.wrappers import core

MULTINOMIAL = (dist.MultinomialProbs, dist.MultinomialLogits)
TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
    dist.LeftTruncatedGamma,
    dist.RightTruncatedGamma,
    dist.TwoSidedTruncatedGamma,
)
_NODES, _WEIGHTS = np.polynomial.laguerre.laggauss(12)
_TERMS = 32

# The log CDF of each symmetric family at standardised values.
_SYMMETRIC = {
    dist.Normal: lambda z: log_ndtr(z, series_order=5),
    dist.Logistic: jax.nn.log_sigmoid,
    dist.Cauchy: lambda z: jnp.log(jnp.arctan2(1.0, -z) / np.pi),
    dist.Laplace: lambda z: jnp.where(z < 0, z, jnp.log(2 - jnp.exp(-abs(z)))) - np.log(2),
}
# The log of the cumulative hazard, which is minus the log of the upper tail.
_HAZARDS = {
    dist.Exponential: lambda d, y: jnp.log(d.rate * y),
    dist.Weibull: lambda d, y: d.concentration * jnp.log(y / d.scale),
}


def bounds(distribution: Distribution) -> tuple[Any, Any]:
    """The least and greatest value of each coordinate; constants where the family fixes them."""
    base = core(distribution)
    if isinstance(base, dist.FoldedDistribution):
        return 0.0, np.inf
    if type(base) is dist.TransformedDistribution and not base.event_shape:
        # NumPyro reports the last transform's codomain, which a shift makes wrong.
        ends = bounds(base.base_dist)
        with jax.ensure_compile_time_eval():
            for transform in base.transforms:
                ends = (
                    transform(jnp.asarray(ends[0], float)),
                    transform(jnp.asarray(ends[1], float)),
                )
            return jnp.minimum(*ends), jnp.maximum(*ends)
    if isinstance(base, dist.ZeroInflatedProbs | dist.HurdleProbs):
        return 0.0, bounds(base.base_dist)[1]
    if isinstance(base, (*MULTINOMIAL, dist.DirichletMultinomial)):
        return 0.0, jnp.expand_dims(base.total_count, -1)
    support = base.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if support is constraints.simplex or support is constraints.boolean:
        return 0.0, 1.0
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def log_tail(distribution: Distribution, y: Any, above: Any) -> jax.Array:
    """Elementwise log P(outcome > y) where `above`, else log P(outcome <= y), for any y."""
    base = core(distribution)
    low, high = bounds(base)
    past = jnp.greater_equal(y, high)
    inside = ~past & (y >= low if base.support.is_discrete else y > low)
    # The gradient of a branch that is not taken must still be finite.
    centre = jnp.clip(getattr(base, "loc", 0.0) + 0.5, low + 1, high - 1)
    interior = jnp.where(jnp.isfinite(high - low), (low + high) / 2, centre)
    found = _log_tail(base, jnp.where(inside, y, jax.lax.stop_gradient(interior)), above)
    return jnp.where(inside, found, jnp.where(past == above, -jnp.inf, 0.0))


def log_mass(distribution: Distribution, lower: Any, upper: Any) -> jax.Array:
    """Elementwise log P(lower < outcome <= upper). Either end may be infinite."""
    beyond = log_tail(distribution, lower, True)
    # Of the two ways to write it as a difference of tails, the smaller tails keep their digits.
    above = beyond < np.log(0.5)
    outer = jnp.where(above, beyond, log_tail(distribution, upper, False))
    inner = log_tail(distribution, jnp.where(above, upper, lower), above)
    is_some = inner < outer
    gap = jnp.where(is_some & (inner > -jnp.inf), inner - outer, -1e4)
    return jnp.where(is_some, outer + log1mexp(gap), -jnp.inf)


def log_kept(truncated: Distribution) -> jax.Array:
    """The log of the share of its base that a truncated distribution keeps."""
    if not hasattr(truncated, "high"):
        return log_tail(truncated.base_dist, truncated.low, True)
    if not hasattr(truncated, "low"):
        return log_tail(truncated.base_dist, truncated.high, False)
    return log_mass(truncated.base_dist, truncated.low, truncated.high)


def _log_tail(base: Distribution, y: jax.Array, above: Any) -> jax.Array:
    family = type(base)
    if family in _SYMMETRIC:
        return _SYMMETRIC[family](jnp.where(above, -1, 1) * (y - base.loc) / base.scale)
    if family in _HAZARDS:
        return _from_hazard(_HAZARDS[family](base, y), above)
    if family is dist.Gumbel:
        return _from_hazard((base.loc - y) / base.scale, jnp.logical_not(above))
    if family in TRUNCATED:
        low, high = bounds(base)
        ends = jnp.where(above, y, low), jnp.where(above, high, y)
        return log_mass(base.base_dist, *ends) - log_kept(base)
    if family.cdf is dist.TransformedDistribution.cdf:
        for transform in reversed(base.transforms):
            y, above = transform.inv(y), above != (transform.sign < 0)
        return log_tail(base.base_dist, y, above)
    if family is dist.StudentT:  # by symmetry, which serves until the CDF underflows
        tail = base.cdf(jnp.where(above, 2 * base.loc - y, y))
        is_far = tail < jnp.finfo(tail.dtype).tiny ** 0.9
    else:
        tail = jnp.where(above, 1 - base.cdf(y), base.cdf(y))
        is_far = tail < jnp.finfo(tail.dtype).eps ** 0.6
    direction = jnp.where(is_far, jnp.where(above, 1.0, -1.0), 0.0)
    far = (_summed if base.support.is_discrete else _integrated)(base, y, direction)
    return jnp.where(is_far, far, jnp.log(jnp.where(is_far, 1.0, tail)))


def _from_hazard(log_hazard: jax.Array, above: Any) -> jax.Array:
    below = jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(log_hazard, -30, 4))))
    exponent = jnp.exp(jnp.where(above, log_hazard, 0.0))
    return jnp.where(above, -exponent, jnp.where(log_hazard < -30, log_hazard, below))


def _integrated(base: Distribution, y: jax.Array, direction: jax.Array) -> jax.Array:
    """Gauss-Laguerre quadrature: on the unconstrained scale a far tail is nearly exponential."""
    bijection = biject_to(base.support)

    def log_density(u: jax.Array) -> jax.Array:
        return base.log_prob(bijection(u)) + bijection.log_abs_det_jacobian(u, bijection(u))

    start = jnp.broadcast_to(bijection.inv(y), direction.shape)
    slope = jax.jvp(log_density, (start,), (jnp.ones_like(start),))[1]
    step = jax.lax.stop_gradient(jnp.where(direction == 0, 1.0, 1 / abs(slope)))
    column = (-1, *(1,) * start.ndim)
    nodes = start + direction * step * _NODES.reshape(column)
    usable = jnp.isfinite(log_density(jax.lax.stop_gradient(nodes)))
    terms = log_density(jnp.where(usable, nodes, start)) + _NODES.reshape(column)
    return logsumexp(terms, axis=0, b=usable * _WEIGHTS.reshape(column)) + jnp.log(step)


def _summed(base: Distribution, y: jax.Array, direction: jax.Array) -> jax.Array:
    """The first probabilities of a far tail, and a geometric series for the rest."""
    offsets = np.arange(_TERMS).reshape(-1, *(1,) * direction.ndim)
    counts, (low, high) = jnp.floor(y) + (direction > 0) + direction * offsets, bounds(base)
    usable = (low <= counts) & (counts <= high)
    terms = base.log_prob(jnp.clip(counts, low, high).astype(int))
    ratio = jnp.where(usable[-1] & (terms[-1] < terms[-2]), terms[-1] - terms[-2], -1e4)
    terms = jnp.where(offsets == _TERMS - 1, terms - log1mexp(ratio), terms)
    return logsumexp(terms, axis=0, b=usable.astype(float))
