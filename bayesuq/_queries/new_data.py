"""Rows to predict, checked and ready for compiled code."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.row_traces import RowAnalysis, RowArguments, row_analysis
from bayesuq._analysis.rows import (
    IndependentRows,
    analysed_rows,
    coupling_of,
    independent_rows,
    row_structure,
)
from bayesuq._analysis.validation import index_suspects, outside_support, refuse_bad_indices
from bayesuq._errors import DataError, InferenceWarning, UnsupportedModelError
from bayesuq._families.censoring import with_bounds
from bayesuq._families.wrappers import scorable
from bayesuq._model.arguments import Arguments, nest, select
from bayesuq._model.bound import BoundModel
from bayesuq._model.gaps import require_nan_as_given
from bayesuq._model.missing import without_nan
from bayesuq._model.sites import Site
from bayesuq._model.targets import series_site
from bayesuq._queries.checks import (
    grown_sites,
    require_groups_apart,
    require_rows_apart,
    require_settings_to_keep_rows,
    require_statistics_held,
    target_parameters,
)
from bayesuq._queries.forecast import future_outcomes, future_rows, is_joint_normal, process_rows
from bayesuq._queries.gaps import with_gaps_smoothed
from bayesuq._queries.matching import Matched, match_inputs, match_outcomes, target_arguments
from bayesuq._queries.other_terms import refuse_evidence, refuse_row_factors
from bayesuq._queries.query import ANY_KEY, NewRows, Window

_MAX_CHECKED_ROWS = 4096
# JAX drops a slice that takes every row, so on one row `x[0]` would not line up with the fit's.
_FEWEST_TRACED_ROWS = 8


def target_site(
    bound: BoundModel,
    position: Any,
    window: Window,
    member_key: Any = ANY_KEY,
    row_key: Any = ANY_KEY,
) -> Site:
    """Run the model on new rows: fitted latents are kept, and others drawn given those."""
    return window.site(bound, position, member_key, row_key)


def read_new_rows(bound: BoundModel, data: Any) -> NewRows:
    """The rows of `data`, or the fitted ones for `None`; or a refusal, if they cannot be right."""
    if data is None:
        target, rows = series_site(bound.structure) or bound.target, _fitted_rows(bound)
        if is_joint_normal(bound, target) and not rows.in_blocks:
            message = (
                f"Each row of {target!r} is predicted from the rows before it alone, since the "
                "model reads their order. To smooth it, pass the times as an argument."
            )
            warnings.warn(message, InferenceWarning, stacklevel=6)
        return with_gaps_smoothed(bound, target, rows)
    if analysed_rows(bound).couplings - {"process"}:
        return _grown_series(bound, data)
    return _exchangeable_rows(match_inputs(bound, data))


def read_future_rows(bound: BoundModel, data: Any = None, steps: Any = None) -> NewRows:
    """The rows that follow the training rows: those of `data`, or so many `steps`."""
    analysis = analysed_rows(bound)
    if steps is not None and (
        isinstance(steps, bool) or not isinstance(steps, Integral) or int(steps) < 1
    ):
        raise DataError(f"steps must be a whole number of at least 1; got {steps!r}.")
    if steps is None and (data is None or isinstance(data, Integral)):
        raise DataError("Say what to forecast: the rows that follow, or their number, as steps=3.")
    given, ignored = select(bound.source.function, data)
    if ignored and not given and isinstance(data, Mapping):
        raise DataError(
            f"The model takes none of {ignored}. Its arguments: {list(bound.source.values)}."
        )
    matched = match_inputs(bound, data, None if steps is None else int(steps))
    if steps is None and matched.values.keys().isdisjoint(matched.analysis.rows.arrays):
        raise DataError("A count does not say how many rows follow. Pass them, or use steps=.")
    if analysis.couplings - {"process"}:
        return future_rows(matched)
    if steps and not analysis.couplings and bound.structure.sites[analysis.target].shape[1:]:
        raise UnsupportedModelError(
            f"Cannot forecast: site {analysis.target!r} is independent along its first axis, so "
            "that is not time. Give a panel the shape (steps, series)."
        )
    return _exchangeable_rows(matched)


def _grown_series(bound: BoundModel, data: Any) -> NewRows:
    """A series given only a greater length: its fitted rows, and then those that follow."""
    analysis, given = analysed_rows(bound), select(bound.source.function, data)[0]
    counts = [given[name] for name in analysis.rows.counts if name in given]
    is_longer = counts and isinstance(counts[0], Integral) and int(counts[0]) > analysis.size
    if is_longer and given.keys().isdisjoint(analysis.rows.arrays):
        rows = future_rows(match_inputs(bound, data, counts[0] - analysis.size))
        if not rows.has_paths:
            known = bound.structure.sites[analysis.target].shape[0]
            return rows.select(np.arange(-known, rows.num_rows))
    coupled = coupling_of(analysis)
    raise UnsupportedModelError(f"Cannot predict, since {coupled and coupled.reason}.")


def _fitted_rows(bound: BoundModel) -> NewRows:
    """The training rows, each with its own fitted latents."""
    target = series_site(bound.structure) or bound.target
    analysis, shape = row_analysis(bound), bound.structure.sites[target].outcome_shape
    whole, rows = Window(target, bound.arguments), RowArguments((), (), ())
    if isinstance(analysis, RowAnalysis):
        refuse_row_factors(bound, analysis, fitted=True)
        rows = analysis.rows
        if is_joint_normal(bound, target) and not analysis.couplings - {"process"}:
            # The process is integrated out, so its fitted values are found by conditioning.
            return read_new_rows(bound, nest(bound.arguments.values))
    structure = row_structure(bound)
    is_plain = (
        isinstance(structure, IndependentRows) and structure.is_shown and not structure.latents
    )

    def present(arguments: Arguments, indices: np.ndarray) -> Window:
        if is_plain:
            return Window(target, rows.take(arguments, indices))
        return replace(whole, indices=indices)

    return NewRows(bound.arguments, rows, shape[0], shape[1:], False, False, present)


def _exchangeable_rows(matched: Matched) -> NewRows:
    bound, analysis = matched.bound, matched.analysis
    refuse_row_factors(bound, analysis)
    if analysis.couplings == {"process"}:
        return process_rows(matched)
    _require_exchangeable(bound)
    rows, whole, grown = _presented(matched)
    if grown and not _needs_training_rows(bound, analysis):
        require_settings_to_keep_rows(bound, analysis, matched.training, grown)
    if matched.appended:
        require_groups_apart(matched, grown)
    refuse_evidence(bound, analysis, whole, {*grown, *whole.redrawn}, matched.values)
    _refuse_bad_indices(matched, rows, whole)
    ancestors = bound.structure.ancestors(analysis.target)
    has_row_latents = bool(ancestors.intersection(whole.redrawn))
    return replace(
        rows,
        has_row_latents=has_row_latents,
        has_new_members=bool(grown & ancestors),
        repeats_training=has_row_latents and matched.repeats_training,
    )


def _require_exchangeable(bound: BoundModel) -> None:
    analysis = analysed_rows(bound)
    if analysis.couplings and (coupled := coupling_of(analysis)):
        raise UnsupportedModelError(f"Cannot predict, since {coupled.reason}.")
    if _needs_training_rows(bound, analysis):
        return
    if "statistic" in analysis.kinds:
        bound.derived(require_statistics_held, analysis)
    else:
        independent_rows(bound, "Cannot predict, since")


def _needs_training_rows(bound: BoundModel, analysis: RowAnalysis) -> bool:
    """Whether code that no trace shows reads the rows, so that it must see the fit's as well."""
    return "opaque" in analysis.kinds or not set(analysis.rows.arrays) <= {*bound.arguments.arrays}


def _presented(matched: Matched) -> tuple[NewRows, Window, frozenset[str]]:
    """The rows, a window on all of them, and the latents that grew with the settings."""
    bound, analysis, size = matched.bound, matched.analysis, matched.size
    rows, shape = analysis.rows, bound.structure.sites[analysis.target].outcome_shape[1:]
    blank = Window(
        analysis.target,
        matched.arguments,
        training=matched.training if "statistic" in analysis.kinds else None,
        redrawn=tuple(dict(analysis.latents)),
    )
    if _needs_training_rows(bound, analysis):
        whole = replace(blank, arguments=rows.joined(bound.arguments, matched.arguments))
        grown = grown_sites(bound, whole, (analysis.size + size, *shape)) - {*whole.redrawn}
        before = bound.arguments if grown else matched.training
        require_rows_apart(matched, before, whole)

        def present(arguments: Arguments, indices: np.ndarray) -> Window:
            return replace(whole, indices=analysis.size + indices)

    else:

        def present(arguments: Arguments, indices: np.ndarray) -> Window:
            if not (spare := padding(len(indices))):
                return replace(blank, arguments=rows.take(arguments, indices))
            longer = rows.take(arguments, np.pad(indices, (0, spare)))
            return replace(blank, arguments=longer, indices=np.arange(len(indices)))

        def padding(count: int) -> int:
            if blank.training is None:
                return 0
            length = max(count, _FEWEST_TRACED_ROWS)
            # Only where their numbers differ can two traces tell the rows from their statistics.
            return length + (length == analysis.size) - count

        whole = present(matched.arguments, np.arange(size))
        grown = grown_sites(bound, whole, (size + padding(size), *shape)) - {*whole.redrawn}
    return NewRows(matched.arguments, rows, size, shape, False, False, present), whole, grown


def _bucket(size: int) -> int:
    """One of few chunk sizes, so that other numbers of rows need no compilation."""
    return 256 if size <= 1024 else _MAX_CHECKED_ROWS


def _refuse_bad_indices(matched: Matched, rows: NewRows, whole: Window) -> None:
    bound = matched.bound
    if not index_suspects(bound, matched.arguments):
        return
    if _needs_training_rows(bound, matched.analysis):
        windows = {-matched.analysis.size: whole}
    else:
        size = _bucket(matched.size)
        windows = {start: rows.chunk(start, size) for start in range(0, matched.size, size)}
    for first_row, window in windows.items():
        refuse_bad_indices(bound, window.arguments, target_parameters, first_row, window)


def _observed(bound: BoundModel, position: Any, window: Window) -> tuple[Any, ...]:
    written = target_site(bound, position, window)
    site = without_nan(written)
    distribution, scored = site.outcome
    value, *bounds = site.bounded_value
    # Only labels and counts have a support that no parameter can move.
    inside = distribution.support(value) if distribution.is_discrete else jnp.ones_like(scored)
    return (value, scorable(distribution, value), *bounds), written.outcome[1], inside | ~scored


def observed(bound: BoundModel, data: Any) -> np.ndarray:
    """The target as its site sees it, (rows, ...); masked where NaN or masked by the model."""
    analysis = analysed_rows(bound)
    if data is None and is_joint_normal(bound, analysis.target):
        data = nest(bound.arguments.values)
    if data is None:
        rows = _fitted_rows(bound)
    elif analysis.couplings:
        rows = future_outcomes(match_outcomes(bound, data))
    else:
        _require_exchangeable(bound)
        rows, _, _ = _presented(match_outcomes(bound, data))
    exact, size, own = bound.astype("float64"), rows.num_rows, sorted(target_arguments(bound))
    position = np.zeros(bound.size)

    def evaluate(start: int) -> Any:
        inputs = (position, rows.chunk(start, _bucket(size)))
        return exact.compile(_observed, *inputs, quick=True).numpy(*inputs)

    parts = map(evaluate, range(0, size, _bucket(size)))
    (raw, value, lower, upper), scored, inside = jax.tree.map(
        lambda *p: np.concatenate(p)[:size], *parts
    )
    scored = np.broadcast_to(
        scored.reshape(scored.shape + (1,) * (raw.ndim - scored.ndim)), raw.shape
    )
    require_nan_as_given(bound.structure, {n: rows.arguments.values[n] for n in own}, raw, scored)
    if not inside.all():
        raise outside_support(analysis.target, " and ".join(map(repr, own)), raw, inside)
    return with_bounds(value, lower, upper)
