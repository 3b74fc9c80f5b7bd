"""Latent sites seen as elements that each have a location and a scale, given those before them.

An element is its centre plus its spread times a coordinate. Both come from multiplying its prior
by a Gaussian that stands in for what the data say of it, with a precision and a `shift` (precision
times mean). With no precision that is the non-centred form. With much it is the centred one, and
the same element passes from one to the other as its prior's scale changes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesuq._conditioning.triangular import solve_lower
from bayesuq._families.wrappers import core, unwrap

_SHIFTED = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic, dist.Gumbel)
# On the log scale, their scale is a location.
_SCALED = (dist.HalfNormal, dist.HalfCauchy)
_VECTORS = (dist.MultivariateNormal, dist.MultivariateStudentT)
_OTHERS = (dist.LogNormal, dist.ZeroSumNormal, dist.GaussianRandomWalk)
FAMILIES = frozenset(family.__name__ for family in _SHIFTED + _SCALED + _VECTORS + _OTHERS)


class PseudoData(NamedTuple):
    """The Gaussian that stands in for the data, for each element of a site."""

    precision: Any
    shift: Any


class Basis(NamedTuple):
    """Columns along which a field's prior is independent; `None` for the areas themselves."""

    vectors: Any = None
    inverse: Any = None
    log_determinant: Any = 0.0


class Field(NamedTuple):
    """Stands in for the distribution of a site whose elements are its coefficients in a basis."""

    basis: Basis
    loc: Any
    scale: Any


class Elements(NamedTuple):
    """A site's elements: their values, and the location and scale of each one's prior."""

    value: Any
    location: Any
    scale: Any

    def centre_and_spread(self, pseudo: PseudoData) -> tuple[Any, Any]:
        share = _prior_share(self.scale, pseudo)
        return share * (self.location + pseudo.shift * self.scale**2), self.scale * share**0.5

    def coordinates(self, pseudo: PseudoData) -> Any:
        centre, spread = self.centre_and_spread(pseudo)
        return (self.value - centre) / spread


def _family(distribution: Any) -> Any:
    return distribution if isinstance(distribution, Field) else core(unwrap(distribution)[0])


def _prior_share(scale: Any, pseudo: PseudoData) -> Any:
    return 1 / (1 + pseudo.precision * scale**2)


def place(distribution: Any, coordinates: Any, pseudo: PseudoData) -> jax.Array:
    """A site's unconstrained value at these coordinates."""
    family = _family(distribution)
    if isinstance(family, _VECTORS):
        return _place_vector(family, coordinates, pseudo)
    centre, spread = Elements(None, *_location_and_scale(family)).centre_and_spread(pseudo)
    value = centre + spread * coordinates
    if isinstance(family, Field) and family.basis.vectors is not None:
        return family.basis.vectors @ value
    return _from_waves(value) if isinstance(family, dist.GaussianRandomWalk) else value


def elements_of(distribution: Any, unconstrained: Any) -> Elements:
    """Each array has the shape of the site's unconstrained value."""
    family = _family(distribution)
    if isinstance(family, _VECTORS):
        factor, scale = _factor(family, unconstrained)
        noise = solve_lower(factor, jnp.moveaxis(unconstrained - family.loc, -1, 0))
        return Elements(unconstrained, unconstrained - scale * jnp.moveaxis(noise, 0, -1), scale)
    if isinstance(family, dist.GaussianRandomWalk):
        unconstrained = jax.linear_transpose(_from_waves, unconstrained)(unconstrained)[0]
    if isinstance(family, Field) and family.basis.inverse is not None:
        unconstrained = family.basis.inverse @ unconstrained
    return Elements(*jnp.broadcast_arrays(unconstrained, *_location_and_scale(family)))


def prior_score(distribution: Any, elements: Elements) -> jax.Array:
    """The slope of each element's own log prior. It only guides tuning."""
    family = _family(distribution)
    gap = (elements.value - elements.location) / elements.scale
    if isinstance(family, _SCALED):
        return jax.grad(lambda u: jnp.sum(family.log_prob(jnp.exp(u)) + u))(elements.value)
    if isinstance(family, _SHIFTED):
        return jax.grad(lambda u: family.log_prob(u).sum())(elements.value)
    return -gap / elements.scale


def _location_and_scale(family: Any) -> tuple[Any, Any]:
    if isinstance(family, _SCALED):
        return jnp.log(family.scale), 1.0
    if isinstance(family, dist.ZeroSumNormal):
        return 0.0, jnp.expand_dims(family.scale, range(-family.event_dim, 0))
    if isinstance(family, dist.GaussianRandomWalk):
        steps = family.num_steps
        frequencies = np.arange(1, steps + 1) * np.pi / (2 * steps + 1)
        return 0.0, jnp.expand_dims(family.scale, -1) / (2 * np.cos(frequencies))
    return family.loc, family.scale


def _from_waves(amplitudes: Any) -> jax.Array:
    """A random walk from the sine waves that are its principal components, along the last axis.

    The map is orthogonal. Data pin down the slow waves and leave the fast ones to the prior, so
    each needs its own centring, which no centring of the steps can give.
    """
    steps = amplitudes.shape[-1]
    padded = jnp.pad(amplitudes, [(0, 0)] * (amplitudes.ndim - 1) + [(1, steps)])
    signs = 2 * (-1.0) ** np.arange(1, steps + 1) / np.sqrt(2 * steps + 1)
    return jnp.fft.rfft(padded).imag[..., 1:] * signs.astype(amplitudes.dtype)


def _factor(family: Any, like: Any) -> tuple[jax.Array, jax.Array]:
    """The Cholesky factor, (size, size, ...), and each element's scale given those before it."""
    factor = jnp.broadcast_to(family.scale_tril, like.shape + like.shape[-1:])
    return jnp.moveaxis(factor, (-2, -1), (0, 1)), jnp.diagonal(factor, axis1=-2, axis2=-1)


def _place_vector(family: Any, coordinates: Any, pseudo: PseudoData) -> jax.Array:
    """Each element's location depends on those before it, which makes a triangular system."""
    factor, scale = _factor(family, coordinates)
    centre, spread = Elements(None, family.loc, scale).centre_and_spread(pseudo)
    share = jnp.moveaxis(_prior_share(scale, pseudo), -1, 0)
    identity = np.eye(len(factor), dtype=bool).reshape(factor.shape[:2] + (1,) * (factor.ndim - 2))
    system = jnp.where(identity, factor, factor * (1 - share[:, None]))
    noise = solve_lower(system, jnp.moveaxis(centre + spread * coordinates - family.loc, -1, 0))
    return family.loc + jnp.moveaxis((factor * noise).sum(axis=1), 0, -1)
