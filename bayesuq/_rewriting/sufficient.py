"""A Gaussian likelihood through its sufficient statistics, at a cost that the rows do not set."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import analysis_of
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.starts import reference_position
from bayesuq._conditioning.precision import (
    MAX_BORDER,
    MAX_WIDTH,
    Precision,
    Sparsity,
    correlate,
    factorise,
    gradient_and_precision,
    grouped_by,
    whiten,
)
from bayesuq._families.wrappers import core
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import Wrapping
from bayesuq._model.evaluation import data_size
from bayesuq._model.sites import Site, factor_site
from bayesuq._model.source import Batch
from bayesuq._rewriting.rewrite import Rewrite, Rewritten

_NAME = "sufficient statistics"
# Gradients on fewer numbers cost less, over a whole fit, than the statistics take to compile.
MUCH_DATA = 30_000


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
class Summarised(Wrapping):
    """The coordinates `inner`, with one site scored from its `Statistics`."""

    regression: Regression

    def sites(self, model: Model, position: Any, data: Batch) -> dict[str, Site]:
        # Nothing reads what the model computes for the rows, so the compiler drops it.
        sites, (name, sparsity, learns_scale) = (
            self.inner.sites(model, position, data),
            self.regression,
        )
        known: Statistics = data.state(Statistics)
        fit = known.at(sparsity.pack({n: sites[n].unconstrained for n in sparsity.names}))
        scale = jnp.sum(core(sites[name].distribution).scale) if learns_scale else 1.0
        total = fit / scale**2 - known.total_weight * jnp.log(scale) - known.log_normaliser
        return sites | {name: factor_site(total)}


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
    solution = centre + correlate(factor, whiten(factor, gradient))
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


def work_of(bound: BoundModel) -> int:
    """About how many numbers one evaluation of the density holds."""
    if not isinstance(bound.coordinates, Summarised):
        return data_size(bound)
    return bound.size + _cost(bound.coordinates.regression.sparsity)


def _cost(sparsity: Sparsity) -> int:
    return sparsity.size * sparsity.num_probes


def regressions(bound: BoundModel) -> tuple[Regression, ...]:
    """The ways to hold the target's statistics that would pay, best first."""
    return analysis_of(bound).shared("regressions", lambda: _find_regressions(bound))


def _find_regressions(bound: BoundModel) -> tuple[Regression, ...]:
    name, analysis = bound.structure.target or "", analysis_of(bound)
    if name not in bound.structure.row_sites or bound.structure.sites[name].family != "Normal":
        return ()
    if data_size(bound) <= MUCH_DATA:
        return ()
    mean, scale, observed = analysis.degrees.degrees(bound.layout).normals[name]
    is_one_number = analysis.degrees.shapes.normals[name][1].size == 1
    if mean != 1 or observed or (scale and not is_one_number):
        return ()
    used = [n for n in bound.layout if analysis.degrees.degrees([n]).normals[name][0]]
    layouts = [grouped_by(bound.layout, axes, used) for axes in [{}, *analysis.groups(used)[:1]]]
    return tuple(
        Regression(name, sparsity, bool(scale))
        for sparsity in sorted(layouts, key=_cost)
        if sparsity.width <= MAX_WIDTH
        and sparsity.border <= MAX_BORDER
        and _cost(sparsity) < data_size(bound) / 2
    )


def _summarise(original: BoundModel, bound: BoundModel, attempt: int) -> Rewritten | Finding:
    for regression in regressions(original)[attempt:] if bound.dtype == np.float64 else ():
        if statistics := sufficient_statistics(bound, regression, reference_position(original)):
            moved = replace(
                bound, coordinates=Summarised(bound.layout, bound.coordinates, regression)
            )
            claim = f"the rows of {regression.site!r} were scored by their sufficient statistics"
            return Rewritten(moved.with_state(statistics), Finding(_NAME, claim))
    return Finding(_NAME, "the target is not a normal with a linear mean, on many rows in float64")


SUMMARISE = Rewrite(_NAME, frozenset({"rows"}), _summarise, lambda bound: bool(regressions(bound)))
