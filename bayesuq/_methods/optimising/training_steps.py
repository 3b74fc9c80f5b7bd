"""The compiled parts of training: Adam's steps, and the statistics that a network ends with."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bayesuq._analysis.minibatches import augmented, minibatch
from bayesuq._methods.optimising.adam import adam_step
from bayesuq._methods.optimising.objective import Loss, Member, take
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site
from bayesuq._rewriting.training import has_statistics, in_training

_MAX_MOMENTUM = 0.9999
_BATCHES_BEFORE_SCORING = 2


def _with_updates(bound: BoundModel, position: jax.Array, sites: Mapping[str, Site]) -> jax.Array:
    for name, block in bound.layout.items():
        if (updated := sites[name].updated) is not None:
            position = position.at[block.start : block.stop].set(updated.astype(float).ravel())
    return position


def settled(bound: BoundModel, position: jax.Array, indices: Any, data: Any) -> jax.Array:
    """The position with running statistics that are the mean of those of (batches, size) rows.

    A running average trails the weights by hundreds of steps. But its update is linear, so one
    Newton step goes to where it would come to rest, whatever its momentum.
    """

    def at_rest(rows: Any) -> jax.Array:
        batch = data if rows is None else minibatch(bound, data, rows)
        # Predictions run without dropout, but the statistics that trained the weights had it.
        batch = in_training(bound, batch, jnp.uint32(0 if rows is None else rows[0]))
        position_of = {name: block.read(position) for name, block in bound.layout.items()}
        names = [n for n, s in bound.sites(position, batch).items() if s.updated is not None]

        def update(state: dict[str, Any]) -> dict[str, Any]:
            sites = bound.sites(_joined(position_of | state), batch)
            return {name: sites[name].updated.astype(float) for name in names}

        old = {name: position_of[name] for name in names}
        new, kept = jax.jvp(update, (old,), (jax.tree.map(jnp.ones_like, old),))

        def rest(old: Any, new: Any, kept: Any) -> Any:
            is_average = (kept > 0) & (kept < _MAX_MOMENTUM)
            return jnp.where(is_average, (new - kept * old) / (1 - kept), new)

        return _joined(position_of | jax.tree.map(rest, old, new, kept))

    if indices is None:
        return at_rest(None)
    return position + (jax.lax.map(at_rest, indices) - position).mean(axis=0)


def _joined(blocks: Mapping[str, Any]) -> jax.Array:
    return jnp.concatenate([block.ravel() for block in blocks.values()])


def steps(
    bound: BoundModel,
    state: tuple[Any, Any],
    schedule: tuple[Any, Any, Any],
    units: jax.Array,
    member: Member,
    watched: tuple[Any, Any] | None,
    data: Any,
    *,
    loss: Loss,
    augment: Callable[..., Any] | None,
) -> tuple[Any, Any]:
    """Steps from a position and Adam's moments, and the log likelihood of the watched rows."""
    own = data if member.row_weights is None else data.reweighted(member.row_weights)

    def step(state: tuple[Any, Any], inputs: tuple[Any, Any, Any]) -> tuple[Any, None]:
        (position, moments), (rate, indices, key) = state, inputs
        batch, seen = own, member
        if indices is not None:
            batch, noise = minibatch(bound, own, indices), member.noise
            seen = member._replace(
                noise=None if noise is None else noise.of_rows(bound.structure.row_sites, indices),
                leverages=take(member.leverages, indices),
            )
        if augment is not None:
            batch = augmented(bound, batch, augment, key)
        batch = in_training(bound, batch, key[0])

        def objective(point: jax.Array) -> tuple[jax.Array, jax.Array]:
            sites = bound.sites(point, batch)
            return loss(bound, point, batch, seen, sites), _with_updates(bound, point, sites)

        (value, position), gradient = jax.value_and_grad(objective, has_aux=True)(position)
        update, moments = adam_step(gradient, moments)
        # A NaN loss can have a finite gradient; it must not go unseen.
        position = jnp.where(jnp.isnan(value), jnp.nan, position - rate * units * update)
        return (position, moments), None

    state, _ = jax.lax.scan(step, state, schedule)
    if watched is None:
        return state, None
    (weights, indices), position = watched, state[0]
    if has_statistics(bound):
        position = settled(bound, position, take(schedule[1], slice(_BATCHES_BEFORE_SCORING)), data)
    batch = data if weights is None else data.reweighted(weights)
    batch = batch if indices is None else minibatch(bound, batch, indices)
    terms = bound.terms(position, batch)
    return state, terms.rows + (0 if bound.structure.row_sites else terms.rest)
