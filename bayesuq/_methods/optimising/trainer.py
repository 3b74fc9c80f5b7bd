"""Adam for networks, whose loss has no isolated mode for Newton's method to find."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import InferenceError
from bayesuq._methods.optimising.adam import adam_step, no_moments
from bayesuq._methods.optimising.objective import Loss, Member, take
from bayesuq._methods.optimising.scales import find_scales, has_minibatches, survey
from bayesuq._model.bound import BoundModel
from bayesuq._model.minibatches import augmented, minibatch, require_minibatches
from bayesuq._model.starts import prior_positions
from bayesuq._progress import bar
from bayesuq._runtime.programs import stack
from bayesuq._runtime.threads import is_vectorising
from bayesuq._seeds import generator, split_key

_FULL_BATCH_ROWS = 512
_BATCH_SIZE = 256
_MAX_WATCHED_ROWS = 1024
_RATE = 0.08
_SCALE_RATE = 0.02
_MAX_DRIFT = 0.3
_MAX_SIDE_BY_SIDE = 32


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


def _steps(
    bound: BoundModel,
    state: tuple[Any, Any],
    schedule: tuple[Any, Any, Any],
    units: jax.Array,
    member: Member,
    watched: tuple[Any, Any],
    data: Any,
    *,
    loss: Loss,
    augment: Callable[..., Any] | None,
) -> tuple[Any, jax.Array]:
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
        value, gradient = jax.value_and_grad(lambda point: loss(bound, point, batch, seen))(
            position
        )
        update, moments = adam_step(gradient, moments)
        # A NaN loss can have a finite gradient; it must not go unseen.
        return (
            jnp.where(jnp.isnan(value), jnp.nan, position - rate * units * update),
            moments,
        ), None

    state, _ = jax.lax.scan(step, state, schedule)
    weights, indices = watched
    batch = data if weights is None else data.reweighted(weights)
    batch = batch if indices is None else minibatch(bound, batch, indices)
    terms = bound.terms(state[0], batch)
    return state, terms.rows + (0 if bound.structure.row_sites else terms.rest)


class Trainer:
    """Starts and trains the members of one network.

    Attributes:
        scales: Which coordinates are scales.
        units: (size,) Adam's largest step in each coordinate.
        num_steps: The steps of a whole run.
    """

    def __init__(
        self,
        bound: BoundModel,
        key: np.ndarray,
        *,
        num_steps: int | None = None,
        batch_size: int | None = None,
        augment: Callable[..., Any] | None = None,
    ) -> None:
        self.bound, self._augment = bound, augment
        self._rows = rows = bound.num_rows or 1
        if augment is not None:
            require_minibatches(bound, "augment")
        if batch_size is None and rows > _FULL_BATCH_ROWS and has_minibatches(bound):
            batch_size = _BATCH_SIZE
        self._batch_size = batch_size if batch_size and batch_size < rows else None
        if self._batch_size:
            require_minibatches(bound, "batch_size")
        work = bound.size * (self._batch_size or rows)
        self.num_steps = num_steps or int(np.clip(2e10 // work, 1500, 8000))
        self._chunk = min(40 if work < 1e6 else 10, self.num_steps)
        scale_key, prior_key, start_key = split_key(key, 3)
        self.scales = find_scales(bound, scale_key)
        medians = np.median(prior_positions(bound, prior_key, 63), axis=0)
        # The median of a very vague prior is no place to start.
        centre = np.where(self.scales.all & (np.abs(medians) < 5), medians, 0.0)
        found = survey(bound, centre)
        self._centre = np.where(self.scales.all, centre, found.prior_locations)
        self._spread = np.where(self.scales.all, 0.0, np.nan_to_num(found.prior_scales, nan=1.0))
        self._prior_spread = self._spread.copy()
        # Most priors are far too wide to start from: shrink until the outputs are moderate.
        calm = survey(bound, self._centre).log_likelihood
        for _ in range(30):
            self._spread /= 2
            wild = survey(bound, self.start(start_key)).log_likelihood
            if calm - wild <= found.num_observations / 2 + abs(calm) / 4:
                break
        self.units = np.where(self.scales.all, _SCALE_RATE, _RATE * self._spread)

    def start(self, key: np.ndarray, *, shrunken: bool = True) -> np.ndarray:
        """A normal draw of the weights, with the scales at their prior medians."""
        spread = self._spread if shrunken else self._prior_spread
        return self._centre + spread * generator(key).standard_normal(self.bound.size)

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
        runs = [
            _Run(start, generator(key), total, None if held_out is None else held_out[number])
            for number, (start, key) in enumerate(zip(starts, keys, strict=True))
        ]
        for group in np.array_split(np.arange(len(runs)), -(-len(runs) // _MAX_SIDE_BY_SIDE)):
            moments = stack([no_moments(bound.size, bound.dtype)] * len(group))
            state = starts[group].astype(bound.dtype), moments
            watched = stack([self._watched(runs[i].held_out, runs[i].random) for i in group])
            fixed = np.tile(units, (len(group), 1)), take(members, group), watched
            for done in range(0, total, self._chunk):
                schedule = stack([self._schedule(done, total, runs[i].random) for i in group])
                if not done:
                    example = take((state, schedule, *fixed), 0)
                    program = bound.compile(
                        _steps, *example, bound.data, loss=loss, augment=self._augment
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
        return [run.result(units) for run in runs]

    def _schedule(self, done: int, total: int, random: np.random.Generator) -> tuple[Any, ...]:
        steps = done + np.arange(self._chunk)
        rates = np.minimum((steps + 1) / min(50, 1 + total / 10), 1) * (steps < total)
        rates *= (1 + np.cos(np.pi * steps / total)) / 2
        indices = None
        if self._batch_size:
            epochs = -(-self._chunk * self._batch_size // self._rows)
            wanted = self._chunk * self._batch_size
            indices = np.concatenate(
                [
                    random.choice(self._rows, min(wanted, self._rows), replace=False)
                    for _ in range(epochs)
                ]
            )[:wanted].reshape(self._chunk, -1)
        keys = random.integers(2**32, size=(self._chunk, 2), dtype=np.uint32)
        return rates.astype(self.bound.dtype), indices, keys

    def _watched(self, weights: np.ndarray | None, random: np.random.Generator) -> tuple[Any, Any]:
        """The weights and indices with which the watched rows' log likelihood is estimated."""
        indices = None
        if self._batch_size and self._rows > _MAX_WATCHED_ROWS:
            candidates = np.arange(self._rows) if weights is None else np.flatnonzero(weights)
            indices = np.resize(random.permutation(candidates), _MAX_WATCHED_ROWS)
            weights = None if weights is None else weights * len(candidates) / self._rows
        return None if weights is None else weights.astype(self.bound.dtype), indices


class _Run:
    """What the host keeps of one member's training."""

    def __init__(
        self,
        start: np.ndarray,
        random: np.random.Generator,
        total: int,
        held_out: np.ndarray | None,
    ) -> None:
        self.random, self.held_out, self.stopped = random, held_out, False
        self._last = self._best = self._halfway = start
        self._total, self._best_score, self._best_step, self._reach = total, -np.inf, 0, 0.0

    def record(self, position: np.ndarray, score: float, done: int, rates: np.ndarray) -> int:
        """Note where the steps after `done` led. Returns the steps made or given up."""
        if self.stopped:
            return 0
        reached, self._last = done + len(rates), position
        if not np.isfinite(position).all():
            raise InferenceError(
                f"The loss turned NaN within {reached} steps of training. Check the model for a "
                "log, a square root or a scale that can leave its domain, and standardise the "
                "inputs and the target."
            )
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
