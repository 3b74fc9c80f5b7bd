"""Optimised starting points for microcanonical chains, each found from a start of its own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bayesuq._methods.optimising.newton import Status
from bayesuq._methods.optimising.objective import Loss, Objective
from bayesuq._methods.optimising.optimise import NEWTON_LIMIT, is_positive_definite, minimise
from bayesuq._methods.sampling.microcanonical import Chain
from bayesuq._methods.sampling.whitening import Whitening
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import data_size
from bayesuq._model.starts import initial_positions
from bayesuq._progress import bar
from bayesuq._runtime.threads import map_members

# Enough to fit the signal. Any longer and a network fits the noise, which the chain must undo.
_ADAM_STEPS = 500
_LEARNING_RATE = 0.03
_MAX_DIRECTIONS = 256
_NEGLIGIBLE = 20.0


def scattered_chains(bound: BoundModel, key: np.ndarray, count: int) -> list[Chain]:
    """Chains at random points, where a steep gradient is the only sign of a narrow coordinate."""
    return [
        Chain.at(start, Whitening.diagonal(np.maximum(np.abs(gradient), 1.0) ** -0.5))
        for start in initial_positions(bound, key, count)
        for gradient in [bound.value_and_grad(start)[1].astype(float)]
    ]


def chains_at_modes(
    bound: BoundModel, key: np.ndarray, count: int, temperature: float
) -> list[Chain] | None:
    """Chains at modes, whitened by the curvature there; `None` if no mode is within reach.

    Separate searches let the chains disagree when there are several modes that matter.
    """
    if bound.size > NEWTON_LIMIT:
        return None
    bound = bound.astype("float64")
    objective, only = Objective(bound, Loss()), np.zeros(1, int)
    found = []
    for start in initial_positions(bound, key, count):
        optimum = minimise(objective, start[None], only)
        hessian = objective.hessians(optimum.positions, only)[0] / temperature
        if optimum.status[0] == Status.CONVERGED and is_positive_definite(hessian):
            whitening = _whitening_of(hessian)
            mass = whitening.log_volume - optimum.losses[0] / temperature
            found.append((mass, optimum.positions[0], whitening))
    if not found:
        return None
    least = max(mass for mass, *_ in found) - _NEGLIGIBLE
    modes = [(position, whitening) for mass, position, whitening in found if mass > least]
    return [Chain.at(*modes[index % len(modes)]) for index in range(count)]


def _whitening_of(precision: np.ndarray) -> Whitening:
    scale = np.diag(precision) ** -0.5
    curvatures, directions = np.linalg.eigh(precision * np.outer(scale, scale))
    stretch = np.maximum(curvatures, np.finfo(float).eps) ** -0.5
    kept = np.argsort(-np.abs(np.log(stretch)))[:_MAX_DIRECTIONS]
    return Whitening(scale, directions.T[kept], stretch[kept])


def trained_chains(bound: BoundModel, key: np.ndarray, count: int) -> list[Chain]:
    """Chains at networks that Adam trained briefly from small weights."""
    # A scale that is optimised along with the weights under it shrinks both to zero.
    held = frozenset().union(
        *(bound.structure.sites[name].parents - {name} for name in bound.layout)
    )
    rates = np.full(bound.size, _LEARNING_RATE, bound.dtype)
    for name in held:
        rates[bound.layout[name].start : bound.layout[name].stop] = 0
    members = []
    for start in initial_positions(bound, key, count):
        small = start / 4
        value, gradient = bound.value_and_grad(small)
        start = small if np.isfinite(value) and np.isfinite(gradient).all() else start
        moments = optax.ScaleByAdamState(np.int32(0), np.zeros_like(start), np.zeros_like(start))
        members.append((start, start, moments))
    # A network's gradient costs about as much as its weights times its rows.
    cost = bound.size * (bound.num_rows or data_size(bound))
    length = int(np.clip(10**8 // cost, 1, 100))
    program = bound.compile(_adam, bound.data, rates, members[0], np.zeros(2, np.int32))
    with bar("optimising", _ADAM_STEPS) as progress:
        for done in range(0, _ADAM_STEPS, length):
            limits = np.array([done, min(done + length, _ADAM_STEPS)], np.int32)
            members = map_members(
                lambda member, limits=limits: program.numpy(bound.data, rates, member, limits),  # type: ignore[misc]
                members,
            )
            progress(int(limits[1]) - done)
    return [Chain.at(sound, Whitening.diagonal(np.ones(bound.size))) for _, sound, _ in members]


def _adam(bound: BoundModel, data: Any, rates: jax.Array, member: Any, limits: jax.Array) -> Any:
    """Steps of a member: its position, its last one with a finite density, and Adam's moments."""
    adam = optax.scale_by_adam(b2=0.99)

    def step(index: jax.Array, member: Any) -> Any:
        position, sound, moments = member
        value, gradient = jax.value_and_grad(bound.log_density)(position, data)
        finite = jnp.isfinite(value) & jnp.isfinite(gradient @ gradient)
        sound = jnp.where(finite, position, sound)
        update, moments = adam.update(jnp.where(finite, gradient, 0), moments)
        return sound + rates * (1 - index / _ADAM_STEPS) * update, sound, moments

    return jax.lax.fori_loop(limits[0], limits[1], step, member)
