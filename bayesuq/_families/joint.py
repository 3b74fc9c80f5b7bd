"""Multivariate normal and t distributions, given or without some of their elements."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import cho_solve, solve_triangular

from bayesuq._families.wrappers import core

_NORMAL = (dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.CAR, dist.CirculantNormal)
JOINT = (*_NORMAL, dist.MultivariateStudentT)
JOINT_NAMES = frozenset(family.__name__ for family in JOINT)


def is_joint(distribution: Any) -> bool:
    """Whether the functions here serve it."""
    return isinstance(core(distribution), JOINT)


def scale_factor(family: Any) -> jax.Array:
    """The lower Cholesky factor of its covariance, or of a t's scale matrix."""
    if isinstance(family, dist.CAR):
        return jnp.linalg.cholesky(jnp.linalg.inv(family.precision_matrix))
    if isinstance(family, dist.CirculantNormal):
        return jnp.linalg.cholesky(family.covariance_matrix)
    return family.scale_tril


def scale_matrix(family: Any) -> jax.Array:
    """Its covariance, or a t's scale matrix."""
    if isinstance(family, dist.MultivariateNormal):
        return family.covariance_matrix
    return scale_factor(family) @ scale_factor(family).mT


def _known_part(family: Any, value: Any, known: Any) -> tuple[Any, Any, Any]:
    """The scale matrix; its factor with the identity in place of the rest; and white residuals."""
    whole = scale_matrix(family)
    pairs = known[..., :, None] & known[..., None, :]
    factor = jnp.linalg.cholesky(jnp.where(pairs, whole, jnp.eye(whole.shape[-1])))
    gap = jnp.where(known, jnp.where(known, value, 0) - family.loc, 0)
    factor = jnp.broadcast_to(factor, (*gap.shape, gap.shape[-1]))
    return whole, factor, solve_triangular(factor, gap[..., None], lower=True)[..., 0]


def margin_log_prob(distribution: Any, value: Any, known: Any) -> jax.Array:
    """The log density of the elements of `value`, (..., size), that are `known`."""
    family, known = core(distribution), jnp.broadcast_to(known, jnp.shape(value))
    _, factor, white = _known_part(family, value, known)
    count, squares = known.sum(-1), (white**2).sum(-1)
    log_scale = jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1)
    if isinstance(family, _NORMAL):
        return -(squares + count * jnp.log(2 * jnp.pi)) / 2 - log_scale
    df, gammaln = family.df, jax.scipy.special.gammaln
    normaliser = gammaln((df + count) / 2) - gammaln(df / 2) - count / 2 * jnp.log(df * jnp.pi)
    return normaliser - log_scale - (df + count) / 2 * jnp.log1p(squares / df)


def _scalars(family: Any, loc: Any, variance: Any, count: Any, squares: Any) -> Any:
    """Given `count` other elements, whose white residuals have this sum of `squares`."""
    if isinstance(family, _NORMAL):
        return dist.Normal(loc, jnp.sqrt(variance))
    df = family.df + count
    return dist.StudentT(df, loc, jnp.sqrt(variance * (family.df + squares) / df))


def each_given_the_rest(distribution: Any, value: Any, known: Any = True) -> Any:
    """The distribution of each element of `value`, (size,), given all others that are `known`."""
    family, known = core(distribution), jnp.broadcast_to(known, value.shape)
    whole, factor, white = _known_part(family, value, known)
    precision = cho_solve((factor, True), jnp.eye(len(value)))
    weights, own = solve_triangular(factor.T, white), jnp.diagonal(precision)
    across = jnp.where(known, whole, 0)
    loc = jnp.where(
        known, jnp.where(known, value, 0) - weights / own, family.loc + across @ weights
    )
    variance = jnp.where(known, 1 / own, jnp.diagonal(whole) - (across @ precision * across).sum(1))
    squares = white @ white - jnp.where(known, weights**2 / own, 0)
    return _scalars(family, loc, variance, known.sum() - known, squares)


def given_known(distribution: Any, value: Any, known: Any, key: Any) -> tuple[Any, jax.Array]:
    """Each element's distribution given those that are `known`, and one joint draw, (size,).

    A known element's own distribution means nothing.
    """
    family = core(distribution)
    whole, factor, white = _known_part(family, value, known)
    across = solve_triangular(factor, jnp.where(known[:, None], whole, 0), lower=True)
    loc, variance = family.loc + white @ across, jnp.diagonal(whole) - (across**2).sum(0)
    # A draw from the prior, less what its own known part explains (Matheron's rule).
    prior = scale_factor(family) @ jax.random.normal(key, value.shape)
    rest = prior - solve_triangular(factor, jnp.where(known, prior, 0), lower=True) @ across
    each = _scalars(family, loc, jnp.where(known, 1, variance), known.sum(), white @ white)
    return each, jnp.where(known, value, loc + rest * _stretch(family, known.sum(), white, key))


def after_first(distribution: Any, value: Any, count: int, key: Any) -> tuple[Any, jax.Array]:
    """`given_known` for the elements after the first `count`, at the cost of one factorisation."""
    family = core(distribution)
    loc, factor = jnp.broadcast_to(family.loc, value.shape), scale_factor(family)
    white = solve_triangular(factor[:count, :count], value[:count] - loc[:count], lower=True)
    mean, rest = loc[count:] + factor[count:, :count] @ white, factor[count:, count:]
    path = mean + rest @ jax.random.normal(key, mean.shape) * _stretch(family, count, white, key)
    return _scalars(family, mean, (rest**2).sum(axis=1), count, white @ white), path


def _stretch(family: Any, count: Any, white: Any, key: Any) -> Any:
    """The random scale that makes a normal draw one of a t, given `count` white residuals."""
    if isinstance(family, _NORMAL):
        return 1.0
    spread = jax.random.chisquare(jax.random.fold_in(key, 1), family.df + count)
    return jnp.sqrt((family.df + white @ white) / spread)
