"""Hamiltonian chains that advance on threads, all through one compiled chunk of transitions."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc.hmc import HMCState
from blackjax.mcmc.metrics import Metric

from bayesuq._methods.sampling.tempering import tempered_log_density
from bayesuq._methods.sampling.tree_keys import tree_key
from bayesuq._methods.sampling.whitening import Whitening, unwhiten
from bayesuq._problem.compiling import Program, thread_map
from bayesuq._problem.problem import Problem
from bayesuq._seeds import generator, split_key

STATISTICS = ("lp", "energy", "acceptance_rate", "n_steps", "diverging", "step_size")
_CALL_SECONDS = 0.25


@dataclass(frozen=True)
class Kernel:
    """A BlackJAX transition.

    Attributes:
        build: BlackJAX's `build_kernel`.
        length: The kernel's last argument: its most doublings, or its number of steps.
        jitter: Each transition scales the step size by a uniform draw from 1 - jitter to 1.
        max_prolonged: The most states to which a trajectory may be made to run past a U-turn.
    """

    build: Callable[..., Any]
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
        problem: Problem,
        kernel: Kernel,
        key: np.ndarray,
        *,
        count: int,
        temperature: float,
        target_accept: float,
    ) -> None:
        self._problem, self._kernel = problem, kernel
        self._settings = temperature, target_accept
        self._capacity = int(np.clip(2**18 // problem.size, 4, 128))
        self._budget = 32.0
        start_key, *keys = split_key(key, count + 1)
        self.members = []
        for position, own in zip(problem.initial_positions(start_key, count), keys, strict=True):
            # Far from the mode, a steep gradient is the only sign of a narrow coordinate.
            steepness = np.abs(problem.value_and_grad(position)[1]).astype(float) / temperature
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
        shape, size = (len(self.members), count), self._problem.size
        positions = np.empty((*shape, size))
        gradients = np.empty((*shape, 0 if gains is None else size))
        table = np.empty((*shape, len(STATISTICS)))
        settings = np.array([*self._settings, min_states, max_states])
        runs = [
            _Run(self._problem, self._kernel, chain, settings, self._capacity)
            for chain in self.members
        ]
        stop = 0
        while stop < count:
            start, stop = stop, min(stop + self._capacity, count)
            for run in runs:
                run.load(np.zeros(stop - start) if gains is None else gains[start:stop])
            self._finish(runs, progress)
            for index, run in enumerate(runs):
                white, pulls, table[index, start:stop] = map(
                    np.concatenate, zip(*run.output, strict=True)
                )
                chain = run.chain
                positions[index, start:stop] = chain.position + chain.whitening.offsets(white)
                if gains is not None:
                    gradients[index, start:stop] = chain.whitening.gradients(pulls)
            if stop_on_divergence and table[:, start:stop, STATISTICS.index("diverging")].any():
                break
        for run, position in zip(runs, positions[:, stop - 1], strict=True):
            run.chain.position = position.copy()
            run.chain.step_size = float(np.exp(run.log_step))
        statistics = dict(zip(STATISTICS, np.moveaxis(table[:, :stop], -1, 0), strict=True))
        return Stretch(positions[:, :stop], gradients[:, :stop], statistics)

    def _finish(self, runs: list["_Run"], progress: Callable[[int], object]) -> None:
        """Work through the loaded transitions. The clock decides where calls end, never a draw."""
        while pending := [run for run in runs if run.done < run.count]:
            began = time.perf_counter()
            made = thread_map(lambda run: run.call(self._budget), pending)
            transitions, steps = np.array(made).T
            self._budget = steps.max() * _CALL_SECONDS / (time.perf_counter() - began)
            progress(int(transitions.sum()))


class _Run:
    """One chain under one whitening, in coordinates centred where the chain stood at first."""

    def __init__(
        self, problem: Problem, kernel: Kernel, chain: Chain, settings: np.ndarray, capacity: int
    ) -> None:
        dtype = problem.dtype
        self.chain, self._jitter = chain, kernel.jitter
        self._fixed = problem.data, chain.position.astype(dtype), chain.whitening.operands(dtype)
        self._settings = np.array([*settings[:2], 0, 0], dtype)
        self._keys = np.zeros((capacity, 1), np.uint32)
        self._momenta = np.ones((capacity, problem.size + 1), dtype)
        self._schedule = np.zeros((capacity, 2), dtype)
        origin = np.zeros(problem.size + 1, dtype)
        self._state = HMCState(origin, np.array(-1e30, dtype), origin)
        self.log_step = np.array(np.log(chain.step_size), dtype)
        self.done, self.count = 0, 1
        self.output: list[tuple[np.ndarray, ...]] = []
        self._program: Program = problem.compile(
            _chunk, *self._arguments(1), build=kernel.build, length=kernel.length
        )
        # A step of size zero from a very low density is accepted at once, and so fills in the true
        # density and gradient without a second compiled copy of the model.
        self.call(1)
        self._settings = settings.astype(dtype)

    def load(self, gains: np.ndarray) -> None:
        """Draw the randomness of the next transitions, which is cheaper than compiling it."""
        random, count = self.chain.random, len(gains)
        self._keys[:count] = random.integers(2**32, size=(count, 1), dtype=np.uint32)
        self._momenta[:count, :-1] = random.standard_normal((count, len(self.chain.position)))
        self._schedule[:count, 0] = 1 - self._jitter * random.random(count)
        self._schedule[:count, 1] = gains
        self.done, self.count, self.output = 0, count, []

    def call(self, budget: float) -> tuple[int, float]:
        """Advance by about `budget` gradients; return the transitions and gradients made."""
        done, steps, self._state, self.log_step, record = self._program.numpy(
            *self._arguments(budget)
        )
        start, self.done = self.done, int(done)
        size = len(self.chain.position)
        self.output.append(tuple(np.split(record[start : self.done], [size, 2 * size], axis=1)))
        return self.done - start, float(steps)

    def _arguments(self, budget: float) -> tuple[Any, ...]:
        limits = np.array([self.done, self.count, np.clip(budget, 1, 2**30)], np.int32)
        inputs = self._keys, self._momenta, self._schedule
        return *self._fixed, self._settings, inputs, self._state, self.log_step, limits


def _chunk(
    problem: Problem,
    data: Any,
    centre: jax.Array,
    operands: tuple[jax.Array, ...],
    settings: jax.Array,
    inputs: tuple[jax.Array, ...],
    state: HMCState,
    log_step: jax.Array,
    limits: jax.Array,
    *,
    build: Callable[..., Any],
    length: int,
) -> Any:
    """Transitions from `limits[0]` to `limits[1]`, or until `limits[2]` gradients are spent."""
    temperature, target_accept, min_states, max_states = settings
    start, stop, budget = limits
    keys, momenta, schedule = inputs

    def log_density(white: jax.Array) -> jax.Array:
        position = centre + unwhiten(operands, white[:-1])
        return tempered_log_density(problem, position, data, temperature)

    def transition(carry: Any) -> Any:
        index, spent, state, log_step, record = carry
        jitter, gain = schedule[index]
        step_size = jitter * jnp.exp(log_step)
        metric = _unit_metric(momenta[index], step_size, min_states, max_states)
        energy = metric.kinetic_energy(momenta[index]) - state.logdensity
        key = tree_key(keys[index])
        state, info = build()(key, state, log_density, step_size, metric, length)
        steps, accept = info.num_integration_steps, info.acceptance_rate
        # Plain HMC reports the energy of its proposal even when it stays where it was.
        energy = jnp.where(getattr(info, "is_accepted", True), info.energy, energy)
        statistics = state.logdensity, energy, accept, steps, info.is_divergent, step_size
        row = jnp.hstack([state.position[:-1], state.logdensity_grad[:-1], *statistics])
        log_step += gain * (accept - target_accept)
        return index + 1, spent + steps, state, log_step, record.at[index].set(row)

    record = jnp.zeros((len(keys), 2 * problem.size + len(STATISTICS)))
    return jax.lax.while_loop(
        lambda carry: (carry[0] < stop) & (carry[1] < budget),
        transition,
        (start, 0, state, log_step, record),
    )


def _unit_metric(
    momentum: jax.Array, step_size: jax.Array, min_states: jax.Array, max_states: jax.Array
) -> Metric:
    """The identity metric, on a state whose last coordinate is a clock.

    BlackJAX fixes the deepest tree when it compiles. The clock's momentum is always 1, so its sum
    counts a trajectory's states, and the host can bound their number without a second program.
    """

    def kinetic_energy(momentum: jax.Array, position: Any = None) -> jax.Array:
        return 0.5 * jnp.sum(momentum[:-1] ** 2)

    def is_turning(left: jax.Array, right: jax.Array, total: jax.Array) -> jax.Array:
        span = (total - (left + right) / 2)[:-1]
        progress = jnp.minimum(jnp.sum(left[:-1] * span), jnp.sum(right[:-1] * span))
        # A whitened Gaussian has one period, so a doubling can leap from under half an orbit to
        # over a whole one, where no turn shows. The ends are then close together.
        is_back = (total[-1] * step_size > 5) & (jnp.mean(span**2) * step_size**2 < 0.25)
        return (((progress <= 0) | is_back) & (total[-1] >= min_states)) | (total[-1] >= max_states)

    return Metric(lambda key, position: momentum, kinetic_energy, is_turning, None)  # type: ignore[arg-type]
