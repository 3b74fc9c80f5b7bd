"""A network, and rows that it was not trained on."""

from typing import Any, NamedTuple

import numpy as np

from bayesuq._analysis.few_rows import rows_at_once
from bayesuq._analysis.minibatches import independent_rows, require_minibatches
from bayesuq._errors import BayesuqError, DataError
from bayesuq._methods.optimising.scales import has_minibatches
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._queries.matching import match_inputs, match_outcomes
from bayesuq._queries.new_data import query_of
from bayesuq._queries.outcomes import observed

_NUM_FOLDS = 5
FEWEST_ROWS = 2 * _NUM_FOLDS
_LARGEST_FOLD = 1500
_VALUES_A_WEIGHT = 10
_MOST_VALIDATION_ROWS = 5000
# Folds are held out until they have this many rows. Each costs a training, so a large network
# makes do with fewer.
_ENOUGH_ROWS, _ENOUGH_IF_LARGE, _LARGE = 1000, 400, 5000


class Fold(NamedTuple):
    """A network and the rows on which it is judged.

    Attributes:
        bound: The model on the rows that trained it; the others have no weight.
        position: (size,) its weights.
        batches: The held-out rows, in equal blocks that fit in memory.
        stretch: The factor that makes its logits as large as those of the network it stands for.
    """

    bound: BoundModel
    position: np.ndarray
    batches: tuple[Batch, ...]
    stretch: float = 1.0


def row_weights(bound: BoundModel) -> np.ndarray:
    """(rows,) the user's, or ones."""
    weights = bound.source.weights
    return np.ones(bound.num_rows or 0) if weights is None else np.asarray(weights, float)


def can_hold_out(bound: BoundModel) -> bool:
    """Whether it has enough rows, and they are independent."""
    return int(np.count_nonzero(row_weights(bound))) >= FEWEST_ROWS and has_minibatches(bound)


def can_overfit(bound: BoundModel) -> bool:
    """Whether it has too few observed values for each weight to be judged on those it has seen."""
    sites = bound.structure.sites.values()
    count = sum(np.prod(site.shape) for site in sites if site.role == "observed")
    return bool(count < _VALUES_A_WEIGHT * bound.size)


def split_rows(bound: BoundModel, random: np.random.Generator, num_weights: int) -> np.ndarray:
    """(folds, rows) true on the rows that each fold holds out."""
    order = random.permutation(np.flatnonzero(row_weights(bound)))
    parts = [part[:_LARGEST_FOLD] for part in np.array_split(order, _NUM_FOLDS)]
    enough = _ENOUGH_ROWS if num_weights <= _LARGE else _ENOUGH_IF_LARGE
    everything = np.arange(bound.num_rows or 0)
    return np.array([np.isin(everything, part) for part in parts[: -(-enough // len(parts[0]))]])


def _in_blocks(
    bound: BoundModel, arguments: Arguments, rows: np.ndarray, weights: np.ndarray, length: int
) -> tuple[Batch, ...]:
    """The `rows`, padded with weightless ones to at least `length`, so that folds share code."""
    count = -(-length // rows_at_once(bound))
    spare = length - len(rows) + -length % count
    indices = np.pad(rows, (0, spare), "edge").reshape(count, -1)
    shares = np.pad(weights[rows], (0, spare)).reshape(count, -1).astype(bound.dtype)
    take = independent_rows(bound).arguments.take
    return tuple(Batch(take(arguments, i), s) for i, s in zip(indices, shares, strict=True))


def fold_of(bound: BoundModel, position: np.ndarray, held: np.ndarray, length: int) -> Fold:
    """For a network trained without the rows `held`, a mask. No fold has over `length` of them."""
    weights = row_weights(bound)
    batches = _in_blocks(bound, bound.arguments, np.flatnonzero(held), weights, length)
    return Fold(bound.with_data({}, weights * ~held), position, batches)


def training_batch(bound: BoundModel, count: int) -> Batch:
    """Up to `count` evenly spaced rows, equally weighted."""
    rows = np.linspace(0, (bound.num_rows or 0) - 1, min(count, rows_at_once(bound))).astype(int)
    return Batch(independent_rows(bound).arguments.take(bound.arguments, rows))


def _hashes(arguments: Arguments, names: list[str], rows: np.ndarray) -> np.ndarray:
    arrays = [np.asarray(arguments.arrays[name]) for name in names]
    return np.array([hash(tuple(a[i].astype("float32").tobytes() for a in arrays)) for i in rows])


def validation_batches(bound: BoundModel, data: Any) -> tuple[Batch, ...]:
    """The user's held-out rows, read as `predict` reads them, less those without an outcome."""
    require_minibatches(bound, "validation")
    try:
        is_new = query_of(bound, data).has_new_members
        outcomes = np.ma.getdata(observed(bound, data))
        inputs, values = match_inputs(bound, data), match_outcomes(bound, data).values
    except BayesuqError as error:
        raise type(error)(f"In validation: {error}") from error
    if is_new or inputs.bound is not bound:
        raise DataError("validation has groups or arguments that the fit has not. Leave them out.")
    structure = bound.structure
    per_row = sorted(independent_rows(bound).arguments.arrays)
    needed = structure.observed_arguments(structure.row_sites) & {*per_row}
    if absent := needed - values.keys():
        raise DataError(f"validation lacks the outcome {min(absent)!r}. Add it under that name.")
    rows = np.flatnonzero(~np.isnan(outcomes).reshape(len(outcomes), -1).any(axis=1))
    if len(rows) < FEWEST_ROWS:
        raise DataError(
            f"validation has {len(rows)} rows with an outcome. Pass at least {FEWEST_ROWS}, or "
            "leave it out."
        )
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_VALIDATION_ROWS)).astype(int)]
    arguments = inputs.arguments.updated({name: values[name] for name in needed})
    seen = _hashes(bound.arguments, per_row, np.arange(bound.num_rows or 0))
    # Where training rows repeat each other, new ones will repeat them too.
    by_chance = 1 - len(np.unique(seen)) / len(seen)
    if np.isin(_hashes(arguments, per_row, rows), seen).mean() > 0.1 + 4 * by_chance:
        raise DataError("validation holds the training rows. Pass other rows, or leave it out.")
    return _in_blocks(bound, arguments, rows, np.ones(len(outcomes)), len(rows))
