"""Fitted rows whose missing outcomes other rows read, so that those rows are evidence of them."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesuq._analysis.degrees import trace_polynomials
from bayesuq._errors import InferenceWarning
from bayesuq._families.wrappers import core
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._model.missing import OBSERVED, UNOBSERVED
from bayesuq._model.sites import Site
from bayesuq._model.source import Batch
from bayesuq._queries.query import NewRows, Window
from bayesuq._queries.selection import on_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Smoothing(Window):
    """The training rows, where each missing outcome is given all else in the draw.

    The density must be quadratic in those outcomes, which makes each one's conditional normal.

    Attributes:
        gaps: Their flat indices in the target's value.
    """

    gaps: Any = None
    paths_at_once = None

    def site(self, bound: BoundModel, position: Any, member_key: Any, row_key: Any) -> Site:
        """The target on the rows wanted. Its value is a sample, which keeps the draw's gaps."""
        site = _on_all_rows(bound, position, self)
        normal, shape = core(site.distribution), site.value.shape
        places = bound.layout[_imputing(self.target)].start + self.gaps

        def density(imputed: Any) -> Any:
            return bound.log_density(position.at[places].set(imputed), Batch(self.arguments))

        def filled(array: Any, at_gaps: Any) -> Any:
            flat = jnp.broadcast_to(array, shape).ravel().astype(position.dtype)
            return flat.at[self.gaps].set(at_gaps).reshape(shape)

        imputed = position[places]
        slope, product = jax.linearize(jax.grad(density), imputed)
        precision = -jnp.diagonal(jax.vmap(product)(jnp.eye(len(places), dtype=position.dtype)))
        loc = filled(normal.loc, imputed + slope / precision)
        scale = filled(normal.scale, precision**-0.5)
        sample = filled(loc + scale * jax.random.normal(row_key, shape), imputed)
        return on_rows(Site("observed", sample, dist.Normal(loc, scale)), self.indices)


def _imputing(target: str) -> str:
    return target.removesuffix(OBSERVED) + UNOBSERVED


def _on_all_rows(bound: BoundModel, position: Any, window: Window) -> Site:
    site = window.sites(bound, position)[window.target]
    return on_rows(site, jnp.arange(len(site.value)))


def _describe(bound: BoundModel, position: Any, window: Window) -> tuple[Any, bool]:
    """Which of the target's values are scored, and whether they are normal."""
    distribution, scored = _on_all_rows(bound, position, window).outcome
    return scored, type(core(distribution)) is dist.Normal


def _is_quadratic(bound: BoundModel, name: str) -> bool:
    density = trace_polynomials(bound, lambda sites: sum(bound.add_up(sites)))
    return bool(density.degrees([name]) == 2)


def with_gaps_smoothed(bound: BoundModel, target: str, rows: NewRows) -> NewRows:
    """The fitted `rows`, with imputed outcomes given later rows too; or a warning."""
    if _imputing(target) not in bound.layout:
        return rows
    inputs = np.zeros(bound.size, bound.dtype), Window(target, bound.arguments)
    scored, is_normal = bound.compile(_describe, *inputs, quick=True).numpy(*inputs)
    if scored.all():
        return rows
    if not (is_normal and _is_quadratic(bound, _imputing(target))):
        message = (
            "Each missing outcome is predicted from the rows before it alone. Its values given "
            f"all rows are in posterior.draws[{target.removesuffix(OBSERVED)!r}]."
        )
        warnings.warn(message, InferenceWarning, stacklevel=7)
        return rows

    def present(arguments: Arguments, indices: np.ndarray) -> Window:
        return Smoothing(target, arguments, indices, gaps=np.flatnonzero(~scored))

    return replace(rows, present=present, has_paths=True)
