"""Observed sites that later ones read, and whose values are drawn or fixed rather than given."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._families.wrappers import can_sample
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site
from bayesuq._queries.outcomes import observed
from bayesuq._queries.paths import Feedback
from bayesuq._queries.query import Query
from bayesuq._queries.window import Window


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SimulatedInputs:
    """Writes each site's value into its argument, and runs the model again.

    So it does not matter whether the model reads the site or the argument, and statistics of that
    argument keep their training values.

    Attributes:
        ways_back: For each site, how its value becomes its argument.
        fixed: The values of those that are not drawn.
    """

    ways_back: Mapping[str, Feedback]
    fixed: Mapping[str, Any]
    paths_at_once: ClassVar[None] = None

    def site(self, window: Window, bound: BoundModel, position: Any, *keys: Any) -> Site:
        sites = self.sites(window, bound, position, *keys)
        return sites[window.target] if window.wanted is None else window.pick(sites)

    def sites(
        self, window: Window, bound: BoundModel, position: Any, *keys: Any
    ) -> dict[str, Site]:
        for name in (n for n in bound.structure.sites if n in self.ways_back):
            site, way = window.sites(bound, position, *keys)[name], self.ways_back[name]
            if name in self.fixed:
                rows = slice(None) if window.wanted is None else window.wanted
                value = jnp.asarray(site.value, float).at[rows].set(self.fixed[name])
            elif can_sample(site.outcome[0]):
                key = jax.random.fold_in(keys[1], zlib.crc32(name.encode()))
                value = site.outcome[0].sample(key)
            else:
                raise _cannot(name, "its distribution has no sampler")
            kind = window.arguments.arrays[way.argument].dtype
            column = way.as_argument(value).astype(kind if site.distribution.is_discrete else float)
            window = replace(window, arguments=window.arguments.updated({way.argument: column}))
        return window.sites(bound, position, *keys)


def with_simulated(
    bound: BoundModel, query: Query, drawn: Sequence[str], fixed: Mapping[str, Any] | None = None
) -> Query:
    """The query, with these further sites drawn, or fixed."""
    fixed = fixed or {}
    ways = {name: bound.derived(_way_back, name) for name in (*drawn, *fixed)}
    if not ways:
        return query

    def edit(window: Window) -> Window:
        earlier = window.conditional or SimulatedInputs({}, {})
        if not isinstance(earlier, SimulatedInputs):
            raise _cannot(min(ways), "the model's rows depend on each other")
        inputs = SimulatedInputs({**earlier.ways_back, **ways}, {**earlier.fixed, **fixed})
        return replace(with_statistics_held(bound, window), conditional=inputs)

    return replace(query.edited(edit), has_row_latents=query.has_row_latents or bool(drawn))


def with_statistics_held(bound: BoundModel, window: Window) -> Window:
    """A window on the fitted rows, ready for compiled code to change its arguments."""
    rows = rows_of(bound)
    size = len(window.arguments.values[rows.arguments.arrays[0]])
    if window.statistics_from is not None or rows.is_proved or size != rows.size:
        return window
    return replace(window, statistics_from=window.arguments, same_size=rows.size)


def _way_back(bound: BoundModel, site: str) -> Feedback:
    own = bound.structure.observed_arguments([site])
    if rows_of(bound).kind == "series":
        raise _cannot(site, "the model's rows depend on each other")
    if len(own) == 1 and own <= bound.arguments.arrays.keys():
        value = np.ma.filled(observed(bound.aimed_at(site)).astype(float), np.nan)
        if way := Feedback.find(min(own), bound.arguments.arrays[min(own)], value, np.zeros(0)):
            return way
    raise _cannot(site, "its value cannot be turned back into one argument")


def _cannot(site: str, claim: str) -> Exception:
    finding = Finding("predict", claim, remedy="Pass its values in the data")
    return finding.refusal(f"Cannot simulate or fix site {site!r}, since")
