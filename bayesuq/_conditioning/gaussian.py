"""Latent values in which the posterior is Gaussian, given the rest."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve, solve_triangular

from bayesuq._analysis.analysis import analysis_of
from bayesuq._analysis.findings import Finding, listed
from bayesuq._conditioning.conditional import Conditional, Given
from bayesuq._conditioning.precision import (
    Precision,
    Sparsity,
    correlate,
    factorise,
    gradient_and_precision,
    half_log_determinant,
    shapes_of,
    whiten,
)
from bayesuq._families.wrappers import core, unwrap
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import data_size
from bayesuq._model.sites import log_joint

MAX_DENSE = 1500


@dataclass(frozen=True)
class Gaussian(Conditional):
    """The density must be quadratic in the sites that `sparsity` lists.

    Attributes:
        work: About how many numbers one evaluation of the density holds.
    """

    sparsity: Sparsity
    work: int

    @classmethod
    def of(cls, bound: BoundModel, unknown: tuple[str, ...]) -> Self | Finding:
        """With a dense precision, which is right whichever elements meet."""
        sparsity = Sparsity(shared=shapes_of(bound.structure.layout, unknown))
        if analysis_of(bound).degrees.degrees(unknown).density != 2:
            return Finding("conditional", f"the posterior is not Gaussian in {listed(unknown)}")
        if sparsity.size > MAX_DENSE:
            return Finding("conditional", f"{listed(unknown)} has over {MAX_DENSE:,} elements")
        return cls(sparsity, data_size(bound))

    @property
    def unknown(self) -> tuple[str, ...]:
        return self.sparsity.names

    def solve(self, given: Given) -> tuple[jax.Array, Precision]:
        """Their mean, packed, and the factor of their precision."""
        gradient, precision = gradient_and_precision(
            lambda effects: given.log_density(self.sparsity.unpack(effects)),
            jnp.zeros(self.sparsity.size),
            self.sparsity,
            self.work,
        )
        factor = factorise(precision)
        return correlate(factor, whiten(factor, gradient)), factor

    def mean_and_volume(self, given: Given) -> tuple[dict[str, Any], jax.Array]:
        """Their mean, and the log of the volume that makes the density there the evidence."""
        mean, factor = self.solve(given)
        volume = self.sparsity.size / 2 * math.log(2 * math.pi) - half_log_determinant(factor)
        # The density is level at the mean, so the mean's own movement adds nothing to the gradient.
        return self.sparsity.unpack(jax.lax.stop_gradient(mean)), volume

    def log_evidence(self, given: Given, key: Any = None) -> jax.Array:
        mean, volume = self.mean_and_volume(given)
        return given.log_density(mean) + volume

    def draw(self, given: Given, key: Any) -> dict[str, Any]:
        return self.draw_with_density(given, key)[0]

    def draw_with_density(self, given: Given, key: Any) -> tuple[dict[str, Any], jax.Array]:
        """A draw, and its log density under this conditional."""
        mean, factor = self.solve(given)
        noise = jax.random.normal(key, mean.shape)
        log_density = dist.Normal().log_prob(noise).sum() + half_log_determinant(factor)
        return self.sparsity.unpack(mean + self.offsets(given, factor, noise)), log_density

    def offsets(self, given: Given, factor: Precision, noise: Any) -> jax.Array:
        """From standard normal noise to a draw's distance from the mean, packed."""
        return correlate(factor, noise)

    def one_step_ahead(self, given: Given, target: str) -> jax.Array:
        """The log density of each of a normal site's values given those before it; 0 if masked.

        Its mean must be linear in the unknown sites, and nothing else may observe them.
        """

        def parts(effects: Any) -> tuple[Any, Any]:
            sites = given.sites(self.sparsity.unpack(effects))
            site = sites.pop(target)
            family, mask = unwrap(site.distribution)
            shape, normal = jnp.shape(site.value), core(family)
            counts = jnp.broadcast_to(mask & site.mask, shape)
            residual = jnp.where(counts, jnp.where(counts, site.value, 0) - normal.loc, 0)
            scale = jnp.where(counts, normal.scale, 1)
            return (log_joint(sites), residual.ravel()), (scale.ravel(), counts)

        zero = jnp.zeros(self.sparsity.size)
        slope, precision = gradient_and_precision(
            lambda effects: parts(effects)[0][0], zero, self.sparsity, self.work
        )
        (_, residual), (scale, counts) = parts(zero)
        factor = jnp.linalg.cholesky(precision.corner)
        design = jax.jacfwd(lambda effects: parts(effects)[0][1])(zero)
        residual += design @ cho_solve((factor, True), slope)
        root = solve_triangular(factor, design.T, lower=True)
        steps = jnp.linalg.cholesky(root.T @ root + jnp.diag(scale**2))
        white = solve_triangular(steps, residual, lower=True)
        terms = dist.Normal().log_prob(white) - jnp.log(jnp.diagonal(steps))
        return jnp.where(counts, terms.reshape(counts.shape), 0)


def each_given_the_rest(log_density: Callable[[Any], Any], point: Any) -> tuple[Any, Any]:
    """The mean and sd of each element of `point`, (size,), under a quadratic density."""
    slope, product = jax.linearize(jax.grad(log_density), point)
    precision = -jnp.diagonal(jax.vmap(product)(jnp.eye(len(point), dtype=point.dtype)))
    return point + slope / precision, precision**-0.5


def linear_map(function: Callable[[Any], Any], noise: Any) -> tuple[jax.Array, jax.Array]:
    """A vector function's value at a pytree of noise, and its Jacobian, (values, noise)."""
    flat, unflatten = ravel_pytree(noise)
    return function(noise), jax.jacfwd(lambda each: function(unflatten(each)))(flat)


def noise_given(function: Callable[[Any], Any], noise: Any, wanted: Any) -> Any:
    """Standard normal `noise`, conditioned on a linear `function` of it having a `wanted` value."""
    (flat, unflatten), (value, matrix) = ravel_pytree(noise), linear_map(function, noise)
    # A smooth process has many directions of all but no variance.
    variances, directions = jnp.linalg.eigh(matrix @ matrix.T)
    is_real = variances > 100 * jnp.finfo(flat.dtype).eps * variances[-1]
    weights = jnp.where(
        is_real, (wanted - value) @ directions / jnp.where(is_real, variances, 1), 0
    )
    return unflatten(flat + directions @ weights @ matrix)
