"""A fit's draws, and all that is evaluated at them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._families.linearisation import free_parameters
from bayesuq._families.wrappers import core
from bayesuq._jaxpr.origins import NETWORK
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.sites import Site
from bayesuq._model.source import Batch

# Arrays with an entry per draw and row outgrow memory long before the fit does.
MAX_VALUES = 100_000_000
_MAX_COPIED = 50_000_000


@dataclass(frozen=True, eq=False)
class Draws:
    """Equally weighted draws, always in the model's own unconstrained coordinates.

    Attributes:
        positions: (draws, size), chain after chain.
        markov: Whether they come from Markov chains.
        anchors: (anchors, size) points at which predictions are linearised, if they are.
        anchor_index: (draws,) each draw's anchor.
        sample_stats: (draws,) arrays under ArviZ's names.
        log_q: (draws,) the log density, up to a constant, of the approximation that gave them.
    """

    positions: np.ndarray
    num_chains: int = 1
    markov: bool = False
    anchors: np.ndarray | None = None
    anchor_index: np.ndarray | None = None
    sample_stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    log_q: np.ndarray | None = None

    def points(self, indices: Any = slice(None)) -> Any:
        """What `sites_at_draw` takes, stacked: positions, with their anchors if they have any."""
        if self.anchors is None or self.anchor_index is None:
            return self.positions[indices]
        return self.positions[indices], self.anchors[self.anchor_index[indices]]


def site_values(
    bound: BoundModel, position: Any, data: Batch, *, sites: tuple[str, ...]
) -> list[Any]:
    values = bound.constrain(position, data)
    return [values[name] for name in sites]


def has_deterministic(bound: BoundModel) -> bool:
    """If so, its sites must not be evaluated on padded rows."""
    return any(site.role == "deterministic" for site in bound.structure.sites.values())


def kept_sites(bound: BoundModel, num_draws: int) -> tuple[str, ...]:
    """The latent sites, and the deterministic ones that are small enough to keep."""
    return tuple(
        name
        for name, site in bound.structure.sites.items()
        if site.role == "latent"
        or (site.role == "deterministic" and num_draws * math.prod(site.shape) <= MAX_VALUES)
    )


def constrained_draws(
    bound: BoundModel, positions: np.ndarray
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Latent and deterministic sites, (draws, ...), and those that are too large to keep."""
    kept = kept_sites(bound, len(positions))
    found = _views(bound, positions) if positions.size > _MAX_COPIED else {}
    computed = tuple(name for name in kept if name not in found)
    found |= zip(computed, at_positions(bound, site_values, positions, sites=computed), strict=True)
    omitted = [name for name in kept_sites(bound, 0) if name not in kept]
    return {name: found[name] for name in kept}, omitted


def _views(bound: BoundModel, positions: np.ndarray) -> dict[str, np.ndarray]:
    """Normal sites are their own unconstrained values, so a large fit need not hold them twice."""
    views = {}
    for name, block in bound.layout.items():
        if bound.structure.sites[name].family in ("Normal", "MultivariateNormal"):
            views[name] = positions[:, block.start : block.stop].reshape(-1, *block.shape)
            views[name].flags.writeable = False  # Predictions read the same memory.
    return views


def log_priors(bound: BoundModel, positions: np.ndarray) -> dict[str, np.ndarray]:
    """The log prior density of each latent site's constrained value, (draws, ...)."""
    return at_positions(bound, _log_priors, positions)


def _log_priors(bound: BoundModel, position: Any, data: Batch) -> dict[str, Any]:
    sites = bound.sites(position, data)
    return {name: sites[name].log_prob for name in bound.layout}


def site_draws(bound: BoundModel, draws: Draws) -> tuple[dict[str, np.ndarray], list[str]]:
    """What `Posterior.draws` holds, and a note on each kind of deterministic site left out."""
    values, too_large = constrained_draws(bound, draws.positions)
    computed = tuple(name for name in values if name not in bound.layout)
    unmatched = []
    if draws.anchors is not None and computed:
        found = at_positions(bound, _as_predicted, draws.points(), sites=computed)
        for name, (value, matches) in found.items():
            if matches.all():
                values[name] = value
            elif NETWORK in bound.structure.sites[name].value_from:
                unmatched.append(name)
                del values[name]
    reasons = (
        (too_large, f"it would take over {MAX_VALUES:,} numbers. Use predict, or fewer draws"),
        (unmatched, "the network is linearised only in the likelihood's parameters. Use predict"),
    )
    return values, [
        f"The deterministic {' and '.join(map(repr, left_out))} is left out of the draws, since "
        f"{reason}."
        for left_out, reason in reasons
        if left_out
    ]


def sites_at_draw(bound: BoundModel, point: Any, data: Batch) -> dict[str, Site]:
    """The unweighted sites at one of `Draws.points`, linearised as predictions are."""
    data = data.unweighted()
    if not isinstance(point, tuple):
        return bound.sites(point, data)
    position, anchor = point

    def parameters(point: Any) -> list[Any]:
        sites = bound.sites(point, data)
        return [free_parameters(sites[name].distribution)[0] for name in bound.structure.row_sites]

    free, change = jax.jvp(parameters, (anchor,), (position - anchor,))
    sites, at_anchor = bound.sites(position, data), bound.sites(anchor, data)
    for name, moved in zip(
        bound.structure.row_sites, jax.tree.map(jnp.add, free, change), strict=True
    ):
        rebuild = free_parameters(at_anchor[name].distribution)[1]
        sites[name] = replace(sites[name], distribution=rebuild(moved))
    return sites


def _as_predicted(
    bound: BoundModel, point: Any, data: Batch, *, sites: tuple[str, ...]
) -> dict[str, tuple[Any, Any]]:
    """Each site's linearised value, and whether it has one: whether it is a row parameter."""

    def parameters(point: Any) -> list[Any]:
        found, forms = sites_at_draw(bound, point, data), []
        for name in bound.structure.row_sites:
            base = core(found[name].distribution)
            forms += [base, free_parameters(base)[0], getattr(base, "probs", None)]
        return jax.tree.leaves(forms)

    # At the anchor no parameter is saturated, and linearising changes none of them.
    at_anchor, raw = bound.constrain(point[1], data), bound.constrain(point[0], data)
    pairs = list(zip(parameters((point[1], point[1])), parameters(point), strict=True))
    found = {}
    for name in sites:
        value, matches = raw[name], jnp.array(False)
        for before, after in pairs:
            if jnp.size(before) == value.size and jnp.issubdtype(value.dtype, jnp.floating):
                same = jnp.allclose(jnp.ravel(before), at_anchor[name].ravel())
                value, matches = (
                    jnp.where(same, jnp.reshape(after, value.shape), value),
                    matches | same,
                )
        found[name] = value, matches
    return found
