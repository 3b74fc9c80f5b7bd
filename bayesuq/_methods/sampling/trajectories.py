"""Hamiltonian transitions under the identity mass matrix, written to compile quickly.

On a small model most of a fit's time goes to compiling the transition, and XLA's time grows with
the number of arrays that a loop carries. So a point of phase space is one vector, and a whole
No-U-Turn tree is one loop over leapfrog steps. The tests compare it with BlackJAX's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesuq._methods.sampling.chains import Chain, WhitenedDensity
from bayesuq._methods.sampling.noise import hash_word, normal, uniform

_DIVERGENT = 1000.0
# A million such weights still add up within float32.
_MAX_LOG_WEIGHT = 70.0
_STATISTICS = ("lp", "energy", "acceptance_rate", "n_steps", "diverging", "step_size")

# From a position to its log density and gradient.
Density = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


class Move(NamedTuple):
    """What is decided before a trajectory starts.

    Attributes:
        word: 32 random bits, from which the transition's coin tosses are made.
        min_states: A tree of fewer states doubles even if it has turned.
        max_states: A tree of this many states doubles no more.
    """

    step_size: Any
    word: Any
    min_states: Any
    max_states: Any


class Transition(NamedTuple):
    """The point that a transition chose, and how its trajectory went."""

    point: jax.Array
    acceptance_rate: jax.Array
    num_steps: jax.Array
    diverged: jax.Array


class HamiltonianControls(NamedTuple):
    """The log step size follows the acceptance rate at the rate `gain`. See also `Move`."""

    gain: Any = 0.0
    target_accept: Any = 0.0
    min_states: Any = 0.0
    max_states: Any = np.inf


class HamiltonianState(NamedTuple):
    point: Any
    step_size: Any

    @property
    def position(self) -> Any:
        return unpack(self.point)[0]

    @property
    def gradient(self) -> Any:
        return unpack(self.point)[2]


@dataclass(frozen=True)
class HamiltonianKernel:
    """A fresh momentum, then a trajectory.

    Attributes:
        trajectory: `no_u_turn` or `fixed_length`.
        length: Its last argument: its most doublings, or its number of steps.
        jitter: Each transition scales the step size by a uniform draw from 1 - jitter to 1.
        max_prolonged: The most states to which a trajectory may be made to run past a U-turn.
    """

    trajectory: Callable[..., Transition]
    length: int
    jitter: float
    max_prolonged: int = 0

    controls: ClassVar = HamiltonianControls
    statistics: ClassVar[tuple[str, ...]] = _STATISTICS
    uses_value_and_grad: ClassVar[bool] = True

    def init(self, chain: Chain) -> HamiltonianState:
        # From so low a density, the first step is accepted at once.
        return HamiltonianState(np.r_[np.zeros(3 * len(chain.position)), -1e30, 0], chain.step_size)

    def step(
        self,
        target: WhitenedDensity,
        key: jax.Array,
        state: HamiltonianState,
        controls: HamiltonianControls,
    ) -> tuple[HamiltonianState, Any]:
        position, _, gradient, log_density, _ = unpack(state.point)
        momentum = normal(key, len(position))
        start = pack(
            position, momentum, gradient, log_density, momentum @ momentum / 2 - log_density
        )
        # The key's own two words are as random as any that are made from it.
        factor = (controls.max_states > 0) * (1 - self.jitter * uniform(key[0]))
        move = Move(factor * state.step_size, key[1], controls.min_states, controls.max_states)
        point, rate, steps, diverged = self.trajectory(
            target.value_and_grad, start, move, self.length
        )
        step_size = state.step_size * jnp.exp(controls.gain * (rate - controls.target_accept))
        values = *unpack(point)[3:], rate, steps, diverged, move.step_size
        return HamiltonianState(point, step_size), values


def pack(position: Any, momentum: Any, gradient: Any, log_density: Any, energy: Any) -> jax.Array:
    """A point, (3 * size + 2,)."""
    return lax.concatenate([position, momentum, gradient, log_density[None], energy[None]], 0)


def unpack(point: Any) -> tuple[Any, ...]:
    """The arguments of `pack`, from (..., 3 * size + 2) points."""
    size = point.shape[-1] // 3
    vectors = (point[..., part * size : (part + 1) * size] for part in range(3))
    return *vectors, point[..., 3 * size], point[..., 3 * size + 1]


def fixed_length(density: Density, start: jax.Array, move: Move, num_steps: int) -> Transition:
    """Leapfrog steps, whose end is accepted or rejected."""
    end = lax.fori_loop(0, num_steps, lambda _, at: _leapfrog(density, at, move.step_size), start)
    error = _energy_error(start, end)
    rate = jnp.minimum(_weight(error), 1)
    chosen = lax.select(uniform(move.word) < rate, end, start)
    return Transition(chosen, rate, jnp.array(num_steps), error > _DIVERGENT)


def no_u_turn(density: Density, start: jax.Array, move: Move, max_depth: int) -> Transition:
    """Multinomial NUTS with biased progressive sampling (Betancourt 2017), built iteratively.

    States are numbered as they are made, from 0, so a doubling runs from one power of two to the
    next. Row `popcount(n)` of `marks` keeps state n for as long as a subtree that began there is
    open (Phan, Pradhan and Jankowiak 2019); row 0 is the tree's far end. Steps always go forward:
    to grow the other way, the ends swap and their momenta flip.
    """
    size = len(start) // 3
    flip = np.repeat([1, -1, 1], [size, size, size + 2]).astype(start.dtype)
    max_states = jnp.minimum(move.max_states, 2**max_depth)

    def step(carry: Any) -> Any:
        (tip, far, candidate, chosen), marks, tally = carry
        made, tree_weight, new_weight, accepted, _, _ = tally
        number = made.astype(np.int32) + 1
        tip = _leapfrog(density, tip, move.step_size)
        error = _energy_error(start, tip)
        diverged = error > _DIVERGENT
        row = lax.population_count(number)
        # Each trailing 1 of the number closes a subtree. Find the smallest one that has turned.
        last_size = (number + 1) & ~number
        turned_size = _smallest_turn(tip, marks, row, last_size, move)
        closes = last_size == number + 1
        spoilt = diverged | ((turned_size <= last_size) & (turned_size <= number))
        ends = spoilt | (closes & ((turned_size == last_size) | (last_size >= max_states)))

        weight = _weight(error)
        new_weight += weight
        toss = hash_word(move.word, 2 * number)
        takes = uniform(toss) * new_weight < weight
        moves = uniform(hash_word(move.word, 2 * number + 1)) * tree_weight < new_weight
        moves &= closes & ~spoilt
        swaps = closes & ((toss & 1) == 1)
        candidate = lax.select(takes, tip, candidate)
        chosen = lax.select(moves, candidate, chosen)
        tip, far = lax.select(swaps, flip * far, tip), lax.select(swaps, flip * tip, far)
        mark = lax.select(closes, far, tip)[: 2 * size]
        marks = lax.dynamic_update_index_in_dim(marks, mark, row * ~closes, 0)
        tally = jnp.stack(
            [
                made + 1,
                tree_weight + closes * new_weight,
                ~closes * new_weight,
                accepted + jnp.minimum(weight, 1),
                diverged,
                ends,
            ]
        )
        return (tip, far, candidate, chosen), marks, tally

    marks = lax.broadcast(start[: 2 * size], (max_depth + 1,))
    tally = np.array([0, 1, 0, 0, 0, 0], start.dtype)
    (*_, chosen), _, (made, _, _, accepted, diverged, _) = lax.while_loop(
        lambda carry: carry[2][-1] == 0, step, ((start,) * 4, marks, tally)
    )
    return Transition(chosen, accepted / made, made, diverged)


def _smallest_turn(
    tip: jax.Array, marks: jax.Array, row: jax.Array, last_size: jax.Array, move: Move
) -> jax.Array:
    """The number of states in the smallest tree that ends at `tip` and has turned.

    It is twice `last_size`, the size of the largest such tree, if none has.
    """
    position, momentum, *_ = unpack(tip)

    def goes_on(level: jax.Array) -> jax.Array:
        states = 1 << level
        mark = lax.dynamic_index_in_dim(marks, row - level, keepdims=False)
        span = position - mark[: len(position)]
        here, there, distance = jnp.stack([momentum, mark[len(position) :], span]) @ span
        # A whitened Gaussian has one period, so a doubling can leap from under half an orbit to
        # over a whole one, where no turn shows. The ends are then close together.
        is_back = (states * move.step_size > 5) & (distance < 0.25 * len(position))
        turned = ((jnp.minimum(here, there) <= 0) | is_back) & (states >= move.min_states)
        return (states <= last_size) & ~turned

    return 1 << lax.while_loop(goes_on, lambda level: level + 1, jnp.int32(1))


def _leapfrog(density: Density, point: jax.Array, step_size: jax.Array) -> jax.Array:
    position, momentum, gradient, *_ = unpack(point)
    momentum += step_size / 2 * gradient
    position += step_size * momentum
    log_density, gradient = density(position)
    momentum += step_size / 2 * gradient
    return pack(position, momentum, gradient, log_density, momentum @ momentum / 2 - log_density)


def _energy_error(start: jax.Array, end: jax.Array) -> jax.Array:
    error = end[-1] - start[-1]
    return jnp.where(error > -np.inf, error, np.inf)  # NaN fails the comparison too


def _weight(error: jax.Array) -> jax.Array:
    """A state's density over the start's. Only a chain far from the posterior reaches the cap."""
    return jnp.exp(jnp.minimum(-error, _MAX_LOG_WEIGHT))
