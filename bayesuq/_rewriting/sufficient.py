"""A Gaussian likelihood through its sufficient statistics, at a cost that the rows do not set."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._conditioning.precision import (
    Precision,
    Sparsity,
    colour,
    factorise,
    gradient_and_precision,
    whiten,
)
from bayesuq._families.wrappers import core
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import Coordinates
from bayesuq._model.evaluation import data_size
from bayesuq._model.sites import Site, factor_site
from bayesuq._model.source import Batch


class Regression(NamedTuple):
    """An observed normal site whose mean is linear in some latents, with constant coefficients.

    Attributes:
        sparsity: Those latents, and which of their elements may meet in a row.
        learns_scale: Whether its scale is one number that latents set. If not, it is data.
    """

    site: str
    sparsity: Sparsity
    learns_scale: bool


class Statistics(NamedTuple):
    """The rows' log likelihood at a learnt scale of 1, as a quadratic round `centre`."""

    centre: Any
    value: Any
    gradient: Any
    precision: Precision
    total_weight: Any
    log_normaliser: Any

    def at(self, vector: Any) -> Any:
        step = vector - self.centre
        return self.value + self.gradient @ step - self.precision.quadratic_form(step) / 2


@dataclass(frozen=True)
class Summarised(Coordinates):
    """The coordinates `inner`, with one site scored from `data.constants["statistics"]`."""

    inner: Any
    regression: Regression

    def sites(self, model: Model, position: Any, data: Batch) -> dict[str, Site]:
        # Nothing reads what the model computes for the rows, so the compiler drops it.
        sites, (name, sparsity, learns_scale) = (
            self.inner.sites(model, position, data),
            self.regression,
        )
        known: Statistics = data.constants["statistics"]
        fit = known.at(sparsity.pack({n: sites[n].unconstrained for n in sparsity.names}))
        scale = jnp.sum(core(sites[name].distribution).scale) if learns_scale else 1.0
        total = fit / scale**2 - known.total_weight * jnp.log(scale) - known.log_normaliser
        return sites | {name: factor_site(total)}

    def to_model(self, model: Model, position: Any, key: Any, data: Batch) -> tuple[Any, Any]:
        return self.inner.to_model(model, position, key, data)

    def locate(self, sites: Mapping[str, Site], data: Batch) -> Any:
        return self.inner.locate(sites, data)


def _statistics(
    bound: BoundModel, position: Any, centre: Any, data: Batch, *, regression: Regression
) -> tuple[Statistics, Any]:
    """The statistics round `centre`, and the least-squares solution."""

    def residuals(vector: Any) -> tuple[Any, Any, Any]:
        parts = {name: block.read(position) for name, block in bound.layout.items()}
        parts |= regression.sparsity.unpack(vector)
        whole = jnp.concatenate([jnp.ravel(part) for part in parts.values()])
        site = bound.sites(whole, data)[regression.site]
        family, weight = core(site.distribution), jnp.broadcast_to(site.weight, site.value.shape)
        scale = jnp.where(weight > 0, 1.0 if regression.learns_scale else family.scale, 1.0)
        return jnp.where(weight > 0, site.value - family.loc, 0) / scale, weight, scale

    def fit(vector: Any) -> jax.Array:
        residual, weight, _ = residuals(vector)
        return -jnp.sum(weight * residual**2) / 2

    gradient, precision = gradient_and_precision(fit, centre, regression.sparsity, data_size(bound))
    _, weight, scale = residuals(centre)
    normaliser = jnp.sum(weight * jnp.log(scale * math.sqrt(2 * math.pi)))
    # The ridge is for effects that the rows alone do not identify.
    factor = factorise(precision.damped(1e-9))
    solution = centre + colour(factor, whiten(factor, gradient))
    found = Statistics(centre, fit(centre), gradient, precision, weight.sum() * 1.0, normaliser)
    return found, solution


def sufficient_statistics(
    bound: BoundModel, regression: Regression, position: np.ndarray
) -> Statistics | None:
    """Of a model in its own coordinates, or `None` if its rows do not have that sparsity.

    `position` is any at which the density is finite.
    """
    point = np.random.default_rng(0).uniform(-1, 1, regression.sparsity.size)
    program = bound.compile(_statistics, position, point, bound.data, regression=regression)
    first, solution = program.numpy(position, point, bound.data)
    # Round any other centre, a target far from zero would cancel most digits of its residuals.
    found = program.numpy(position, solution, bound.data)[0]
    return found if np.isclose(found.at(point), first.value, rtol=1e-9) else None


def summarised(bound: BoundModel, regression: Regression, statistics: Statistics) -> BoundModel:
    moved = replace(bound, coordinates=Summarised(bound.layout, bound.coordinates, regression))
    return moved.with_constants(statistics=statistics)
