"""Weighted sums of rows' expected outcomes, a chunk of rows and a block of draws at a time."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.few_rows import is_costly
from bayesuq._errors import DataError, InferenceError, UnsupportedModelError
from bayesuq._estimates.columns import Grouping, Input
from bayesuq._estimates.effects import may_be_time
from bayesuq._families.linearisation import free_parameters
from bayesuq._families.tails import bounds
from bayesuq._families.wrappers import core
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._posterior.discrete_draws import positions_to_predict
from bayesuq._posterior.predicting import predictive_for
from bayesuq._posterior.record import FitState
from bayesuq._predictive import properties
from bayesuq._predictive.predictive import mixture_of
from bayesuq._queries.query import Apart, Query
from bayesuq._queries.simulated import with_statistics_held
from bayesuq._queries.window import Window
from bayesuq._runtime.blocks import map_blocks, padded_indices
from bayesuq._seeds import split_key

_CHUNK, _COSTLY_CHUNK = 2**14, 256
_ROWS_PER_CALL = 2**22
_MAX_BLOCK = 256
# Rows drawn for each training row. Their noise then adds about 1/16 to an average's variance.
_OVERSAMPLING = 16
_LEAST_DRAWN, _MOST_DRAWN = 2**20, 2**33


class Averages(NamedTuple):
    """(draws, groups, ...) values; whether the last axis is classes; and if all lie in [0, 1]."""

    values: np.ndarray
    has_classes: bool
    is_share: bool


class _NoClosedForm(Exception):
    """The likelihood has no formula for its mean."""


def averages(
    state: FitState, query: Query, grouping: Grouping, key: np.ndarray, varied: Input | None
) -> Averages:
    """Each group's average expected outcome, or its derivative in `varied`.

    With one `key`, queries on the same rows share their new groups and per-row latents.
    """
    try:
        found = _summed(state, query, grouping, key, varied)
    except _NoClosedForm:
        if varied is not None:
            raise UnsupportedModelError(
                "The likelihood has no formula for its mean, so there is none to differentiate. "
                "Use contrast between two close values."
            ) from None
        found = _integrated(state, query, grouping, key)
    except TypeError:
        # A custom_vjp, as in odeint, has only a reverse mode.
        if varied is None or may_be_time(state.require_model(), varied.argument):
            raise
        found = _summed(state, query, grouping, key, varied, reverse=True)
    if not np.isfinite(found.values).all():
        raise InferenceError(
            f"The expected outcome{' or its slope' * bool(varied)} is not finite in draw "
            f"{np.argwhere(~np.isfinite(found.values))[0, 0]}: the likelihood has no mean, or a "
            "parameter is out of range on these rows. Call predict on them, which names such a "
            "row and gives quantiles."
        )
    return found


def linearised(target: Callable[[Any], Any], position: Any, anchor: Any) -> Any:
    """The distribution `target(position)`, linearised as predictions are if there is an anchor."""
    if anchor is None:
        return target(position)
    free, change = jax.jvp(
        lambda at: free_parameters(target(at))[0], (anchor,), (position - anchor,)
    )
    return free_parameters(target(anchor))[1](jax.tree.map(jnp.add, free, change))


def draw_inputs(
    state: FitState, positions: np.ndarray, keys: list[np.ndarray], indices: np.ndarray
) -> tuple[Any, ...]:
    """These draws' positions, their anchors if they have any, and their two keys."""
    anchors, chosen = state.draws.anchors, state.draws.anchor_index
    if anchors is not None:
        anchors = anchors[0 * indices if chosen is None else chosen[indices]]
        anchors = anchors.astype(positions.dtype)
    return positions[indices], anchors, keys[0][indices], keys[1][indices]


def _summed(
    state: FitState,
    query: Query,
    grouping: Grouping,
    key: np.ndarray,
    varied: Input | None,
    *,
    reverse: bool = False,
) -> Averages:
    bound, size = state.require_model(), query.num_rows
    positions = np.asarray(positions_to_predict(state, bound, query), bound.dtype)
    count, chunk = len(positions), size
    if isinstance(query.windows, Apart):
        most = _COSTLY_CHUNK if is_costly(bound) else _CHUNK
        chunk = min(most, max(8, 1 << (size - 1).bit_length()))
    replicates = _replicates(bound, grouping, count) if query.has_row_latents else 1
    block = max(1, min(_ROWS_PER_CALL // (chunk * replicates), _MAX_BLOCK, count))
    member_keys, row_keys = (split_key(part, count) for part in split_key(key, 2))
    settings: dict[str, Any] = {
        "groups": len(grouping.labels),
        "replicates": replicates,
        "varied": varied,
        "reverse": reverse,
    }
    total, is_share, program = np.zeros(()), True, None
    for start in range(0, size, chunk):
        window, rows = query.chunk(start, chunk), padded_indices(start, chunk, size)
        window = window if varied is None else _differentiable(bound, window, varied.argument)
        shares = np.where(start + np.arange(chunk) < size, grouping.shares[rows], 0)
        shared = window, grouping.codes[rows], shares.astype(bound.dtype)
        take = partial(draw_inputs, state, positions, [member_keys, row_keys ^ np.uint32(start)])
        program = program or bound.compile(_sums, take(np.zeros(block, int)), *shared, **settings)

        def run(indices: np.ndarray, on: Any = (program, take, shared)) -> Any:
            return on[0].numpy(on[1](indices), *on[2])

        sums, (has_classes, within) = map_blocks(run, count, block)
        total, is_share = total + sums.astype(float), is_share and bool(within.all())
    return Averages(total, bool(has_classes[0]), is_share)


def _replicates(bound: BoundModel, grouping: Grouping, num_draws: int) -> int:
    """How often each row is drawn, so that its own noise does not pass for uncertainty."""
    fewest = 1 / np.bincount(grouping.codes, grouping.shares**2).max()
    wanted = max(_OVERSAMPLING * rows_of(bound).size, _LEAST_DRAWN / num_draws)
    replicates = 1 << (math.ceil(wanted / fewest) - 1).bit_length()
    if (
        replicates > 4 * _OVERSAMPLING
        and replicates * len(grouping.codes) * num_draws > _MOST_DRAWN
    ):
        raise DataError(
            f"Each row has values that are drawn, and a group of {fewest:.0f} rows would need "
            f"{replicates:,} of them in every draw. Ask for fewer rows, or for larger groups."
        )
    return replicates


def _differentiable(bound: BoundModel, window: Window, name: str) -> Window:
    """With the argument as traced floats."""
    if name in rows_of(bound).arguments.arrays:
        window = with_statistics_held(bound, window)

    def floating(arguments: Arguments) -> Arguments:
        value = np.asarray(arguments.values[name], bound.dtype)
        return replace(arguments, arrays=arguments.arrays | {name: value})

    training = window.statistics_from and floating(window.statistics_from)
    return replace(window, arguments=floating(window.arguments), statistics_from=training)


def _sums(
    bound: BoundModel,
    inputs: Any,
    window: Window,
    codes: Any,
    shares: Any,
    *,
    groups: int,
    replicates: int,
    varied: Input | None,
    reverse: bool,
) -> Any:
    def once(position: Any, anchor: Any, *keys: Any) -> Any:
        def summed(step: Any) -> Any:
            moved = window if varied is None else _shifted(bound, window, varied, step)

            def target(at: Any) -> Any:
                return moved.site(bound, at, *keys).outcome[0]

            values, others = _expected(linearised(target, position, anchor))
            weights = shares.reshape(-1, *[1] * (values.ndim - 1))
            terms = jnp.where(weights > 0, weights * values, 0)
            if groups == 1:
                return terms.sum(axis=0)[None], others
            return jax.ops.segment_sum(terms, codes, groups), others

        zero = jnp.zeros((), shares.dtype)
        sums, (is_valid, facts) = (
            summed(zero) if varied is None else _derivative(summed, zero, reverse)
        )
        return jnp.where(is_valid, sums, jnp.nan), facts

    def draw(each: Any) -> Any:
        if replicates == 1:
            return once(*each)
        keys = jax.random.split(each[3], replicates)
        together = min(replicates, 1 << (_CHUNK // len(shares) // 4).bit_length())
        sums, facts = jax.lax.map(partial(once, *each[:3]), keys, batch_size=together)
        return sums.mean(axis=0), (facts[0][0], facts[1].all())

    return jax.lax.map(draw, inputs)


def _derivative(function: Callable[[Any], Any], at: Any, reverse: bool) -> tuple[Any, Any]:
    """Of the first result of a function of one number; and its second result."""
    if not reverse:
        return jax.jvp(function, (at,), (jnp.ones_like(at),), has_aux=True)[1:]
    values, pull_back, others = jax.vjp(function, at, has_aux=True)

    def entry(place: Any) -> Any:
        one_hot = jax.nn.one_hot(place, values.size, dtype=values.dtype)
        return pull_back(one_hot.reshape(values.shape))[0]

    return jax.lax.map(entry, jnp.arange(values.size)).reshape(values.shape), others


def _shifted(bound: BoundModel, window: Window, varied: Input, step: Any) -> Window:
    name, column = varied
    old = window.arguments.arrays[name]
    moved = {name: old + step if column is None else old.at[:, column].add(step)}
    training = window.statistics_from
    if training is not None and name not in rows_of(bound).arguments.arrays:
        training = training.updated(moved)  # A setting reaches the statistics too.
    return replace(window, arguments=window.arguments.updated(moved), statistics_from=training)


def _expected(distribution: Any) -> tuple[Any, Any]:
    """(rows, ...) means or class probabilities; whether they are valid, and what they are."""
    base, shape = core(distribution), distribution.shape()
    classes = properties.count_classes(distribution)
    if classes is None or type(base) in (dist.BernoulliLogits, dist.BernoulliProbs):
        if (moments := properties.moments(distribution)) is None:
            raise _NoClosedForm
        faults = properties.first_faults(distribution, []).values()
        low, high = bounds(distribution)
        is_share = jnp.all(jnp.asarray(low) >= 0) & jnp.all(jnp.asarray(high) <= 1)
        is_valid = jnp.array([first == shape[0] for first in faults], bool).all()
        return moments[0].astype(float), (is_valid, (False, is_share))
    if isinstance(base, dist.CategoricalProbs):
        probs = jnp.broadcast_to(base.probs, (*shape, classes))
    else:
        probs = jnp.exp(properties.class_log_probs(distribution, classes))
    is_valid = (probs >= 0).all() & (jnp.abs(probs.sum(axis=-1) - 1) < 1e-3).all()
    is_binary = base.support is dist.constraints.boolean
    return probs[..., 1] if is_binary else probs, (is_valid, (not is_binary, True))


def _integrated(state: FitState, query: Query, grouping: Grouping, key: np.ndarray) -> Averages:
    """From the predictive's means, which it finds by sums or quadrature."""
    if query.has_row_latents or query.dependence != "none":
        raise UnsupportedModelError(
            "The likelihood has no formula for its mean, and these rows also have values that are "
            "drawn. Give its class a mean and a variance, or average predict(...).sample()."
        )
    mixture = mixture_of(predictive_for(state, state.require_model(), query, key))
    total = np.zeros((len(grouping.labels), mixture.num_draws, *query.shape))
    for chunk, rows in mixture.chunks():
        terms = np.einsum("dr...,r->rd...", chunk.means()[:, 0], grouping.shares[rows])
        np.add.at(total, grouping.codes[rows], terms)
    low, high = mixture.limits
    return Averages(total.swapaxes(0, 1), False, bool(low.min() >= 0 and high.max() <= 1))
