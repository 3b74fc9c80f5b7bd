"""Latents that no fitted row depends on, such as the effect of a group that was held out.

Given the others they follow their prior, whatever a method made of them: an optimiser leaves them
at its peak. So they are drawn afresh.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._conditioning.conditional import Given
from bayesuq._conditioning.forward import Forward
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.source import Batch
from bayesuq._posterior.draws import Draws
from bayesuq._seeds import split_key

_LEAST_DRAWS = 8192
_MOST_VALUES = 20_000_000


def find_unseen(bound: BoundModel, positions: np.ndarray) -> np.ndarray:
    """(size,) the elements on which neither the data nor any other element depends."""
    seen = np.zeros(bound.size, bool)
    for name, block in bound.layout.items():
        seen[block.start : block.stop] = not _can_redraw(bound, name)
    point = positions[-1].astype(bound.dtype)
    # Away from a mode, where a gradient could vanish by chance.
    point += 0.01 * np.cos(np.arange(bound.size))
    program = bound.compile(_gradient, point, seen, bound.data, quick=True)
    while True:
        wider = seen | (program.numpy(point, seen, bound.data) != 0)
        for name, block in bound.layout.items():
            # An event's elements are tied together, as in a multivariate normal.
            events = _events(bound, name, wider[block.start : block.stop])
            events |= events.any(axis=-1, keepdims=True)
        if wider.all() or (wider == seen).all():
            return ~wider
        seen = wider


def with_unseen_redrawn(
    bound: BoundModel, draws: Draws, unseen: np.ndarray, key: np.ndarray
) -> Draws | None:
    """Many draws with those elements from their prior; `None` if they prove to matter after all."""
    total = len(draws.positions)
    repeats = max(1, min(_LEAST_DRAWS, _MOST_VALUES // bound.size) // total)
    index = np.tile(np.arange(total), repeats)
    masks = np.broadcast_to(unseen, (len(index), bound.size))
    inputs = draws.positions[index], masks, split_key(key, len(index))
    positions, before, after = at_positions(bound, _redrawn, inputs)
    if not (np.isfinite(positions).all() and np.allclose(before, after, 1e-6, 1e-6)):
        return None
    anchor_index = None if draws.anchor_index is None else draws.anchor_index[index]
    return replace(Draws(positions), anchors=draws.anchors, anchor_index=anchor_index)


def _can_redraw(bound: BoundModel, name: str) -> bool:
    facts = bound.structure.sites[name]
    return facts.can_sample and not (facts.scanned or facts.values)


def _events(bound: BoundModel, name: str, flat: Any) -> Any:
    """A site's elements as (*batch, elements of one event)."""
    return flat.reshape(*bound.structure.sites[name].batch_shape, -1)


def _seen_density(bound: BoundModel, position: Any, seen: Any, data: Batch) -> jax.Array:
    """The log density without the priors of the unseen elements."""
    sites = bound.sites(position, data)
    terms = bound.add_up(sites)
    priors = [
        jnp.where(_events(bound, name, block.read(seen))[..., 0], sites[name].log_prob, 0).sum()
        for name, block in bound.layout.items()
        if block.stop > block.start
    ]
    return terms.rows + terms.rest + sum(priors)


def _gradient(bound: BoundModel, position: Any, seen: Any, data: Batch) -> jax.Array:
    return jax.grad(_seen_density, argnums=1)(bound, position, seen, data)


def _redrawn(bound: BoundModel, inputs: Any, data: Batch) -> tuple[Any, ...]:
    position, unseen, key = inputs

    masks = {
        name: _events(bound, name, block.read(unseen))[..., 0]
        for name, block in bound.layout.items()
        if _can_redraw(bound, name) and block.stop > block.start
    }
    given = Given.at(bound, position, data)
    moved = given.position(Forward(unseen=masks).draw(given, key))
    before, after = (_seen_density(bound, point, ~unseen, data) for point in (position, moved))
    return moved, before, after
