"""Coordinates without the effects in which the posterior is Gaussian (Lai and Sheldon 2024)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from bayesuq._conditioning.precision import (
    Precision,
    Sparsity,
    colour,
    factorise,
    gradient_and_precision,
    half_log_determinant,
    whiten,
)
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import Coordinates, layout_of
from bayesuq._model.sites import Site, factor_site, weighted
from bayesuq._model.source import Batch


@dataclass(frozen=True)
class Conditional(Coordinates):
    """Coordinates that leave out some sites of `inner`, the effects, which `sparsity` lists.

    Attributes:
        work: About how many numbers one evaluation of the density holds.
        row_sites: The sites that the rows' weights apply to.
    """

    inner: Any
    sparsity: Sparsity
    work: int
    row_sites: tuple[str, ...]

    def whole(self, position: Any, effects: Any) -> jax.Array:
        """The position in `inner`, from one in these coordinates and the packed effects."""
        parts = {name: block.read(position) for name, block in self.layout.items()}
        parts |= self.sparsity.unpack(effects)
        return jnp.concatenate([jnp.ravel(parts[name]) for name in self.inner.layout])

    def joint(self, model: Model, position: Any, effects: Any, data: Batch) -> Any:
        """The log density in `inner`."""
        sites = self.inner.sites(model, self.whole(position, effects), data)
        sites = weighted(sites, self.row_sites, data.weights)
        scored = [site for site in sites.values() if site.role != "deterministic"]
        return sum(site.log_prob.sum() + site.log_jacobian for site in scored)

    def locate(self, sites: Mapping[str, Site], data: Batch) -> Any:
        whole = self.inner.locate(sites, data)
        return jnp.concatenate([self.inner.layout[n].read(whole).ravel() for n in self.layout])


@dataclass(frozen=True)
class Integrated(Conditional):
    """The effects are integrated out. The density must be quadratic in them."""

    def sites(self, model: Model, position: Any, data: Batch) -> dict[str, Site]:
        mode, factor = self._gaussian(model, position, data)
        # The density is level at the mode, so the mode's own movement adds nothing to the gradient.
        sites = self.inner.sites(model, self.whole(position, jax.lax.stop_gradient(mode)), data)
        return sites | {"/".join(("", *self.sparsity.names)): factor_site(self._volume(factor))}

    def to_model(self, model: Model, position: Any, key: Any, data: Batch) -> tuple[Any, Any]:
        mode, factor = self._gaussian(model, position, data)
        noise = jax.random.normal(key, mode.shape)
        whole = self.whole(position, mode + colour(factor, noise))
        lifted, excess = self.inner.to_model(model, whole, key, data)
        return lifted, excess + self._volume(factor) + noise @ noise / 2

    def _gaussian(self, model: Model, position: Any, data: Batch) -> tuple[Any, Precision]:
        """The effects' mean given a position, and the factor of their precision."""
        gradient, precision = gradient_and_precision(
            lambda effects: self.joint(model, position, effects, data),
            jnp.zeros(self.sparsity.size),
            self.sparsity,
            self.work,
        )
        factor = factorise(precision)
        return colour(factor, whiten(factor, gradient)), factor

    def _volume(self, factor: Precision) -> jax.Array:
        return self.sparsity.size / 2 * math.log(2 * math.pi) - half_log_determinant(factor)


def without_effects(
    bound: BoundModel, kind: type[Conditional], sparsity: Sparsity, work: int
) -> BoundModel:
    kept = {name: block.shape for name, block in bound.layout.items() if name not in sparsity.names}
    coordinates = kind(
        layout_of(kept), bound.coordinates, sparsity, work, bound.structure.row_sites
    )
    return replace(bound, coordinates=coordinates)
