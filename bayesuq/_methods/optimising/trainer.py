"""Adam for networks, whose loss has no isolated mode for Newton's method to find."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesuq._analysis.few_rows import is_costly
from bayesuq._analysis.minibatches import require_minibatches
from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import InferenceError
from bayesuq._methods.optimising.adam import no_moments
from bayesuq._methods.optimising.initial_weights import initial_weights, with_wide_scales
from bayesuq._methods.optimising.objective import Loss, Member, take
from bayesuq._methods.optimising.scales import find_scales, has_minibatches
from bayesuq._methods.optimising.training_steps import settled, steps
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._rewriting.training import has_statistics
from bayesuq._runtime.programs import stack
from bayesuq._runtime.threads import is_vectorising
from bayesuq._seeds import generator, split_key

MAX_WATCHED_ROWS = 1024
_FULL_BATCH_ROWS = 512
_BATCH_SIZE = 256
# A large network learns more from each row in small batches, and they stay in the cache.
_COSTLY_BATCH_SIZE = 128
_MAX_DRIFT = 0.3
_MAX_SIDE_BY_SIDE = 32
_SETTLING_BATCHES = 16
# Trained weights need only be nudged: this share of the steps, at this share of the rate.
_TRAINED_SHARE = 0.2


class Trained(NamedTuple):
    """A trained network.

    Attributes:
        position: (size,).
        drift: How far the weights went in the second half of training, as a share of how far the
            steps could have taken them: near one on a slope, and near zero in a valley.
    """

    position: np.ndarray
    drift: float


def convergence_check(results: list[Trained]) -> Check:
    """Fails if training was cut off while the weights were still running downhill."""
    drifts = np.array([result.drift for result in results])
    return Check.at_most(
        "training_drift",
        drifts.max(),
        _MAX_DRIFT,
        f"{np.sum(drifts > _MAX_DRIFT)} of {len(drifts)} networks did not converge: their weights "
        f"were still moving at up to {drifts.max():.0%} of full speed. Raise num_steps, or "
        "standardise the inputs and the target.",
    )


class Trainer:
    """Starts and trains the members of one network.

    Attributes:
        scales: Which coordinates are scales.
        start: A function from a key to a position to start from.
        units: (size,) Adam's largest step in each coordinate.
        num_steps: The steps of a whole run.
        loosened: The scales that, with `loosen`, start high in their priors.
    """

    def __init__(
        self,
        bound: BoundModel,
        key: np.ndarray,
        *,
        num_steps: int | None = None,
        batch_size: int | None = None,
        augment: Callable[..., Any] | None = None,
        loosen: bool = False,
    ) -> None:
        self.bound, self._augment = bound, augment
        self._rows = rows = bound.num_rows or 1
        if augment is not None:
            require_minibatches(bound, "augment")
        if batch_size is None and rows > _FULL_BATCH_ROWS and has_minibatches(bound):
            batch_size = _COSTLY_BATCH_SIZE if is_costly(bound) else _BATCH_SIZE
        self._batch_size = batch_size if batch_size and batch_size < rows else None
        if self._batch_size:
            require_minibatches(bound, "batch_size")
        work = bound.size * (self._batch_size or rows)
        usual = np.clip(2e10 // work, 2400 if self._batch_size and is_costly(bound) else 1500, 8000)
        self.num_steps = num_steps or int(
            usual * (_TRAINED_SHARE if bound.treatment.is_trained else 1)
        )
        # Scoring the watched rows costs as much as a step or two.
        self._chunk = min(40 if work < 1e6 or rows > MAX_WATCHED_ROWS else 10, self.num_steps)
        scale_key, start_key = split_key(key, 2)
        self.scales = find_scales(bound, scale_key)
        weights = initial_weights(bound, self.scales, start_key)
        # Where noise is learnt, it sharpens the likelihood until that outweighs the prior.
        can_loosen = loosen and not self.scales.of_noise.any()
        self.loosened = [
            name for name in self.scales.multiplied if can_loosen and not bound.layout[name].shape
        ]
        if self.loosened:
            weights = with_wide_scales(bound, weights, self.scales, self.loosened, scale_key)
        self.start, self.units = weights.draw, weights.units

    def train(
        self,
        loss: Loss,
        starts: np.ndarray,
        keys: np.ndarray,
        members: Member,
        *,
        frozen: np.ndarray,
        advance: Callable[[int], object],
        num_steps: int | None = None,
        held_out: np.ndarray | None = None,
    ) -> list[Trained]:
        """Train the coordinates that are not `frozen`, from each of `starts` (members, size).

        Given the weights (members, rows) of `held_out` rows, each member keeps the position that
        predicted them best.
        """
        bound, total = self.bound, num_steps or self.num_steps
        units = np.where(frozen, 0, self.units).astype(bound.dtype)
        drawn = [np.arange(self._rows)] * len(starts)
        if self._batch_size and members.row_weights is not None:
            # A row without weight would only take up room in a batch.
            drawn = [np.flatnonzero(weights) for weights in members.row_weights]
            shares = np.array([[len(rows) / self._rows] for rows in drawn], bound.dtype)
            members = members._replace(row_weights=members.row_weights * shares)
        runs = [
            _Run(start, generator(key), total, take(held_out, number), drawn[number])
            for number, (start, key) in enumerate(zip(starts, keys, strict=True))
        ]
        for group in np.array_split(np.arange(len(runs)), -(-len(runs) // _MAX_SIDE_BY_SIDE)):
            moments = stack([no_moments(bound.size, bound.dtype)] * len(group))
            state = starts[group].astype(bound.dtype), moments
            watched = stack([self._watched(runs[i].held_out, runs[i].random) for i in group])
            fixed = np.tile(units, (len(group), 1)), take(members, group), watched
            for done in range(0, total, self._chunk):
                schedule = stack([self._schedule(done, total, runs[i]) for i in group])
                if not done:
                    example = take((state, schedule, *fixed), 0)
                    program = bound.compile(
                        steps, *example, bound.data, loss=loss, augment=self._augment
                    )
                state, scores = program.map(state, schedule, *fixed, bound.data)
                for number, *found in zip(group, *jax.device_get((state[0], scores)), strict=True):
                    advance(runs[number].record(*found, done, schedule[0][0]))
                going = np.array([not runs[number].stopped for number in group])
                if not going.any():
                    break
                # On a GPU another count of members would compile again.
                if not going.all() and not is_vectorising():
                    group, state, fixed = take((group, state, fixed), going)
        results = [run.result(units) for run in runs]
        return [
            result._replace(position=self.settled(result.position, run.random))
            for result, run in zip(results, runs, strict=True)
        ]

    def wander(
        self,
        loss: Loss,
        start: np.ndarray,
        key: np.ndarray,
        *,
        rate: float,
        count: int,
        apart: int,
        advance: Callable[[int], object],
    ) -> np.ndarray:
        """(count, size) positions, `apart` steps apart, at a constant share of the peak rate."""
        bound, run = self.bound, _Run(start, generator(key), 0, None, np.arange(self._rows))
        units = np.where(self.scales.all, 0, self.units).astype(bound.dtype)
        fixed = units, Member(), None, bound.data
        state = start.astype(bound.dtype), no_moments(bound.size, bound.dtype)
        visited: list[np.ndarray] = []
        # The first stretch only lets the weights leave the floor of the valley.
        for rates in (np.linspace(0, rate, apart), *[np.full(apart, rate)] * count):
            inputs = (state, self._batches(rates, run), *fixed)
            state = bound.compile(steps, *inputs, loss=loss, augment=self._augment)(*inputs)[0]
            visited.append(_finite(np.asarray(state[0]), apart * (len(visited) + 1)))
            advance(apart * (len(visited) > 1))
        return np.array(visited[1:], float)

    def settled(self, position: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The position with the running statistics that its weights give, if it carries any."""
        if not has_statistics(self.bound):
            return position
        size = self._batch_size
        indices = size and np.resize(random.permutation(self._rows), (_SETTLING_BATCHES, size))
        inputs = (position.astype(self.bound.dtype), indices, self.bound.data)
        return self.bound.compile(settled, *inputs).numpy(*inputs)

    def _schedule(self, done: int, total: int, run: "_Run") -> tuple[Any, ...]:
        counts = done + np.arange(self._chunk)
        rates = np.minimum((counts + 1) / min(50, 1 + total / 10), 1) * (counts < total)
        rates *= (1 + np.cos(np.pi * counts / total)) / 2
        return self._batches(
            rates * (_TRAINED_SHARE if self.bound.treatment.is_trained else 1), run
        )

    def _batches(self, rates: np.ndarray, run: "_Run") -> tuple[Any, ...]:
        size = self._batch_size
        indices = size and run.next_rows(len(rates) * size).reshape(-1, size)
        keys = run.random.integers(2**32, size=(len(rates), 2), dtype=np.uint32)
        return rates.astype(self.bound.dtype), indices, keys

    def _watched(self, weights: np.ndarray | None, random: np.random.Generator) -> tuple[Any, Any]:
        """The weights and indices with which the watched rows' log likelihood is estimated."""
        indices = None
        if self._batch_size and self._rows > MAX_WATCHED_ROWS:
            candidates = np.arange(self._rows) if weights is None else np.flatnonzero(weights)
            indices = np.resize(random.permutation(candidates), MAX_WATCHED_ROWS)
            weights = None if weights is None else weights * len(candidates) / self._rows
        return None if weights is None else weights.astype(self.bound.dtype), indices


def _finite(position: np.ndarray, num_steps: int) -> np.ndarray:
    if not np.isfinite(position).all():
        raise InferenceError(
            f"The loss turned NaN within {num_steps} steps of training. Check the model for a "
            "log, a square root or a scale that can leave its domain, and standardise the "
            "inputs and the target."
        )
    return position


class _Run:
    """What the host keeps of one member's training."""

    def __init__(
        self,
        start: np.ndarray,
        random: np.random.Generator,
        total: int,
        held_out: np.ndarray | None,
        rows: np.ndarray,
    ) -> None:
        self._rows, self._queue = rows, rows[:0]
        self.random, self.held_out, self.stopped = random, held_out, False
        self._last = self._best = self._halfway = start
        self._total, self._best_score, self._best_step, self._reach = total, -np.inf, 0, 0.0

    def next_rows(self, count: int) -> np.ndarray:
        """The rows of the coming batches, from one shuffled epoch after another."""
        epochs = -((len(self._queue) - count) // len(self._rows))
        queue = [self._queue, *(self.random.permutation(self._rows) for _ in range(epochs))]
        rows, self._queue = np.split(np.concatenate(queue), [count])
        return rows

    def record(self, position: np.ndarray, score: float, done: int, rates: np.ndarray) -> int:
        """Note where the steps after `done` led. Returns the steps made or given up."""
        if self.stopped:
            return 0
        reached = done + len(rates)
        self._last = _finite(position, reached)
        if self.held_out is None or score > self._best_score:
            self._best, self._best_score, self._best_step = position, score, reached
        if reached <= self._total / 2:
            self._halfway = position
        else:
            self._reach += rates.sum()
        self.stopped = reached - self._best_step > max(self._total // 4, 1000)
        return (self._total if self.stopped else min(reached, self._total)) - done

    def result(self, units: np.ndarray) -> Trained:
        if self._best_score == -np.inf:
            raise InferenceError(
                "The trained network gives some training rows no density. Standardise the inputs "
                "and the target, or use a likelihood with heavier tails."
            )
        if self._best_step < self._total / 2:
            return Trained(self._best, 0.0)
        moved = np.abs(self._last - self._halfway)[units > 0] / units[units > 0]
        return Trained(self._best, float(moved.mean() / self._reach))


def trained_starts(
    bound: BoundModel, key: np.ndarray, count: int, **settings: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Trained networks, (count, size), and each coordinate's unit. `settings` are a `Trainer`'s."""
    trainer_key, *keys = split_key(key, count + 1)
    trainer = Trainer(bound, trainer_key, **settings)
    start_keys, run_keys = np.stack([split_key(own, 2) for own in keys], axis=1)
    starts = np.array([trainer.start(own) for own in start_keys])
    # A scale that is optimised along with the weights under it shrinks both to zero.
    frozen = trainer.scales.of_priors
    with bar("optimising", count * trainer.num_steps) as advance:
        found = trainer.train(Loss(), starts, run_keys, Member(), frozen=frozen, advance=advance)
    return np.array([each.position for each in found]), trainer.units
