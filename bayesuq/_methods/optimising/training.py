"""Adam for networks, whose loss has no isolated mode for Newton's method to find."""

from collections.abc import Callable
from functools import partial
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
from bayesuq._runtime.programs import Program
from bayesuq._seeds import generator, split_key

_FULL_BATCH_ROWS = 512
_BATCH_SIZE = 256
_MAX_WATCHED_ROWS = 1024
_RATE = 0.08
_SCALE_RATE = 0.02
_MAX_DRIFT = 0.3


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
    units: jax.Array,
    schedule: tuple[Any, Any, Any],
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
    """Starts and trains the members of one network. Any thread may run what `prepare` gives.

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

    def prepare(self, loss: Loss, member: Member, guarded: bool) -> Callable[..., Trained]:
        """Compile, on the calling thread, for members like this one. Returns `_train`."""
        random = np.random.default_rng(0)
        watched = self._watched(np.ones(self._rows) if guarded else None, random)
        examples = (
            self._fresh(self._centre),
            self.units.astype(self.bound.dtype),
            self._schedule(0, self._chunk, random),
            member,
            watched,
            self.bound.data,
        )
        program = self.bound.compile(_steps, *examples, loss=loss, augment=self._augment)
        return partial(self._train, program)

    def _fresh(self, position: np.ndarray) -> tuple[Any, Any]:
        return position.astype(self.bound.dtype), no_moments(self.bound.size, self.bound.dtype)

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

    def _train(
        self,
        program: Program,
        start: np.ndarray,
        key: np.ndarray,
        member: Member,
        *,
        frozen: np.ndarray,
        advance: Callable[[int], object],
        num_steps: int | None = None,
        held_out: np.ndarray | None = None,
    ) -> Trained:
        """Train the coordinates that are not `frozen`, with a cosine schedule.

        Given the weights (rows,) of `held_out` rows, return the weights that predicted them best.
        """
        bound, random = self.bound, generator(key)
        total = num_steps or self.num_steps
        units = np.where(frozen, 0, self.units).astype(bound.dtype)
        state, watched = self._fresh(start), self._watched(held_out, random)
        best, best_score, best_step = start, -np.inf, 0
        halfway, reach = start, 0.0
        for done in range(0, total, self._chunk):
            schedule = self._schedule(done, total, random)
            state, score = program(state, units, schedule, member, watched, bound.data)
            position = np.asarray(state[0])
            if not np.isfinite(position).all():
                raise InferenceError(
                    f"The loss turned NaN within {done + self._chunk} steps of training. Check "
                    "the model for a log, a square root or a scale that can leave its domain, and "
                    "standardise the inputs and the target."
                )
            if held_out is None or float(score) > best_score:
                best, best_score, best_step = position, float(score), done
            if done + self._chunk <= total / 2:
                halfway = position
            else:
                reach += schedule[0].sum()
            advance(min(self._chunk, total - done))
            if done - best_step > max(total // 4, 1000):
                advance(max(total - done - self._chunk, 0))
                break
        if best_score == -np.inf:
            raise InferenceError(
                "The trained network gives some training rows no density. Standardise the inputs "
                "and the target, or use a likelihood with heavier tails."
            )
        if best_step + self._chunk < total / 2:
            return Trained(best, 0.0)
        moved = np.abs(position - halfway)[units > 0] / units[units > 0]
        return Trained(best, float(moved.mean() / reach))
