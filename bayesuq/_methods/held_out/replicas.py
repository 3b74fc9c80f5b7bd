"""Cross-validation of a network that was trained elsewhere, in a way that is not known.

A replica is the same architecture, trained from fresh weights without one fold of the rows, and
stopped when it fits the others as closely as the network does. It is then about as overconfident.

Leaving rows out of the linearised network would need no training, but it cannot forget the
features that they shaped, and near an exact fit its answer hangs on an unknown weight decay.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.few_rows import is_costly
from bayesuq._analysis.minibatches import minibatch, require_minibatches
from bayesuq._errors import InferenceError
from bayesuq._methods.held_out.adjustments import is_logits, row_parameters
from bayesuq._methods.held_out.folds import Fold, fold_of, row_weights, split_rows
from bayesuq._methods.optimising.adam import no_moments
from bayesuq._methods.optimising.initial_weights import given_weights
from bayesuq._methods.optimising.objective import LIKELIHOOD, Member
from bayesuq._methods.optimising.scales import site_names
from bayesuq._methods.optimising.training_steps import settled, steps
from bayesuq._model.bound import BoundModel, bind, carried_mask
from bayesuq._model.treatment import declaration_of
from bayesuq._model.unsampled import KEY_TAG, STATE_TAG
from bayesuq._progress import bar
from bayesuq._rewriting.training import for_training, has_statistics
from bayesuq._seeds import generator

# Adam's largest step, as a share of the size of the trained weights.
_RATE = 0.03
_WARM_UP = 50
_BATCH_SIZE = 128
_FULL_BATCH_WORK = 2e6
_WATCHED_ROWS = 512
_SETTLING_BATCHES = 16
# A replica that falls short of the network's fit overstates its error. It may do so by some nats
# for each value, which leave 90% intervals under 95%, plus a share of its gap on held-out rows.
_SHORTFALL, _SHARE_OF_GAP = 0.15, 0.25
# The second try is this many times as long, if that is no more than so much work.
_LONGER, _MOST_WORK = 8, 2e11


def _fit_of(bound: BoundModel, position: Any, rows: Any, data: Any) -> tuple[Any, Any]:
    """The log likelihood of the rows as `steps` scores it, and the size of their logits."""
    batch, squares = minibatch(bound, data, rows), jnp.zeros(())
    for path, leaf in jax.tree.leaves_with_path(row_parameters(bound, position, batch)):
        if is_logits(path):
            squares += jnp.var(leaf, axis=-1).mean()
    return bound.terms(position, batch).rows, jnp.sqrt(squares)


def _whole_network(bound: BoundModel) -> BoundModel:
    """The model with no layer frozen, and with dropout and BatchNorm that train."""
    if not (declared := declaration_of(bound.source.function)):
        return bound
    source = replace(bound.source, function=declared.unfrozen, mode=None, carried=())
    return for_training(bind(replace(source, buffers=bound.arguments.buffers)))


def copied(origin: BoundModel, position: np.ndarray, to: BoundModel, into: np.ndarray) -> Any:
    """`into`, a position of `to`, with the sites that it shares taken from `position`."""
    into = into.copy()
    for name in origin.layout.keys() & to.layout.keys():
        into[to.layout[name].start : to.layout[name].stop] = origin.layout[name].read(position).flat
    return into


def _glorot_sd(shape: tuple[int, ...]) -> float:
    """Libraries order their axes differently, so the two longest are taken for the layer's ends."""
    first, second = sorted((1, 1, *shape))[-2:]
    return float(np.sqrt(2 * first * second / ((first + second) * np.prod(shape))))


class _Retrainer:
    """Trains replicas of the network at `position`. Its `fixed` sites keep their values."""

    def __init__(self, bound: BoundModel, position: np.ndarray, fixed: list[str]) -> None:
        self.bound, self.position = bound, position
        self.whole = whole = _whole_network(bound)
        require_minibatches(whole, "Cross-validation")
        self.given = copied(bound, position, whole, np.nan_to_num(given_weights(whole)))
        self.is_state = carried_mask(whole, STATE_TAG, KEY_TAG)
        self.blocks = [
            block
            for name, block in whole.layout.items()
            if name not in fixed and not self.is_state[block.start : block.stop].any()
        ]
        sizes = [np.sqrt(np.mean(block.read(self.given) ** 2)) for block in self.blocks]
        self.units = np.zeros(whole.size, whole.dtype)
        for block, size in zip(self.blocks, sizes, strict=True):
            # A bias that stayed near zero may have to move in another network.
            floor = np.median(sizes) if len(block.shape) < 2 else 0
            self.units[block.start : block.stop] = _RATE * max(size, floor)
        rows = bound.num_rows or 0
        is_whole = rows * whole.size <= _FULL_BATCH_WORK and not is_costly(whole)
        self.batch_size = None if is_whole else _BATCH_SIZE
        self.chunk = 10 if rows <= 10 * _BATCH_SIZE else 40
        work = whole.size * (self.batch_size or rows)
        self.num_steps = int(np.clip(2e10 // work, 1600, 4000)) // self.chunk * self.chunk
        self.can_lengthen = _LONGER * self.num_steps * work <= _MOST_WORK

    def _fresh_weights(self, random: np.random.Generator) -> np.ndarray:
        """Each array's own values, shuffled, and no more spread out than an initialiser's."""
        start = self.given.copy()
        for block in self.blocks:
            values = start[block.start : block.stop]
            random.shuffle(values)
            mean, limit = values.mean(), _glorot_sd(block.shape)
            values[:] = mean + (values - mean) * limit / max(values.std(), limit)
        return start

    def _fit(self, position: np.ndarray, rows: np.ndarray) -> tuple[float, float]:
        inputs = (position.astype(self.whole.dtype), rows, self.whole.data)
        score, logits = self.whole.compile(_fit_of, *inputs, quick=True).numpy(*inputs)
        return float(score), float(logits)

    def replica(
        self, rows: np.ndarray, held: np.ndarray, length: int, random: np.random.Generator
    ) -> tuple[np.ndarray, float] | None:
        """One trained on the `rows`, and its `Fold.stretch`; `None` if it cannot fit them as well.

        No fold keeps over `length` rows.
        """
        watched, held = (
            np.resize(random.permutation(part), min(length, _WATCHED_ROWS)) for part in (rows, held)
        )
        sites = self.whole.structure.sites
        values = sum(np.prod(sites[name].shape) for name in self.whole.structure.row_sites)
        allowed = _SHORTFALL * values * row_weights(self.whole).mean()
        goal, logits = self._fit(self.given, watched)
        while True:
            position = self._train(rows, length, watched, goal, random)
            score, reached = self._fit(position, watched)
            gap = self._fit(self.given, held)[0] - self._fit(position, held)[0]
            if goal - score <= allowed + _SHARE_OF_GAP * max(gap, 0):
                return position.astype(float), logits / reached if logits and reached else 1.0
            if not self.can_lengthen:
                return None
            self.num_steps, self.can_lengthen = _LONGER * self.num_steps, False

    def _train(
        self,
        rows: np.ndarray,
        length: int,
        watched: np.ndarray,
        goal: float,
        random: np.random.Generator,
    ) -> np.ndarray:
        """Adam from fresh weights, until the `watched` rows' log likelihood reaches `goal`."""
        whole, size = self.whole, min(self.batch_size or length, length)
        count = self.num_steps * size
        queue = [random.permutation(rows) for _ in range(-(-count // len(rows)))]
        batches = np.concatenate(queue)[:count].reshape(-1, size)
        if self.batch_size is None:
            batches[:] = np.resize(rows, size)
        times = np.arange(self.num_steps)
        rates = np.minimum((times + 1) / _WARM_UP, (1 + np.cos(np.pi * times / len(times))) / 2)
        keys = random.integers(2**32, size=(len(times), 2), dtype=np.uint32)
        position, last = self._fresh_weights(random).astype(whole.dtype), -np.inf
        state, program = (position, no_moments(whole.size, whole.dtype)), None
        for part in times.reshape(-1, self.chunk):
            schedule = rates[part].astype(whole.dtype), batches[part], keys[part]
            inputs = (state, schedule, self.units, Member(), (None, watched), whole.data)
            program = program or whole.compile(steps, *inputs, loss=LIKELIHOOD, augment=None)
            state, score = program(*inputs)
            if not np.isfinite(score := float(score)):
                break
            share = (goal - last) / (score - last) if score >= goal > last > -np.inf else 1.0
            position, last = position + share * (np.asarray(state[0]) - position), score
            if score >= goal:
                break
        if has_statistics(whole):
            ending = (position, batches[:_SETTLING_BATCHES], whole.data)
            position = whole.compile(settled, *ending).numpy(*ending)
        return position

    def as_model(self, replica: np.ndarray) -> tuple[BoundModel, np.ndarray]:
        """The user's model with the replica's frozen layers, and the replica's position in it."""
        bound, whole = self.bound, self.whole
        position = copied(whole, replica, bound, self.position)
        if declaration_of(bound.source.function):
            buffers = {
                name: whole.layout[name].read(replica).astype(old.dtype)
                if name in whole.layout
                else old
                for name, old in bound.arguments.buffers.items()
            }
            source = replace(bound.source, buffers=buffers)
            bound = replace(
                bound, source=source, arguments=replace(bound.arguments, buffers=buffers)
            )
        return bound, position


def replica_folds(
    bound: BoundModel, position: np.ndarray, scales: np.ndarray, key: np.ndarray, remedy: str
) -> list[Fold]:
    """Replicas of the network at `position`. The mask `scales` (size,) marks what is no weight.

    Raises:
        InferenceError: With the `remedy`, if they cannot be made to fit their rows as it does.
    """
    random, retrainer = generator(key), _Retrainer(bound, position, site_names(bound, scales))
    splits, folds = split_rows(bound, random, retrainer.whole.size), []
    is_used = row_weights(bound) > 0
    longest, most_kept = splits.sum(axis=1).max(), (is_used & ~splits).sum(axis=1).max()
    with bar("cross-validating", len(splits)) as advance:
        for held in splits:
            rows = np.flatnonzero(is_used & ~held)
            if not (found := retrainer.replica(rows, np.flatnonzero(held), most_kept, random)):
                raise InferenceError(
                    "The network's error on new rows cannot be estimated: copies trained for "
                    f"{retrainer.num_steps:,} steps fit its rows worse than it does. {remedy}"
                )
            fold = fold_of(*retrainer.as_model(found[0]), held, longest)
            folds.append(fold._replace(stretch=found[1]))
            advance(1)
    return folds
