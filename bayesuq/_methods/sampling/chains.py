"""Hamiltonian chains that advance on threads, all through one compiled chunk of transitions."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._methods.sampling.tempering import tempered_log_density
from bayesuq._methods.sampling.trajectories import Move, Outcome, unpack, with_momentum
from bayesuq._methods.sampling.whitening import Whitening, unwhiten
from bayesuq._model.bound import BoundModel
from bayesuq._model.starts import initial_positions
from bayesuq._runtime.programs import Program
from bayesuq._runtime.threads import ROUND_SECONDS, map_members
from bayesuq._seeds import generator, split_key

STATISTICS = ("lp", "energy", "acceptance_rate", "n_steps", "diverging", "step_size")


@dataclass(frozen=True)
class Kernel:
    """A kind of transition.

    Attributes:
        transition: A function of `trajectories`.
        length: Its last argument: its most doublings, or its number of steps.
        jitter: Each transition scales the step size by a uniform draw from 1 - jitter to 1.
        max_prolonged: The most states to which a trajectory may be made to run past a U-turn.
    """

    transition: Callable[..., Outcome]
    length: int
    jitter: float
    max_prolonged: int = 0


@dataclass(eq=False)
class Chain:
    """Where a chain is, (size,), and how it is tuned."""

    position: np.ndarray
    whitening: Whitening
    step_size: float
    random: np.random.Generator


class Stretch(NamedTuple):
    """Consecutive draws: (chains, draws, size) arrays, and (chains, draws) statistics."""

    positions: np.ndarray
    gradients: np.ndarray
    statistics: dict[str, np.ndarray]


class Chains:
    """A set of chains on one problem. Callers adapt `members` between calls of `advance`."""

    def __init__(
        self,
        bound: BoundModel,
        kernel: Kernel,
        key: np.ndarray,
        *,
        count: int,
        temperature: float,
        target_accept: float,
    ) -> None:
        self._bound, self._kernel = bound, kernel
        self._settings = temperature, target_accept
        self._capacity = _capacity(bound)
        self._budget = 32.0
        start_key, *keys = split_key(key, count + 1)
        self.members = []
        for position, own in zip(initial_positions(bound, start_key, count), keys, strict=True):
            # Far from the mode, a steep gradient is the only sign of a narrow coordinate.
            steepness = np.abs(bound.value_and_grad(position)[1]).astype(float) / temperature
            whitening = Whitening.diagonal(np.maximum(steepness, 1) ** -0.5)
            self.members.append(Chain(position.astype(float), whitening, 0.25, generator(own)))

    def advance(
        self,
        count: int,
        progress: Callable[[int], object],
        *,
        gains: np.ndarray | None = None,
        min_states: float = 0,
        max_states: float = np.inf,
        stop_on_divergence: bool = False,
    ) -> Stretch:
        """Make `count` transitions in every chain.

        Args:
            count: Transitions per chain.
            progress: Called with the number of transitions just made.
            gains: (count,) rates at which the log step size follows the acceptance rate. Given
                during warm-up, and only then are gradients kept.
            min_states: Trajectories of fewer states double even if they have turned.
            max_states: Trajectories stop doubling at this many states.
            stop_on_divergence: Return fewer draws, soon after a divergence.
        """
        shape, size = (len(self.members), count), self._bound.size
        positions = np.empty((*shape, size))
        gradients = np.empty((*shape, 0 if gains is None else size))
        table = np.empty((*shape, len(STATISTICS)))
        settings = *self._settings, min_states, max_states
        runs = [_Run(self._bound, self._kernel, chain, settings) for chain in self.members]
        stop = 0
        while stop < count:
            start, stop = stop, min(stop + self._capacity, count)
            for run in runs:
                run.load(np.zeros(stop - start) if gains is None else gains[start:stop])
            self._finish(runs, progress)
            for index, run in enumerate(runs):
                white, pulls, table[index, start:stop] = np.split(
                    np.concatenate(run.output), [size, 2 * size], axis=1
                )
                chain = run.chain
                positions[index, start:stop] = chain.position + chain.whitening.offsets(white)
                if gains is not None:
                    gradients[index, start:stop] = chain.whitening.gradients(pulls)
            if stop_on_divergence and table[:, start:stop, STATISTICS.index("diverging")].any():
                break
        for run, position in zip(runs, positions[:, stop - 1], strict=True):
            run.chain.position = position.copy()
            run.chain.step_size = run.step_size
        statistics = dict(zip(STATISTICS, np.moveaxis(table[:, :stop], -1, 0), strict=True))
        return Stretch(positions[:, :stop], gradients[:, :stop], statistics)

    def _finish(self, runs: list["_Run"], progress: Callable[[int], object]) -> None:
        """Work through the loaded transitions. The clock decides where calls end, never a draw."""
        while not all(run.is_done for run in runs):
            began = time.perf_counter()
            made = map_members(lambda run: run.call(self._budget), runs)
            transitions, steps = np.array(made).T
            self._budget = steps.max() * ROUND_SECONDS / (time.perf_counter() - began)
            progress(int(transitions.sum()))


def compile_chains(bound: BoundModel, kernel: Kernel) -> None:
    """Ask for the program that chains will start with."""
    ones = np.ones(bound.size)
    chain = Chain(ones, Whitening.diagonal(ones), 1.0, np.random.default_rng(0))
    _Run(bound, kernel, chain, np.ones(4))


def _capacity(bound: BoundModel) -> int:
    """The most transitions in one call."""
    return int(np.clip(2**18 // bound.size, 4, 256))


class _Run:
    """One chain under one whitening, in coordinates centred where the chain stood at first.

    Transition 0 is made once and not recorded. Its step of size zero, from a very low density, is
    accepted at once, and so fills in the true density without a second compiled copy of the model.
    """

    def __init__(self, bound: BoundModel, kernel: Kernel, chain: Chain, settings: Any) -> None:
        dtype, rows = bound.dtype, 1 + _capacity(bound)
        self.chain, self._jitter = chain, kernel.jitter
        self._fixed = (
            bound.data,
            chain.position.astype(dtype),
            chain.whitening.operands(dtype),
            np.array(settings, dtype),
        )
        self._words = np.zeros(rows, np.uint32)
        # For each transition: its momentum, a factor on its step size, and the gain.
        self._plan = np.zeros((rows, bound.size + 2), dtype)
        # A point, then the log step size.
        self._state = np.zeros(3 * bound.size + 3, dtype)
        self._state[-3:] = -1e30, 0, np.log(chain.step_size)
        self._next, self._stop = 0, 1
        self.output: list[np.ndarray] = []
        self._program: Program = bound.compile(
            _chunk, *self._arguments(1), transition=kernel.transition, length=kernel.length
        )

    @property
    def step_size(self) -> float:
        return float(np.exp(self._state[-1]))

    @property
    def is_done(self) -> bool:
        return self._next == self._stop

    def load(self, gains: np.ndarray) -> None:
        """Draw the randomness of the next transitions, which is cheaper than compiling it."""
        random, count = self.chain.random, len(gains)
        self._next, self._stop, self.output = min(self._next, 1), 1 + count, []
        self._words[1 : self._stop] = random.integers(2**32, size=count, dtype=np.uint32)
        plan = self._plan[1 : self._stop]
        plan[:, :-2] = random.standard_normal((count, len(self.chain.position)))
        plan[:, -2] = 1 - self._jitter * random.random(count)
        plan[:, -1] = gains

    def call(self, budget: float) -> tuple[int, float]:
        """Advance by about `budget` gradients; return the transitions and gradients made."""
        (reached, steps), self._state, record = self._program.numpy(*self._arguments(budget))
        self.output.append(record[max(self._next, 1) : reached])
        self._next = int(reached)
        return len(self.output[-1]), float(steps)

    def _arguments(self, budget: float) -> tuple[Any, ...]:
        limits = np.array([self._next, self._stop, min(max(budget, 1), 2**30)], np.int32)
        return *self._fixed, self._words, self._plan, self._state, limits


def _chunk(
    bound: BoundModel,
    data: Any,
    centre: jax.Array,
    operands: tuple[jax.Array, ...],
    settings: jax.Array,
    words: jax.Array,
    plan: jax.Array,
    state: jax.Array,
    limits: jax.Array,
    *,
    transition: Callable[..., Outcome],
    length: int,
) -> Any:
    """Transitions from `limits[0]` to `limits[1]`, or until `limits[2]` gradients are spent.

    `settings` are the temperature, the target acceptance rate, and a tree's fewest and most states.
    """

    @jax.value_and_grad
    def density(white: jax.Array) -> jax.Array:
        return tempered_log_density(bound, centre + unwhiten(operands, white), data, settings[0])

    def advance(carry: Any) -> Any:
        counts, state, record = carry
        index, log_step = counts[0].astype(np.uint32), state[-1]
        own, min_states = plan[index], settings[2] * (index > 0)
        move = Move(own[-2] * jnp.exp(log_step), words[index], min_states, settings[3])
        point, rate, steps, diverged = transition(
            density, with_momentum(state[:-1], own[:-2]), move, length
        )
        position, _, gradient, log_density, energy = unpack(point)
        row = jnp.hstack(
            [position, gradient, log_density, energy, rate, steps, diverged, move.step_size]
        )
        return (
            counts + jnp.array([1, steps], np.int32),
            jnp.append(point, log_step + own[-1] * (rate - settings[1])),
            jax.lax.dynamic_update_index_in_dim(record, row, index, 0),
        )

    record = jnp.zeros((len(words), 2 * bound.size + len(STATISTICS)))
    return jax.lax.while_loop(
        lambda carry: (carry[0][0] < limits[1]) & (carry[0][1] < limits[2]),
        advance,
        (jnp.array([limits[0], 0]), state, record),
    )
