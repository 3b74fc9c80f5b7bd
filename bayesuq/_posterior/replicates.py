"""The training data as the model would draw it again, given each draw's latent values."""

import zlib
from typing import Any

import jax
import numpy as np

from bayesuq._analysis.minibatches import factors_of_rows
from bayesuq._families.wrappers import can_sample
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.sites import Site
from bayesuq._model.source import Batch
from bayesuq._posterior.draws import sites_at_draw
from bayesuq._queries.other_terms import spares_scored_rows
from bayesuq._queries.selection import on_rows
from bayesuq._runtime.programs import tracing
from bayesuq._seeds import split_key


def reshaping_factor(bound: BoundModel) -> str | None:
    """A factor that may truncate or tilt the rows' distribution, as one for censoring does not."""
    if not (
        bound.structure.row_sites
        and any(s.role == "factor" for s in bound.structure.sites.values())
    ):
        return None
    return next(
        (n for n in factors_of_rows(bound) if not bound.derived(spares_scored_rows, n)), None
    )


def stepwise(site: Site) -> Site:
    """A site that ran inside `scan`, as one over all its steps, each given the real past."""
    return on_rows(site, np.arange(len(site.value))) if site.scanned else site


def replicable_sites(bound: BoundModel) -> tuple[str, ...]:
    """The observed sites whose distribution can be sampled, and is all that is said of them."""
    facts, found = bound.structure.sites, []
    incomplete = bound.structure.row_sites if reshaping_factor(bound) else ()

    def look(position: Any, data: Batch) -> None:
        for name, site in bound.sites(position, data).items():
            is_data = site.role == "observed" and not names(facts[name].value_from, "latent")
            if is_data and name not in incomplete:
                found.extend([name] if can_sample(stepwise(site).outcome[0]) else [])

    with tracing(bound.dtype):
        jax.eval_shape(look, np.zeros(bound.size, bound.dtype), bound.data)
    return tuple(found)


def replicate(name: str, site: Site, key: Any) -> Any:
    """A value drawn from an observed site's distribution, before any censoring."""
    return stepwise(site).outcome[0].sample(jax.random.fold_in(key, zlib.crc32(name.encode())))


def replicates(bound: BoundModel, points: Any, key: np.ndarray) -> dict[str, np.ndarray]:
    """(draws, ...) for each of `replicable_sites`. `points` are as `Draws.points` gives them."""
    sites = bound.derived(replicable_sites)
    keys = split_key(key, len(jax.tree.leaves(points)[0]))
    return at_positions(bound, _replicates, (points, keys), sites=sites) if sites else {}


def _replicates(
    bound: BoundModel, inputs: Any, data: Batch, *, sites: tuple[str, ...]
) -> dict[str, Any]:
    point, key = inputs
    found = sites_at_draw(bound, point, data)
    return {name: replicate(name, found[name], key) for name in sites}
