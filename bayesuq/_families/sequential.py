"""Families over vectors that unfold in order: as noise and back, and each element given earlier.

A latent of such a family can be continued past its fitted elements, and an observed one forecast.
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import transforms

from bayesuq._families.wrappers import core, unwrap

_TRIANGULAR = (transforms.RecursiveLinearTransform, transforms.LowerCholeskyAffine)


class Sequential(NamedTuple):
    """A family as a map from independent noise, in which no element reads later noise.

    Attributes:
        to_noise: From a value to noise of the same shape.
        from_noise: Its inverse.
        given_earlier: From a value to each element's distribution given those before it.
        noise: Draws it, from a key and a shape.
    """

    to_noise: Callable[[Any], Any]
    from_noise: Callable[[Any], Any]
    given_earlier: Callable[[Any], Any] | None = None
    noise: Callable[[Any, tuple[int, ...]], Any] = jax.random.normal


def sequential(distribution: Any) -> Sequential | None:
    """Of a site's distribution, if one is known."""
    return sequential_form(core(unwrap(distribution)[0]))


def redrawn(distribution: Any, value: Any, kept: Any, axis: int, key: Any) -> Any:
    """`value` with all that is not `kept` drawn given the rest; `None` if nobody knows how.

    `axis` is the last along which anything is drawn. What is kept comes first along an event's.
    """
    family = core(unwrap(distribution)[0])
    if axis < value.ndim - family.event_dim:
        drawn = family.expand(value.shape[: value.ndim - family.event_dim]).sample(key)
    elif form := sequential_form(family):
        drawn = form.from_noise(jnp.where(kept, form.to_noise(value), form.noise(key, value.shape)))
    else:
        return None
    return jnp.where(kept, value, drawn)


@singledispatch
def sequential_form(family: Any) -> Sequential | None:
    """Families register here."""
    return None


@sequential_form.register
def _normal(family: dist.Normal) -> Sequential:
    return Sequential(
        lambda value: (value - family.loc) / family.scale,
        lambda noise: family.loc + family.scale * noise,
    )


@sequential_form.register
def _random_walk(family: dist.GaussianRandomWalk) -> Sequential:
    scale = jnp.expand_dims(family.scale, -1)
    return Sequential(
        lambda value: jnp.diff(value, prepend=0.0) / scale,
        lambda noise: jnp.cumsum(scale * noise, axis=-1),
        lambda value: dist.Normal(jnp.insert(value[..., :-1], 0, 0.0, axis=-1), scale),
    )


def _whitened(family: Any, value: Any) -> jax.Array:
    factor = jnp.broadcast_to(family.scale_tril, (*value.shape, value.shape[-1]))
    return solve_triangular(factor, (value - family.loc)[..., None], lower=True)[..., 0]


def _unwhitened(family: Any, factor: Any, white: Any) -> jax.Array:
    return family.loc + (factor @ white[..., None])[..., 0]


@sequential_form.register(dist.MultivariateNormal)
@sequential_form.register(dist.LowRankMultivariateNormal)
def _multivariate_normal(family: Any) -> Sequential:
    return Sequential(
        lambda value: _whitened(family, value),
        lambda noise: _unwhitened(family, family.scale_tril, noise),
        lambda value: dist.Normal(
            _unwhitened(family, jnp.tril(family.scale_tril, -1), _whitened(family, value)),
            jnp.diagonal(family.scale_tril, axis1=-2, axis2=-1),
        ),
    )


@sequential_form.register
def _multivariate_t(family: dist.MultivariateStudentT) -> Sequential:
    """Each element is a t with one more degree of freedom, scaled by the squares before it."""
    first = jnp.expand_dims(family.df, -1)
    df = first + jnp.arange(family.event_shape[0])

    def spread(white: Any) -> Any:
        return jnp.sqrt((first + jnp.cumsum(white**2, axis=-1) - white**2) / df)

    def from_noise(noise: Any) -> Any:
        growth = 1 + noise**2 / df
        white = noise * jnp.sqrt(first * jnp.cumprod(growth, axis=-1) / growth / df)
        return _unwhitened(family, family.scale_tril, white)

    def given_earlier(value: Any) -> Any:
        white, factor = _whitened(family, value), family.scale_tril
        scale = jnp.diagonal(factor, axis1=-2, axis2=-1) * spread(white)
        return dist.StudentT(df, _unwhitened(family, jnp.tril(factor, -1), white), scale)

    return Sequential(
        lambda value: _whitened(family, value) / spread(_whitened(family, value)),
        from_noise,
        given_earlier,
        lambda key, shape: jax.random.t(key, df, shape),
    )


@sequential_form.register
def _transformed(family: dist.TransformedDistribution) -> Sequential | None:
    if not all(isinstance(t, _TRIANGULAR) or t.domain.event_dim == 0 for t in family.transforms):
        return None
    forward, base = transforms.ComposeTransform(family.transforms), core(family.base_dist)
    inner = sequential_form(base) or (None if base.event_dim else _as_its_own_noise(base))
    return inner and Sequential(
        lambda value: inner.to_noise(forward.inv(value)),
        lambda noise: forward(inner.from_noise(noise)),
        noise=inner.noise,
    )


def _as_its_own_noise(family: Any) -> Sequential:
    return Sequential(jnp.asarray, jnp.asarray, noise=lambda key, to: family.expand(to).sample(key))


@sequential_form.register
def _state_space(family: dist.GaussianStateSpace) -> Sequential | None:
    def given_earlier(value: Any) -> Any:
        loc = jnp.vstack([family.initial_value, value[:-1]]) @ family.transition_matrix.T
        return dist.MultivariateNormal(loc, scale_tril=family.scale_tril)

    form = _transformed(family)
    return form and form._replace(given_earlier=given_earlier)


@sequential_form.register
def _matrix_normal(family: dist.MatrixNormal) -> Sequential:
    rows, columns = family.scale_tril_row, family.scale_tril_column
    return Sequential(
        lambda value: jnp.linalg.solve(columns, jnp.linalg.solve(rows, value - family.loc).mT).mT,
        lambda noise: family.loc + rows @ noise @ columns.mT,
    )
