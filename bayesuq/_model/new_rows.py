"""Rows to predict, checked and ready for compiled code."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._errors import UnsupportedModelError
from bayesuq._model.arguments import Arguments, refuse_non_finite
from bayesuq._model.bound import BoundModel
from bayesuq._model.censoring import with_bounds
from bayesuq._model.distributions import scorable
from bayesuq._model.matching import Matched, match_inputs, match_outcomes, target_arguments
from bayesuq._model.new_checks import (
    grown_sites,
    require_rows_apart,
    require_settings_to_keep_rows,
    require_statistics_held,
)
from bayesuq._model.new_evidence import refuse_evidence, refuse_row_factors
from bayesuq._model.new_windows import ANY_KEY, Window
from bayesuq._model.row_analysis import RowAnalysis, RowArguments
from bayesuq._model.rows import analysed_rows, coupling_of, independent_rows
from bayesuq._model.sites import Site
from bayesuq._model.validation import index_suspects, outside_support, refuse_bad_indices
from bayesuq._runtime.blocks import padded_indices

_MAX_CHECKED_ROWS = 4096


@dataclass(frozen=True)
class NewRows:
    """Validated arguments for prediction.

    Attributes:
        shape: The shape of one row's target.
        has_row_latents: Whether the target depends on a latent that each row draws afresh.
        has_new_members: Whether it depends on a plate that grew.
        present: Makes what compiled code receives, from `arguments` and the rows wanted.
        order: Which rows of `arguments` these are, if not all in turn.
        repeats_training: Whether these are the training rows, with their latents drawn afresh.
    """

    arguments: Arguments
    rows: RowArguments
    num_rows: int
    shape: tuple[int, ...]
    has_row_latents: bool
    has_new_members: bool
    present: Callable[[Arguments, np.ndarray], Window]
    order: np.ndarray | None = None
    repeats_training: bool = False

    def chunk(self, start: int, size: int) -> Window:
        """`size` rows from `start`; past the end, the last row is repeated."""
        indices = padded_indices(start, size, self.num_rows)
        return self.present(self.arguments, indices if self.order is None else self.order[indices])

    def select(self, indices: np.ndarray) -> "NewRows":
        """These rows alone, for the same compiled code."""
        order = indices if self.order is None else self.order[indices]
        return replace(self, order=order, num_rows=len(order))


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
    """The rows of `data`, or a refusal if they cannot be predicted rightly."""
    _require_exchangeable(bound)
    matched = match_inputs(bound, data)
    bound, analysis = matched.bound, matched.analysis
    _require_exchangeable(bound)
    refuse_row_factors(bound, analysis)
    rows, whole, grown = _presented(matched)
    if grown and not _needs_training_rows(bound, analysis):
        require_settings_to_keep_rows(bound, analysis, matched.training, grown)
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
        require_rows_apart(bound, analysis, before, whole, matched.hidden)

        def present(_: Arguments, indices: np.ndarray) -> Window:
            return replace(whole, indices=analysis.size + indices)

    else:

        def present(arguments: Arguments, indices: np.ndarray) -> Window:
            if blank.training is None or len(indices) != analysis.size:
                return replace(blank, arguments=rows.take(arguments, indices))
            # Only where their numbers differ can two traces tell the rows from their statistics.
            longer = rows.take(arguments, np.append(indices, 0))
            return replace(blank, arguments=longer, indices=np.arange(len(indices)))

        whole = present(matched.arguments, np.arange(size))
        expected = (size + (whole.indices is not None), *shape)
        grown = grown_sites(bound, whole, expected) - {*whole.redrawn}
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
        refuse_bad_indices(bound, window.arguments, _target_leaves, first_row, window)


def _target_leaves(bound: BoundModel, position: Any, arguments: Arguments, window: Window) -> Any:
    sites = replace(window, arguments=arguments).sites(bound, position)
    return jax.tree.leaves(sites[window.target].distribution)


def _observed(bound: BoundModel, position: Any, window: Window) -> tuple[Any, Any, Any]:
    site = target_site(bound, position, window)
    distribution, scored = site.outcome
    value, *bounds = site.bounded_value
    # Only labels and counts have a support that no parameter can move.
    inside = distribution.support(value) if distribution.is_discrete else jnp.ones_like(scored)
    return (value, scorable(distribution, value), *bounds), scored, inside | ~scored


def observed(bound: BoundModel, data: Any) -> np.ndarray:
    """The target as its site sees it, (rows, ...); a masked array if the model masks some."""
    _require_exchangeable(bound)
    matched = match_outcomes(bound, data)
    rows, _, _ = _presented(matched)
    exact, size, own = bound.astype("float64"), matched.size, sorted(target_arguments(bound))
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
    refuse_non_finite({" and ".join(own): np.where(scored, raw, 0).astype(float)})
    if not inside.all():
        raise outside_support(matched.analysis.target, " and ".join(map(repr, own)), raw, inside)
    return with_bounds(value, lower, upper)
