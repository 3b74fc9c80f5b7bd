"""Langevin dynamics on minibatch gradients, in whitened coordinates.

The integrator is BAOAB (Leimkuhler and Matthews 2013). Given exact gradients it samples a Gaussian
exactly at any stable step size, and with infinite friction it is overdamped Langevin dynamics.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._methods.sampling.tempering import tempered_log_density
from bayesuq._methods.sampling.whitening import Whitening, unwhiten
from bayesuq._model.bound import BoundModel
from bayesuq._model.minibatches import augmented, minibatch
from bayesuq._runtime.threads import run_to_end

Augment = Callable[[jax.Array, dict[str, jax.Array]], dict[str, jax.Array]]

# Velocities are standard normal, so a sound step never changes one by this much.
_MAX_KICK = 8.0
_NUM_SEGMENTS = 8


@dataclass(eq=False)
class Walker:
    """One chain. `anchor` is where control variates are exact, or `None` without them."""

    position: np.ndarray
    velocity: np.ndarray
    whitening: Whitening
    anchor: np.ndarray | None
    random: np.random.Generator
    step_size: float = 0.0


class Schedule(NamedTuple):
    """What each step does.

    Attributes:
        factors: (steps,) multiply the step size.
        heated: (steps,) whether noise is injected.
        counted: (steps,) whether the step belongs to the sample.
        kept: (draws,) the increasing numbers of the steps that are stored.
    """

    factors: np.ndarray
    heated: np.ndarray
    counted: np.ndarray
    kept: np.ndarray

    @classmethod
    def constant(cls, num_steps: int, num_draws: int) -> "Schedule":
        """Equal steps, at least one for each draw."""
        num_steps = max(num_steps, num_draws)
        every = np.ones(num_steps, bool)
        kept = np.arange(1, num_draws + 1) * num_steps // num_draws - 1
        return cls(np.ones(num_steps), every, every, kept)


@dataclass(frozen=True, eq=False)
class Walk:
    """What the chains did. Every array leads with an axis of chains.

    Attributes:
        positions: (draws, size).
        gradients: (draws, size) minibatch gradients there, if they were asked for.
        moments: (segments, 4, size) whitened means of z, g, z * g and g * g over counted steps.
        faults: (steps,) 0 for a sound step, 1 if its kick was clipped, 2 if it was undone.
    """

    positions: np.ndarray
    gradients: np.ndarray
    moments: np.ndarray
    faults: np.ndarray


@dataclass(frozen=True, eq=False)
class Dynamics:
    """The dynamics of one problem. `batch_size` is `None` to use all rows at every step."""

    bound: BoundModel
    batch_size: int | None
    augment: Augment | None
    friction: float
    temperature: float

    def advance(
        self,
        walkers: list[Walker],
        schedule: Schedule,
        progress: Callable[[int], object],
        *,
        keep_gradients: bool = False,
    ) -> Walk:
        """Take every walker through the schedule."""
        count, size, draws = len(walkers), self.bound.size, len(schedule.kept)
        walk = Walk(
            np.empty((count, draws, size), self.bound.dtype),
            np.empty((count, draws, size if keep_gradients else 0)),
            np.zeros((count, min(_NUM_SEGMENTS, schedule.counted.sum()), 4, size)),
            np.zeros((count, len(schedule.factors)), np.int8),
        )
        pending = [
            _walk(Frame(self, walker), schedule, Walk(*(part[row] for part in vars(walk).values())))
            for row, walker in enumerate(walkers)
        ]
        run_to_end(pending, progress)
        return walk


class Frame:
    """Compiled steps for one walker, in whitened coordinates centred where it now stands."""

    def __init__(self, dynamics: Dynamics, walker: Walker) -> None:
        bound, dtype = dynamics.bound, dynamics.bound.dtype
        self.dynamics, self.walker = dynamics, walker
        work = bound.size * (dynamics.batch_size or bound.num_rows or 1)
        self.capacity = int(np.clip(min(2**17 // bound.size, 2**26 // work), 2, 256))
        control = None
        if walker.anchor is not None:
            control = walker.anchor.astype(dtype), bound.value_and_grad(walker.anchor)[1]
        self._fixed = (
            bound.data,
            walker.position.astype(dtype),
            walker.whitening.operands(dtype),
            control,
            np.array([dynamics.friction, dynamics.temperature], dtype),
        )
        examples = self._arguments(np.zeros((3, bound.size)), *self._blank(0, walker.random))
        self._program = bound.compile(_steps, *examples, augment=dynamics.augment)

    def step(self, state: np.ndarray, sizes: np.ndarray, heated: np.ndarray) -> Any:
        """From a (3, size) state: the next one, and each step's position, gradient and fault."""
        count, random = len(sizes), self.walker.random
        inputs, _ = self._blank(count, random)
        inputs[0][:count] = sizes
        random.standard_normal(out=inputs[1][:count], dtype=inputs[1].dtype)
        inputs[1][:count][~heated] = 0
        state, records = self._program.numpy(*self._arguments(state, inputs, count))
        return state, *(record[:count] for record in records)

    def gradient(self, white: np.ndarray, batch: int) -> np.ndarray:
        """The whitened gradient at a whitened point, on the minibatch that `batch` seeds."""
        state = np.stack([white, 0 * white, white])
        arguments = self._arguments(state, *self._blank(1, np.random.default_rng(batch)))
        return self._program.numpy(*arguments)[1][1][0].astype(float)

    def _blank(self, count: int, random: np.random.Generator) -> tuple[Any, int]:
        """Inputs for `count` steps of size zero on random minibatches."""
        bound, batch_size = self.dynamics.bound, self.dynamics.batch_size
        indices = None
        if batch_size:
            # With replacement, so that a gradient's error does not depend on the chain's past.
            indices = np.zeros((self.capacity, batch_size), np.int32)
            indices[:count] = random.integers(bound.num_rows or 0, size=(count, batch_size))
        keys = random.integers(2**32, size=(self.capacity, 2), dtype=np.uint32)
        noise = np.zeros((self.capacity, bound.size), bound.dtype)
        return (np.zeros(self.capacity, bound.dtype), noise, indices, keys), count

    def _arguments(self, state: np.ndarray, inputs: Any, count: int) -> tuple[Any, ...]:
        return *self._fixed, state.astype(self.dynamics.bound.dtype), inputs, np.int32(count)


def _walk(frame: Frame, schedule: Schedule, walk: Walk) -> Iterator[int]:
    """Fill in one walker's part of a walk, yielding the number of steps after each chunk."""
    walker, whitening = frame.walker, frame.walker.whitening
    origin = np.zeros_like(walker.position)
    state = np.stack([origin, walker.velocity, origin])
    counted = np.cumsum(schedule.counted)
    segments = np.where(schedule.counted, (counted - 1) * len(walk.moments) // counted[-1], -1)
    weights = segments == np.arange(len(walk.moments))[:, None]
    weights = weights / weights.sum(axis=1, keepdims=True)
    for start in range(0, len(segments), frame.capacity):
        part = slice(start, start + frame.capacity)
        sizes = walker.step_size * schedule.factors[part]
        state, white, pulls, walk.faults[part] = frame.step(state, sizes, schedule.heated[part])
        for segment in np.flatnonzero(weights[:, part].any(axis=1)):
            share = weights[segment, part].astype(white.dtype)
            walk.moments[segment] += [share @ x for x in (white, pulls, white * pulls, pulls**2)]
        draws = slice(*np.searchsorted(schedule.kept, [part.start, part.stop]))
        steps = schedule.kept[draws] - start
        walk.positions[draws] = walker.position + whitening.offsets(white[steps])
        if walk.gradients.size:
            walk.gradients[draws] = whitening.gradients(pulls[steps])
        yield len(sizes)
    walker.position = walker.position + whitening.offsets(state[2].astype(float))
    walker.velocity = state[1]


def _steps(
    bound: BoundModel,
    data: Any,
    centre: jax.Array,
    operands: tuple[jax.Array, ...],
    control: tuple[jax.Array, jax.Array] | None,
    settings: jax.Array,
    state: jax.Array,
    inputs: tuple[Any, ...],
    count: jax.Array,
    *,
    augment: Augment | None,
) -> Any:
    """`count` steps. The state is a position, a velocity and the last position that was sound."""
    friction, temperature = settings

    def estimate(white: jax.Array, indices: Any, key: jax.Array) -> jax.Array:
        offset = unwhiten(operands, white)
        batch = data if indices is None else minibatch(bound, data, indices)
        seen = batch if augment is None else augmented(bound, batch, augment, key)
        density = tempered_log_density(bound, centre + offset, seen, temperature)
        if control is None:
            return density
        # This batch errs here much as it does at the anchor (Baker et al. 2019).
        anchor, exact = control
        error = jax.grad(bound.log_density)(anchor, batch) - exact
        return density - jnp.sum(error * offset) / temperature

    def step(index: jax.Array, carry: Any) -> Any:
        (white, velocity, sound), records = carry
        size, noise, indices, key = jax.tree.map(lambda array: array[index], inputs)
        value, gradient = jax.value_and_grad(estimate)(white, indices, key)
        steepest = jnp.max(jnp.abs(gradient))
        finite = jnp.isfinite(value) & jnp.isfinite(steepest)
        fault = jnp.where(finite, size * steepest > _MAX_KICK, 2).astype(jnp.int8)
        white, gradient = jnp.where(finite, white, sound), jnp.where(finite, gradient, 0)
        kicked = jnp.where(finite, velocity, -velocity)
        kicked += jnp.clip(size * gradient, -_MAX_KICK, _MAX_KICK)
        decay = jnp.where(size > 0, friction * size, 0)
        velocity = jnp.exp(-decay) * kicked + jnp.sqrt(-jnp.expm1(-2 * decay)) * noise
        records = [
            r.at[index].set(x) for r, x in zip(records, (white, gradient, fault), strict=True)
        ]
        return (white + size / 2 * (kicked + velocity), velocity, white), records

    blank = jnp.zeros_like(inputs[1])
    records = [blank, blank, jnp.zeros(len(blank), jnp.int8)]
    final, records = jax.lax.fori_loop(0, count, step, (tuple(state), records))
    return jnp.stack(final), records
