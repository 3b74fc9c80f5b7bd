"""A fit's draws, and all that is evaluated at them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.linearisation import free_parameters
from bayesuq._model.sites import Site, per_row
from bayesuq._model.source import Batch

# Arrays with an entry per draw and row outgrow memory long before the fit does.
MAX_VALUES = 100_000_000


@dataclass(frozen=True, eq=False)
class Draws:
    """Equally weighted draws, always in the model's own unconstrained coordinates.

    Attributes:
        positions: (draws, size), chain after chain.
        markov: Whether they come from Markov chains.
        anchors: (anchors, size) points at which predictions are linearised, if they are.
        anchor_index: (draws,) each draw's anchor.
        sample_stats: (draws,) arrays under ArviZ's names.
    """

    positions: np.ndarray
    num_chains: int = 1
    markov: bool = False
    anchors: np.ndarray | None = None
    anchor_index: np.ndarray | None = None
    sample_stats: Mapping[str, np.ndarray] = field(default_factory=dict)


def site_values(
    bound: BoundModel, position: Any, data: Batch, *, sites: tuple[str, ...]
) -> list[Any]:
    values = bound.constrain(position, data)
    return [values[name] for name in sites]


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
    values = at_positions(bound, site_values, positions, sites=kept)
    omitted = [name for name in kept_sites(bound, 0) if name not in kept]
    return dict(zip(kept, values, strict=True)), omitted


def _linearised_sites(
    bound: BoundModel, position: Any, anchor: Any, data: Batch
) -> dict[str, Site]:
    """The sites at a position, with the rows' distributions linearised as predictions are."""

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


def _log_likelihoods(bound: BoundModel, position: Any, data: Batch) -> dict[str, Any]:
    if isinstance(position, tuple):
        sites = _linearised_sites(bound, position[0], position[1], Batch(data.arguments))
    else:
        sites = bound.sites(position, Batch(data.arguments))
    return {
        name: per_row(site.log_prob, len(site.value))
        if name in bound.structure.row_sites
        else site.log_prob
        for name, site in sites.items()
        if site.role == "observed"
    }


def _observations(bound: BoundModel, position: Any, data: Batch) -> dict[str, Any]:
    return {
        name: (site.value, jnp.broadcast_to(site.mask, site.log_prob.shape))
        for name, site in bound.sites(position, data).items()
        if site.role == "observed"
    }


def pointwise(
    bound: BoundModel,
    draws: Draws,
    max_values: int,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each observed site's value, and its unweighted log likelihoods, (draws, ...), if few enough.

    Masked rows are left out of both: a log likelihood of zero would pass for a perfect prediction.
    """
    positions: Any = draws.positions
    inputs = (positions[0].astype(bound.dtype), bound.data)
    found = bound.compile(_observations, *inputs, quick=True).numpy(*inputs)
    observed = {name: value for name, (value, _) in found.items()}
    num_values = len(positions) * sum(mask.size for _, mask in found.values())
    fits = 0 < num_values <= max_values
    if draws.anchors is not None:
        positions = positions, draws.anchors[draws.anchor_index]
    scores = at_positions(bound, _log_likelihoods, positions) if fits else {}
    for name in bound.structure.row_sites:
        value, mask = found[name]
        counted = mask.reshape(len(value), -1).any(axis=1)
        if not counted.all():
            observed[name] = value[counted]
            if scores:
                scores[name] = scores[name][:, counted]
    return observed, scores
