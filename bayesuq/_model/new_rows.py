"""The target's distribution on rows that the fit has not seen."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._errors import BayesuqError, DataError, UnsupportedModelError
from bayesuq._model.arguments import (
    Arguments,
    describe,
    is_numbers,
    refuse_non_finite,
)
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import fitted, this_step
from bayesuq._model.dataflow import names
from bayesuq._model.distributions import scorable
from bayesuq._model.matching import assemble, read_like_training
from bayesuq._model.rows import IndependentRows, agree, changed_axes, independent_rows
from bayesuq._model.sites import Message, Site, bijection_of, run_model
from bayesuq._model.starts import reference_position
from bayesuq._model.validation import (
    index_suspects,
    outside_support,
    refuse_bad_indices,
)
from bayesuq._runtime.blocks import padded_indices
from bayesuq._runtime.programs import tracing

_ANY_KEY = np.zeros(2, np.uint32)
_MAX_CHECKED_ROWS = 4096


@dataclass(frozen=True)
class NewRows:
    """Validated arguments for prediction.

    Attributes:
        shape: The shape of one row's target.
        has_row_latents: Whether the target depends on a latent that each row draws afresh.
        has_new_members: Whether it depends on a plate that grew.
    """

    arguments: Arguments
    rows: IndependentRows
    num_rows: int
    shape: tuple[int, ...]
    has_row_latents: bool
    has_new_members: bool

    def chunk(self, start: int, size: int) -> Arguments:
        """`size` rows from `start`; past the end, the last row is repeated."""
        return self.rows.take(self.arguments, padded_indices(start, size, self.num_rows))


def target_site(
    bound: BoundModel,
    position: Any,
    arguments: Arguments,
    member_key: Any = _ANY_KEY,
    row_key: Any = _ANY_KEY,
    grown: set[str] | None = None,
) -> Site:
    """Run the model on new rows: fitted latents are kept, and others drawn given those."""
    per_row = dict(independent_rows(bound).latents)

    def latent(message: Message) -> Any:
        name = message["name"]
        if name in per_row:
            return _draw(bound, message, row_key)
        bijection, wanted = bijection_of(message)
        block = fitted(bound.layout, message)
        value = this_step(block.read(position), message)
        axes = [a for a in changed_axes(block.shape, wanted, message) if wanted[a] > block.shape[a]]
        # A plate that shrank, as one sized by the groups present does, keeps all its members.
        if not axes:
            return bijection(value)
        if grown is not None:
            grown.add(name)
        kept = tuple(slice(length) for length in block.shape[: max(axes) + 1])
        padded = bijection(jnp.zeros(wanted).at[kept].set(value))
        return _draw(bound, message, member_key).at[kept].set(padded[kept])

    return run_model(bound.source.function, arguments, latent)[bound.target]


def _draw(bound: BoundModel, message: Message, key: Any) -> Any:
    name, shape = message["name"], message["kwargs"]["sample_shape"]
    if bound.structure.sites[name].can_sample:
        return message["fn"].sample(jax.random.fold_in(key, zlib.crc32(name.encode())), shape)
    if name not in bound.structure.ancestors(bound.target):
        bijection, shape = bijection_of(message)
        return bijection(jnp.zeros(shape))
    raise UnsupportedModelError(
        f"New rows need new values of site {name!r}, but its prior cannot be sampled. "
        "Give it a proper prior."
    )


def target_arguments(bound: BoundModel) -> frozenset[str]:
    """The per-row arguments that only the target's value is computed from."""
    facts, rows = bound.structure.sites[bound.target], independent_rows(bound)
    inputs = _inputs(bound)
    own = (names(facts.value_from, "argument") & set(rows.arrays)) - inputs
    if not own:
        raise UnsupportedModelError(
            f"Cannot predict: the distribution of site {bound.target!r} is computed from the "
            "value that it observes. Pass what it needs, such as lags, as another argument."
        )
    return own


def _inputs(bound: BoundModel) -> frozenset[str]:
    """The traced arguments that a new row's target depends on."""
    sites = bound.structure.sites
    redrawn = bound.structure.ancestors(bound.target) & dict(independent_rows(bound).latents).keys()
    found = [names(sites[name].distribution_from, "argument") for name in (bound.target, *redrawn)]
    return frozenset().union(*found)


def read_new_rows(bound: BoundModel, data: Any) -> NewRows:
    target, rows, structure = bound.target, independent_rows(bound), bound.structure
    hidden = target_arguments(bound)
    values, ignored = read_like_training(bound, data)
    observed = structure.observed_arguments(bound.structure.row_sites)
    needed = _inputs(bound) | (bound.arguments.static.values.keys() - observed)
    arguments, size = assemble(bound, values, ignored, needed, hidden)
    training = bound.arguments.values
    # A model that was fitted to NaN or infinite values of an argument knows what they mean.
    coping = {n for n, v in training.items() if is_numbers(v) and not np.isfinite(v).all()}
    refuse_non_finite({name: value for name, value in values.items() if name in needed - coping})
    _refuse_shared_row_latents(bound, values)
    _refuse_other_members(bound, values)
    shape, grown = _trace_target(bound, arguments)
    if shape != (size, *structure.sites[target].shape[1:]):
        raise DataError(
            f"On these {size} rows site {target!r} has shape {shape}. Check the arguments against "
            f"the fit's: {describe(values)}."
        )
    if grown:
        _require_fitted_rows_unchanged(bound, arguments, grown)
    ancestors = bound.structure.ancestors(bound.target)
    has_row_latents = bool(ancestors & dict(rows.latents).keys())
    result = NewRows(arguments, rows, size, shape[1:], has_row_latents, bool(grown & ancestors))
    if index_suspects(bound, arguments):
        chunk_size = _bucket(size)
        for start in range(0, size, chunk_size):
            refuse_bad_indices(bound, result.chunk(start, chunk_size), _target_leaves, start)
    return result


def _bucket(size: int) -> int:
    """One of few chunk sizes, so that other numbers of rows need no compilation."""
    return 256 if size <= 1024 else _MAX_CHECKED_ROWS


def _target_leaves(bound: BoundModel, position: Any, arguments: Arguments) -> Any:
    return jax.tree.leaves(target_site(bound, position, arguments).distribution)


def _trace_target(bound: BoundModel, arguments: Arguments) -> tuple[tuple[int, ...], set[str]]:
    grown: set[str] = set()

    def outcome(arguments: Arguments) -> Any:
        site = target_site(bound, jnp.zeros(bound.size), arguments, grown=grown)
        return jnp.zeros(site.outcome[0].shape())

    try:
        with tracing(bound.dtype):
            return jax.eval_shape(outcome, arguments).shape, grown
    except BayesuqError:
        raise
    except Exception as error:
        raise DataError(
            f"On the new rows the model raised {type(error).__name__} "
            f"({next(iter(str(error).splitlines()), '')}). Check its arguments: "
            f"{describe(arguments.values)}."
        ) from error


def _refuse_shared_row_latents(bound: BoundModel, values: Mapping[str, Any]) -> None:
    """A latent drawn from its prior would ignore what the row's other observations say of it."""
    redrawn = bound.structure.ancestors(bound.target) & dict(independent_rows(bound).latents).keys()
    for name in bound.structure.row_sites:
        supplied = names(bound.structure.sites[name].value_from, "argument") & values.keys()
        shared = redrawn & bound.structure.ancestors(name)
        if name != bound.target and shared and supplied:
            raise UnsupportedModelError(
                f"Cannot predict: each new row's {min(shared)!r} would have to be inferred from "
                f"its {min(supplied)!r}. Leave {min(supplied)!r} out to predict without it, or fit "
                "with the new rows included and their targets masked."
            )


def _refuse_other_members(bound: BoundModel, values: Mapping[str, Any]) -> None:
    """An array that describes groups may gain entries, but the fitted groups stay who they are."""
    rows, training = independent_rows(bound), bound.arguments.values
    kept = bound.structure.ancestors(bound.target) - dict(rows.latents).keys()
    sites = bound.structure.sites
    in_priors = frozenset().union(*(names(sites[n].distribution_from, "argument") for n in kept))
    for name in values.keys() - set(rows.arrays):
        old, new = training.get(name), values[name]
        if not is_numbers(old) or (old.shape == new.shape and name not in in_priors):
            continue
        start = new[tuple(slice(length) for length in old.shape)]
        if not np.array_equal(start, old, equal_nan=True):
            raise DataError(
                f"Argument {name!r} does not have an entry per row, and differs from the fit's. "
                "Leave it out; or, for new groups, append their entries to the training values "
                "and number the new groups after the known ones."
            )


def _target_log_prob(bound: BoundModel, position: Any, arguments: Arguments) -> Any:
    return target_site(bound, position, arguments).log_prob


def _require_fitted_rows_unchanged(bound: BoundModel, new: Arguments, grown: set[str]) -> None:
    """A plate of groups may grow; a vector of coefficients may not."""
    rows, exact = independent_rows(bound), bound.astype("float64")
    per_row = {*rows.arrays, *rows.counts}
    settings = {name: value for name, value in new.values.items() if name not in per_row}
    before = rows.take(bound.arguments, np.linspace(0, (bound.num_rows or 1) - 1, 64).astype(int))
    scores = []
    for arguments in (before, before.updated(settings)):
        inputs = (reference_position(exact), arguments)
        scores.append(exact.compile(_target_log_prob, *inputs, quick=True).numpy(*inputs))
    if not agree(exact, *scores):
        raise UnsupportedModelError(
            f"Cannot predict: with these arguments site {min(grown)!r} grows in a way that changes "
            "the training rows' own distribution. Keep the fit's settings, or fit again."
        )


def _observed(bound: BoundModel, position: Any, arguments: Arguments) -> tuple[Any, Any, Any]:
    site = target_site(bound, position, arguments)
    distribution, scored = site.outcome
    value = jnp.asarray(site.value)
    # Only labels and counts have a support that no parameter can move.
    inside = distribution.support(value) if distribution.is_discrete else jnp.ones_like(scored)
    return (value, scorable(distribution, value)), scored, inside | ~scored


def observed(bound: BoundModel, data: Any) -> np.ndarray:
    """The target as its site sees it, (rows, ...); a masked array if the model masks some."""
    facts, exact = bound.structure.sites[bound.target], bound.astype("float64")
    own = target_arguments(bound)
    values, ignored = read_like_training(bound, data)
    needed = names(facts.value_from | facts.mask_from, "argument")
    arguments, size = assemble(bound, values, ignored, needed, frozenset())
    _trace_target(bound, arguments)
    rows = NewRows(arguments, independent_rows(bound), size, facts.shape[1:], False, False)
    position = np.zeros(bound.size)

    def evaluate(start: int) -> Any:
        inputs = (position, rows.chunk(start, _bucket(size)))
        return exact.compile(_observed, *inputs, quick=True).numpy(*inputs)

    parts = map(evaluate, range(0, size, _bucket(size)))
    (raw, value), scored, inside = jax.tree.map(lambda *p: np.concatenate(p)[:size], *parts)
    scored = np.broadcast_to(
        scored.reshape(scored.shape + (1,) * (raw.ndim - scored.ndim)), raw.shape
    )
    refuse_non_finite({" and ".join(sorted(own)): np.where(scored, raw, 0).astype(float)})
    if not inside.all():
        raise outside_support(bound.target, " and ".join(map(repr, sorted(own))), raw, inside)
    return value if scored.all() else np.ma.MaskedArray(value, ~scored)
