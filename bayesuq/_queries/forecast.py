"""New rows that depend on the training rows: the future of a series, and a Gaussian process.

The model runs on the training rows followed by the new ones. That conditions on the former only if
no row changes with what comes after it, which is checked on the rows at hand.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from bayesuq._analysis.validation import bad_index, index_suspects, refuse_bad_indices
from bayesuq._errors import DataError, InferenceWarning, UnsupportedModelError
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._model.missing import OBSERVED, UNOBSERVED
from bayesuq._queries.checks import grown_sites, target_parameters, trials
from bayesuq._queries.matching import Matched, target_inputs
from bayesuq._queries.other_terms import refuse_evidence, refuse_row_factors
from bayesuq._queries.paths import Continuation, Feedback, find_feedback
from bayesuq._queries.query import NewRows, Window

# As far back as lags commonly reach.
_RECENT_ROWS = 12

_MAX_CUTS = 32
_CHECKED_BLOCK = 256


def is_joint_normal(bound: BoundModel, target: str) -> bool:
    """Whether one multivariate normal scores all rows, as a marginal Gaussian process does."""
    facts = bound.structure.sites[target]
    return facts.family == "MultivariateNormal" and len(facts.shape) == 1


def future_rows(matched: Matched) -> NewRows:
    """The rows of a series that follow its training rows."""
    bound, analysis = matched.bound, matched.analysis
    refuse_row_factors(bound, analysis)
    _refuse_later_outcomes(matched)
    window = _continuation(matched, matched.arguments)
    members, values = _checked(matched, window)
    _warn_of_reversed_dates(bound)
    if _reads_its_past(matched):
        _warn_of_recent_gaps(matched)
        window = replace(window, feedback=_feedback(matched, window, values))
    ancestors = bound.structure.ancestors(analysis.target)
    return replace(
        _following(matched, window),
        has_row_latents=bool(window.feedback or ancestors.intersection(dict(analysis.latents))),
        has_new_members=bool(members & ancestors),
        is_joint=True,
        path_steps=matched.size if window.feedback else 0,
        has_paths=bool(window.feedback) or is_joint_normal(bound, analysis.target),
    )


def _warn_of_reversed_dates(bound: BoundModel) -> None:
    if bound.source.is_newest_first:
        message = (
            "The data's dates run from newest to oldest, and a forecast continues from the last "
            "row. Fit again after .sort_index()."
        )
        warnings.warn(message, InferenceWarning, stacklevel=5)


def _warn_of_recent_gaps(matched: Matched) -> None:
    """A model that masks NaN by itself may feed its next step a mere placeholder."""
    bound = matched.bound
    if any(site.endswith(UNOBSERVED) for site in bound.layout):
        return
    for name in sorted(matched.hidden):
        recent = np.asarray(bound.arguments.values[name], float)[-_RECENT_ROWS:]
        if np.isnan(recent).any():
            message = (
                f"{name!r} is NaN in one of its last rows, so the forecast may start from whatever "
                "the model puts in its place. To impute a continuous series, use scan and "
                "numpyro.sample(..., obs=y_t, obs_mask=~jnp.isnan(y_t))."
            )
            warnings.warn(message, InferenceWarning, stacklevel=5)


def future_outcomes(matched: Matched) -> NewRows:
    """The same rows with the outcomes that they were given, to be read and not predicted."""
    whole = _continuation(matched, matched.arguments)
    window = Window(whole.target, whole.arguments, None, whole.training, (), whole.continued)
    grown_sites(matched.bound, window, _shape(matched, matched.size))
    return _following(matched, window)


def process_rows(matched: Matched) -> NewRows:
    """New points of a Gaussian process, conditioned on the training rows a block at a time."""
    bound, analysis, total = matched.bound, matched.analysis, matched.size
    if _reads_its_past(matched):
        raise _not_causal(matched, "its Gaussian process is computed from the values it observes")
    is_traced = set(analysis.rows.arrays) <= set(bound.arguments.arrays)
    first = bound.structure.sites[analysis.target].shape[0]

    def present(arguments: Arguments, indices: np.ndarray) -> Continuation:
        # A repeated point would make the kernel singular, so other points fill the block.
        size = min(total, len(indices)) if is_traced else total
        wanted = np.unique(indices)
        others = np.setdiff1d(np.arange(min(total, 2 * size)), wanted)[: size - len(wanted)]
        points = np.union1d(wanted, others)
        window = _continuation(matched, analysis.rows.take(arguments, points))
        return replace(window, indices=first + np.searchsorted(points, indices), block=indices[0])

    size = min(total, _CHECKED_BLOCK)
    members, _ = _checked(matched, present(matched.arguments, np.arange(size)))
    for start in range(size, total if index_suspects(bound, matched.arguments) else 0, size):
        window = present(matched.arguments, np.minimum(start + np.arange(size), total - 1))
        refuse_bad_indices(bound, window.arguments, target_parameters, start - first, window)
    drawn = bound.structure.ancestors(analysis.target) & {*members, *dict(analysis.latents)}
    return replace(
        _following(matched, Window(analysis.target, matched.arguments)),
        present=present,
        has_new_members=bool(drawn),
        in_blocks=True,
        has_paths=is_joint_normal(bound, analysis.target),
    )


def _shape(matched: Matched, num_new: int) -> tuple[int, ...]:
    length, *rest = matched.bound.structure.sites[matched.analysis.target].outcome_shape
    return (length + num_new, *rest)


def _following(matched: Matched, window: Window) -> NewRows:
    first, *shape = _shape(matched, 0)

    def present(_: Arguments, indices: np.ndarray) -> Window:
        return replace(window, indices=first + indices)

    rows = matched.analysis.rows
    return NewRows(matched.arguments, rows, matched.size, tuple(shape), False, False, present)


def _continuation(matched: Matched, new: Arguments) -> Continuation:
    analysis, training = matched.analysis, matched.training
    if not analysis.sites[analysis.target].is_discrete:
        # Whole numbers in the training rows must not round what is drawn after them.
        hidden = matched.hidden & training.arrays.keys()
        training = training.updated({name: training.arrays[name].astype(float) for name in hidden})
    return Continuation(
        analysis.target,
        analysis.rows.joined(training, new),
        training=training if "statistic" in analysis.kinds else None,
        continued=analysis.latents,
        num_new=len(new.values[analysis.rows.arrays[0]]),
    )


def _reads_its_past(matched: Matched) -> bool:
    facts = matched.bound.structure.sites[matched.analysis.target]
    is_walk = facts.family in ("GaussianRandomWalk", "GaussianStateSpace") and not facts.batch_shape
    return is_walk or bool(matched.hidden & target_inputs(matched.bound))


def _feedback(matched: Matched, window: Window, values: np.ndarray) -> Feedback:
    bound, target, name = matched.bound, window.target, min(matched.hidden)
    can_write = name in window.arguments.arrays and not is_joint_normal(bound, target)
    feedback = find_feedback(name, window.arguments.arrays[name], values) if can_write else None
    if feedback is None:
        raise UnsupportedModelError(
            f"Cannot forecast: site {target!r} reads earlier values of {name!r}, and a drawn "
            f"outcome cannot be written back into it. Transform {name!r} outside the model, and "
            "observe it as it is, row by row and with jax.numpy."
        )
    merged = target.removesuffix(OBSERVED)
    if merged + UNOBSERVED in bound.layout and name not in bound.structure.dataflow.nan_tested:
        raise UnsupportedModelError(
            f"Cannot forecast: the obs_mask of {merged!r} decides what later rows read. Mark its "
            f"missing values as NaN, and use obs_mask=~jnp.isnan({name})."
        )
    return feedback


def _refuse_later_outcomes(matched: Matched) -> None:
    """Another series that depends on the target's past would be evidence about its future."""
    structure = matched.bound.structure
    for site, flow in matched.analysis.sites.items():
        reads = names(flow.distribution, "argument") | names(flow.distribution, "mixed")
        given = structure.observed_arguments([site]) & (matched.values.keys() - matched.hidden)
        if site != matched.analysis.target and given and reads & matched.hidden:
            raise UnsupportedModelError(
                f"Cannot forecast: the future {min(given)!r} depends on the target, so it would be "
                "evidence about it. Observe both series in one site, shaped (steps, series)."
            )


def _checked(matched: Matched, window: Continuation) -> tuple[frozenset[str], np.ndarray]:
    """The latents that grew with settings, and the target's values; or a refusal."""
    bound, analysis = matched.bound, matched.analysis
    grown = grown_sites(bound, window, _shape(matched, window.num_new))
    members = grown - dict(analysis.latents).keys()
    if bound.structure.dataflow.indexes:
        refuse_bad_indices(bound, window.arguments, target_parameters, -analysis.size, window)
        if found := bad_index(bound, target_parameters, window.arguments, window):
            raise DataError(
                f"On the new rows the model reads element {found[0]} of an array of {found[1]}. "
                "Pass that array's entries for the new rows too, or forecast fewer steps."
            )
    values = _require_causal(matched, window, bound.arguments if members else matched.training)
    refuse_evidence(bound, analysis, window, grown, matched.values.keys() - matched.hidden)
    return members, values


def _require_causal(matched: Matched, window: Continuation, before: Arguments) -> np.ndarray:
    """No row may change with later rows, nor with its own outcome. Returns the target's values."""
    bound, analysis, joined = matched.bound, matched.analysis, window.arguments
    total = analysis.size + window.num_new
    # A Cholesky factor's rounding depends on its size, and a small jitter magnifies it.
    tolerance = 1e-3 if "process" in analysis.kinds else 1e-8

    def same(first: np.ndarray, second: np.ndarray, rows: int) -> bool:
        return np.allclose(first[:rows], second[:rows], tolerance, tolerance, equal_nan=True)

    fitted, whole = trials(bound, Window(window.target, before, continued=window.continued), window)
    known = len(fitted[0])
    if not (same(fitted[0], whole[0], known) and same(fitted[1], whole[1], known)):
        raise _not_causal(matched, "the training rows change when rows are added")
    if analysis.couplings == {"process"} and "opaque" not in analysis.kinds and not matched.blank:
        return whole[0]
    longer = analysis.rows.take(joined, np.append(np.arange(total), total - 1))
    further = None if "process" in analysis.kinds else _trial_or_none(bound, window, longer)
    if further and not same(whole[1], further[1], len(whole[1])):
        raise _not_causal(matched, "a row changes with the number of rows after it")
    # Code that no trace shows cannot be handed a drawn outcome, so it may read none.
    looks_back = _reads_its_past(matched) or is_joint_normal(bound, window.target)
    for cut in range(min(window.num_new, _MAX_CUTS) if looks_back else 1):
        changed = matched.with_other_stand_ins(joined, slice(analysis.size + cut, None))
        _, other = trials(bound, window, replace(window, arguments=changed))
        if not same(whole[1], other[1], known + cut + 1 if looks_back else total):
            reads = "its own outcome or a later one" if looks_back else "outcomes through NumPy"
            raise _not_causal(matched, f"a row reads {reads}")
    return whole[0]


def _trial_or_none(bound: BoundModel, window: Window, longer: Arguments) -> Any:
    try:
        return trials(bound, window, replace(window, arguments=longer))[1]
    except (TypeError, ValueError):  # An array of fixed length has no room for one more row.
        return None


def _not_causal(matched: Matched, finding: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Cannot continue site {matched.analysis.target!r} past its training rows: {finding}. "
        "Each row must depend on earlier rows alone. Pass times as an argument in place of "
        "linspace, write statistics and lags with jax.numpy, and do not centre a latent series."
        + matched.hint
    )
