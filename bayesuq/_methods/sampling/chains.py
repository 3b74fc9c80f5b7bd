"""The one driver of Markov chains: a compiled chunk of a kernel's steps, and the loop around it."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._jaxpr.hoisting import hoisted
from bayesuq._methods.sampling.temperature import tempered_log_density
from bayesuq._methods.sampling.whitening import Whitening, stacked_operands, unwhiten
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._runtime.programs import Program, stack
from bayesuq._seeds import split_key

Progress = Callable[[int], object]

# How long the host may go without a look at progress and at Ctrl-C.
_CALL_SECONDS = 0.2
_MAX_STEPS = 1024
# Under so many operations, a second pass over the traced density costs more than it can save.
_WORTH_HOISTING = 3e3
# The operations in a call that is too short to be worth a thread, and in a kernel's own step.
_BRIEF_WORK, _STEP_WORK = 3e7, 1e4


@dataclass(eq=False)
class Chain:
    """Where a chain is, (size,), and how it is tuned. Lengths are in whitened units.

    Attributes:
        key: Decides the chain's next steps.
        decoherence_length: The distance over which MCLMC forgets its direction.
        anchor: For control variates: a position, and the exact gradient there.
        abandoned: Places from which it was moved, which may still hold mass.
    """

    position: np.ndarray
    whitening: Whitening
    key: np.ndarray
    step_size: float = 0.25
    decoherence_length: float = np.inf
    anchor: tuple[np.ndarray, np.ndarray] | None = None
    abandoned: list[np.ndarray] = field(default_factory=list)


class WhitenedDensity(NamedTuple):
    """The distribution to sample, in whitened coordinates centred where the chain stood.

    Attributes:
        value_and_grad: Of `log_density`, for a kernel that `uses_value_and_grad`.
    """

    bound: BoundModel
    data: Batch
    centre: jax.Array
    operands: tuple[jax.Array, ...]
    temperature: jax.Array
    value_and_grad: Any = None

    def log_density(self, white: jax.Array) -> jax.Array:
        position = self.centre + unwhiten(self.operands, white)
        return tempered_log_density(self.bound, position, self.data, self.temperature)


class Kernel(Hashable, Protocol):
    """A kind of step. It holds only what changes the compiled code.

    Attributes:
        controls: A named tuple of the numbers that the host sets for each step. The first step of
            a run has all of them zero, and must then only evaluate the target where it stands. So
            `init` needs no second compiled copy of the model.
        statistics: The names of the numbers that a step reports. A step that takes a varying
            number of gradients reports it as `n_steps`.
        uses_value_and_grad: Whether it reads that field of its target.
    """

    controls: ClassVar[Any]
    statistics: ClassVar[tuple[str, ...]]
    uses_value_and_grad: ClassVar[bool]

    def init(self, chain: Chain) -> Any:
        """A named tuple on the host, with a `position` of zero, a `gradient` and a `step_size`.

        It may append coordinates of its own to the position; they are not recorded.
        """

    def step(
        self, target: WhitenedDensity, key: jax.Array, state: Any, controls: Any
    ) -> tuple[Any, Any]:
        """The next state, and the values of `statistics`."""


class Trace(NamedTuple):
    """What chains did. Every array leads with an axis of chains.

    Attributes:
        positions: (draws, size).
        gradients: (draws, size) of the log density there, if they were asked for.
        statistics: (steps,) by name.
        state: The kernel's last state.
    """

    positions: np.ndarray
    gradients: np.ndarray
    statistics: dict[str, np.ndarray]
    state: Any


@dataclass(eq=False)
class Chains:
    """Chains on one model. Between calls of `advance`, callers may change `members` and `bound`.

    Attributes:
        budget: The gradients that a chain affords in one compiled call.
        cost: The gradients that a step has lately taken.
    """

    bound: BoundModel
    kernel: Kernel
    temperature: float
    members: list[Chain]
    budget: float = 4
    cost: float = 1

    @property
    def abandoned(self) -> np.ndarray | None:
        """(count, size) places from which chains were moved, for `Approximation`."""
        places = [place for chain in self.members for place in chain.abandoned]
        return np.array(places) if places else None

    def advance(
        self,
        num_steps: int,
        controls: Any,
        progress: Progress = lambda count: None,
        *,
        kept: np.ndarray | None = None,
        keep_gradients: bool = False,
        until: str | None = None,
    ) -> Trace:
        """Make `num_steps` steps in every chain.

        Args:
            num_steps: Steps of each chain.
            controls: The kernel's controls, each a number or (num_steps,).
            progress: Called with the number of steps just made, by all chains together.
            kept: The increasing numbers, from 0, of the steps after which to draw; by default all.
            keep_gradients: Whether to record gradients, and positions in float64, for tuning.
            until: A statistic. Soon after it is not zero, return fewer steps and draws.
        """
        count, size, names = len(self.members), self.bound.size, self.kernel.statistics
        capacity = _capacity(self.bound)
        # Step 0 only evaluates the target. A row of the plan says where to record, then controls.
        draw_steps = 1 + (np.arange(num_steps) if kept is None else kept)
        plan = np.zeros((1 + num_steps, 1 + len(controls)))
        plan[:, 0] = capacity
        plan[draw_steps, 0] = np.arange(len(draw_steps)) % capacity
        for column, values in enumerate(controls, 1):
            plan[1:, column] = values
        shape = (count, len(draw_steps))
        positions = np.empty((*shape, size), float if keep_gradients else self.bound.dtype)
        gradients = np.empty((*shape, size if keep_gradients else 0))
        table = np.empty((count, len(plan), len(names)))

        keys = np.array([split_key(chain.key, len(plan) + 1) for chain in self.members])
        program, frames, state = self.prepare()
        starts = sorted({*range(0, len(plan), _MAX_STEPS), *draw_steps[capacity::capacity]})
        for start, stop in zip(starts, [*starts[1:], len(plan)], strict=True):
            state, record, table[:, start:stop] = self._run_chunk(
                program, frames, state, plan[start:stop], keys[:, start:stop], progress, start == 0
            )
            draws = slice(*np.searchsorted(draw_steps, [start, stop]))
            rows = plan[draw_steps[draws], 0].astype(int)
            for index, chain in enumerate(self.members):
                white, white_gradients = np.hsplit(record[index, rows], 2)
                positions[index, draws] = chain.position + chain.whitening.offsets(white)
                if keep_gradients:
                    gradients[index, draws] = chain.whitening.gradients(white_gradients)
            if until and table[:, max(start, 1) : stop, names.index(until)].any():
                break

        state = jax.tree.map(np.asarray, state)
        for index, chain in enumerate(self.members):
            chain.position = chain.position + chain.whitening.offsets(state.position[index, :size])
            chain.step_size, chain.key = float(state.step_size[index]), keys[index, -1]
        statistics = dict(zip(names, np.moveaxis(table[:, 1:stop], -1, 0), strict=True))
        return Trace(positions[:, : draws.stop], gradients[:, : draws.stop], statistics, state)

    def prepare(self) -> tuple[Program, Any, Any]:
        """The program, which starts to compile, and all chains' coordinates and first state."""
        dtype, members = self.bound.dtype, self.members
        frames = (
            np.array([chain.position for chain in members]),
            stacked_operands([chain.whitening for chain in members]),
            np.full(len(members), self.temperature),
        )
        states = stack([self.kernel.init(chain) for chain in members])
        frames, states = jax.tree.map(lambda array: array.astype(dtype), (frames, states))
        examples = (
            *jax.tree.map(lambda array: array[0], (frames, states)),
            np.zeros((_MAX_STEPS, 1 + len(self.kernel.controls._fields)), dtype),
            np.zeros((_MAX_STEPS, 2), np.uint32),
            np.zeros(3, np.int32),
        )
        program = self.bound.compile(_chunk, self.bound.data, *examples, kernel=self.kernel)
        return program, program.place(frames), states

    def _run_chunk(
        self,
        program: Program,
        frames: Any,
        state: Any,
        plan: np.ndarray,
        keys: np.ndarray,
        progress: Progress,
        is_first: bool,
    ) -> tuple[Any, np.ndarray, np.ndarray]:
        """Work through a part of the plan. The clock decides where calls end, never a draw."""
        plans = np.zeros((len(keys), _MAX_STEPS, plan.shape[1]), self.bound.dtype)
        padded_keys = np.zeros((len(keys), _MAX_STEPS, 2), np.uint32)
        plans[:, : len(plan)], padded_keys[:, : len(plan)] = plan, keys
        work = len(plan) * self.cost * (self.bound.structure.work + _STEP_WORK)
        done, results = np.zeros(len(self.members), int), None
        while done.min() < len(plan):
            began = time.perf_counter()
            limits = np.array([[step, len(plan), self.budget] for step in done], np.int32)
            arguments = self.bound.data, frames, state, plans, padded_keys, limits
            state, *outputs = program.map(*arguments, brief=work < _BRIEF_WORK)
            counts, *parts = map(np.asarray, outputs)
            # Each call leaves zeros in the rows that it did not reach.
            results = parts if results is None else jax.tree.map(np.add, results, parts)
            progress(int(np.sum(counts[:, 0] - np.maximum(done, is_first))))
            self.cost = counts[:, 1].sum() / np.sum(counts[:, 0] - done)
            done, speed = counts[:, 0], counts[:, 1].max() / (time.perf_counter() - began)
            self.budget = np.clip(speed * _CALL_SECONDS, 1, 2**30)
        assert results is not None
        return state, results[0], results[1][:, : len(plan)]


def evenly_spaced(num_steps: int, num_draws: int) -> np.ndarray:
    """The steps after which to draw, ending with the last."""
    return np.arange(1, num_draws + 1) * num_steps // num_draws - 1


def _capacity(bound: BoundModel) -> int:
    """The most draws in one chunk."""
    return int(np.clip(2**17 // bound.size, 1, 256))


def _chunk(
    bound: BoundModel,
    data: Batch,
    frame: Any,
    state: Any,
    plan: jax.Array,
    keys: jax.Array,
    limits: jax.Array,
    *,
    kernel: Kernel,
) -> tuple[Any, ...]:
    """One chain's steps by rows `limits[0]` to `limits[1]` of the plan, or `limits[2]` gradients.

    Returns the state, the row reached with the gradients spent, each draw's whitened
    position and gradient, and each step's statistics.
    """
    target, size = WhitenedDensity(bound, data, *frame), bound.size
    if kernel.uses_value_and_grad:
        density = jax.value_and_grad(target.log_density)
        pays = bound.structure.work > _WORTH_HOISTING and not bound.treatment.train_stochastically
        target = target._replace(value_and_grad=hoisted(density, frame[0]) if pays else density)

    def step(carry: Any) -> Any:
        state, counts, record, table = carry
        index = counts[0].astype(np.uint32)
        row, *controls = jax.lax.dynamic_index_in_dim(plan, index, keepdims=False)
        state, values = kernel.step(target, keys[index], state, kernel.controls(*controls))
        cost = dict(zip(kernel.statistics, values, strict=True)).get("n_steps", 1)
        draw = jnp.concatenate([state.position[:size], state.gradient[:size]])
        return (
            state,
            counts + jnp.array([1, cost], np.int32),
            jax.lax.dynamic_update_index_in_dim(record, draw, row.astype(np.uint32), 0),
            jax.lax.dynamic_update_index_in_dim(table, jnp.array(values, float), index, 0),
        )

    # Steps that are not kept write to a spare row.
    record = jnp.zeros((_capacity(bound) + 1, 2 * size))
    table = jnp.zeros((len(plan), len(kernel.statistics)))
    return jax.lax.while_loop(
        lambda carry: (carry[1][0] < limits[1]) & (carry[1][1] < limits[2]),
        step,
        (state, jnp.array([limits[0], 0]), record, table),
    )
