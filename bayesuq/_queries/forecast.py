"""The rows of a series that follow its training rows.

The model runs on the training rows followed by the new ones. That conditions on the former only if
no row changes with what comes after it, which is checked on the rows at hand.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bayesuq._analysis.findings import Finding
from bayesuq._analysis.rows import reads_past
from bayesuq._analysis.trials import of_rows, trial, unchanged
from bayesuq._analysis.untraced import markers, outcomes_in, scalar_constants, with_outcomes
from bayesuq._analysis.validation import bad_index, refuse_bad_indices
from bayesuq._conditioning.forward import Forward
from bayesuq._errors import DataError
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._model.missing import OBSERVED, UNOBSERVED
from bayesuq._queries.checks import ancestors, grown_sites, scores, target_parameters
from bayesuq._queries.joint_rows import GivenKnown, has_same_margin, is_joint_target
from bayesuq._queries.matching import Matched, target_inputs
from bayesuq._queries.other_terms import refuse_row_factors, refuse_terms_on
from bayesuq._queries.paths import Feedback
from bayesuq._queries.places import every_row
from bayesuq._queries.query import Query, whole_query
from bayesuq._queries.window import Window

_MAX_CUTS = 32
# A placeholder matters if it moves a forecast's log density by so many nats.
_NOTICEABLE = 0.01


def future_query(matched: Matched, positions: np.ndarray | None) -> Query:
    """`positions` are a few of the fit's draws, if there are any yet."""
    bound = matched.bound
    refuse_row_factors(bound)
    _refuse_later_outcomes(matched)
    window = continuation(matched, matched.arguments)
    members, is_joint = checked(matched, window), is_joint_target(bound)
    if not is_causal(matched, window, bound.arguments if members else matched.training):
        raise not_causal(matched, "the training rows change when rows are added")
    _refuse_looking_ahead(matched, window)
    if _reads_its_past(matched):
        _refuse_placeholders(matched, window, positions)
        window = _with_feedback(matched, window)
    elif is_joint:
        window = replace(window, conditional=GivenKnown.of(bound, window, matched.size))
    feeds_back = isinstance(window.conditional, Feedback)
    return replace(
        following(matched, window),
        dependence="path",
        has_row_latents=feeds_back
        or bool(ancestors(bound).intersection(dict(matched.rows.latents))),
        has_new_members=bool(members & ancestors(bound)),
        has_paths=feeds_back or is_joint,
        path_steps=matched.size * feeds_back,
    )


def padded_future_query(matched: Matched, positions: np.ndarray | None) -> Query:
    """The first rows of a longer future, whose compiled code serves other horizons too.

    No row may depend on later ones, which `future_query` checks, so the extra rows change nothing.
    """
    size, rows = matched.size, matched.rows
    step = max(4, min(1 << (size - 1).bit_length(), 16), 1 << max(size.bit_length() - 3, 0))
    capacity = -(-size // step) * step
    if capacity > size and not rows.reads & {"process", "opaque"}:
        # An array of fixed length may have no room for more, in whatever way its model fails.
        with suppress(Exception):
            longer = rows.arguments.take(matched.arguments, np.arange(capacity).clip(max=size - 1))
            query = future_query(replace(matched, arguments=longer, size=capacity), positions)
            return replace(query.select(np.arange(size)), arguments=matched.arguments)
    return future_query(matched, positions)


def continuation(matched: Matched, new: Arguments) -> Window:
    """On the training rows and then the `new` ones."""
    rows, training = matched.rows, matched.training
    if not rows.sites[rows.target].is_discrete:
        # Whole numbers in the training rows must not round what is drawn after them.
        hidden = matched.hidden & training.arrays.keys()
        training = training.updated({name: training.arrays[name].astype(float) for name in hidden})
    statistics = training if "statistic" in rows.reads else None
    joined = rows.arguments.joined(training, new)
    return Window(rows.targets, joined, None, statistics, Forward(continued=rows.latents))


def following(matched: Matched, window: Window) -> Query:
    """Of the last rows of `window`, which are the new ones."""
    bound = matched.bound
    shape = bound.structure.sites[window.target].outcome_shape[1:]
    return whole_query(window, matched.arguments, every_row(bound, window)[-matched.size :], shape)


def checked(matched: Matched, window: Window) -> frozenset[str]:
    """The latents that grew with settings; or a refusal, if the model cannot run on."""
    bound, rows = matched.bound, matched.rows
    grown = grown_sites(bound, window)
    if bound.structure.dataflow.indexes:
        refuse_bad_indices(bound, window.arguments, target_parameters, -rows.size, window)
        if found := bad_index(bound, target_parameters, window.arguments, window):
            raise DataError(
                f"On the new rows the model reads element {found[0]} of an array of {found[1]}. "
                "Pass that array's entries for the new rows too, or forecast fewer steps."
            )
    refuse_terms_on(bound, window, grown, matched.values.keys() - matched.hidden)
    return grown - dict(rows.latents).keys()


def _tolerance(matched: Matched) -> float:
    # A Cholesky factor's rounding depends on its size, and a small jitter magnifies it.
    return 1e-3 if "process" in matched.rows.reads else 1e-8


def is_causal(matched: Matched, window: Window, before: Arguments) -> bool:
    """Whether the training rows of `window` are distributed as they are in `before`."""
    bound, fitted = matched.bound, Window(window.targets, before, latents=window.latents)
    if is_joint_target(bound):
        return has_same_margin(bound, fitted, window)
    old, new = scores(bound, fitted, window)
    return unchanged(
        bound, old, of_rows(new, slice(len(old.values))), tolerance=_tolerance(matched)
    )


def _refuse_looking_ahead(matched: Matched, window: Window) -> None:
    """No new row may change with later rows, nor with its own outcome."""
    bound, rows, joined = matched.bound, matched.rows, window.arguments
    total, whole = rows.size + matched.size, scores(bound, window, window)[0].densities
    known = len(whole) - matched.size

    def is_same_with(arguments: Arguments, count: int) -> bool:
        other = scores(bound, window, replace(window, arguments=arguments))[1].densities
        return unchanged(bound, whole[:count], other[:count], tolerance=_tolerance(matched))

    # An array of fixed length has no room for one more row.
    with suppress(TypeError, ValueError):
        longer = rows.arguments.take(joined, np.append(np.arange(total), total - 1))
        if "process" not in rows.reads and not is_same_with(longer, len(whole)):
            raise not_causal(matched, "a row changes with the number of rows after it")
    looks_back = _reads_its_past(matched) or is_joint_target(bound)
    # Each change to an untraced argument compiles.
    most = _MAX_CUTS if matched.hidden <= joined.arrays.keys() else 1
    for cut in range(min(matched.size, most) if looks_back else 1):
        changed = matched.with_other_stand_ins(joined, slice(rows.size + cut, None))
        if not is_same_with(changed, known + cut + 1 if looks_back else len(whole)):
            reads = "its own outcome or a later one" if looks_back else "outcomes through NumPy"
            raise not_causal(matched, f"a row reads {reads}")


def _reads_its_past(matched: Matched) -> bool:
    rows = matched.rows
    is_walk = rows.sites[rows.target].event == "sequential"
    return is_walk or reads_past(rows) or bool(matched.hidden & target_inputs(matched.bound))


def _with_feedback(matched: Matched, window: Window) -> Window:
    bound, target, name = matched.bound, window.target, min(matched.hidden)
    merged = target.removesuffix(OBSERVED)
    if merged + UNOBSERVED in bound.layout and name not in bound.structure.dataflow.nan_tested:
        raise _cannot_forecast(
            f"the obs_mask of {merged!r} decides what later rows read",
            f"Mark its missing values as NaN, and use obs_mask=~jnp.isnan({name})",
        )
    is_traced = name in window.arguments.arrays
    outcomes = (
        window.arguments.arrays[name] if is_traced else outcomes_in(bound, target, window.arguments)
    )
    wanted = every_row(bound, window)
    # The first rows may serve only as lags, and have no place in the site.
    is_held = (wanted >= 0).reshape(len(wanted), -1).any(axis=1)
    values, new = scores(bound, window, window)[0].values[is_held, ..., 0], wanted[-matched.size :]
    feedback = None if is_joint_target(bound) else Feedback.find(name, outcomes, values, new)
    if feedback and not is_traced:
        marked = np.concatenate([outcomes[: -matched.size], markers(feedback.shape)])
        marked = marked.astype(outcomes.dtype if matched.rows.sites[target].is_discrete else float)
        window = replace(window, arguments=with_outcomes(bound, target, window.arguments, marked))
        feedback = feedback if _replaces_markers(matched, window, feedback, outcomes) else None
    if feedback is None:
        raise _cannot_forecast(
            f"site {target!r} reads earlier values of {name!r}, and a drawn outcome cannot be "
            "written back into it",
            f"Transform {name!r} outside the model, observe it as it is, and compute with its lags "
            f"in jax.numpy{matched.hint}",
        )
    return replace(window, conditional=feedback)


def _replaces_markers(
    matched: Matched, marked: Window, feedback: Feedback, outcomes: np.ndarray
) -> bool:
    """Whether a future in the markers' place scores as it does in the argument itself."""
    bound, size = matched.bound, matched.size
    past = outcomes[:-size]
    future = np.resize(
        past[~np.isnan(past.reshape(len(past), -1).astype(float)).any(axis=1)][::-1], feedback.shape
    )
    # What is absent from a table's new rows may be read through a lag too.
    other = matched.with_other_stand_ins(marked.arguments, slice(matched.rows.size, None))
    plain = replace(
        marked, arguments=with_outcomes(bound, marked.target, other, np.concatenate([past, future]))
    )
    inputs = replace(marked, conditional=feedback), future.astype(float), plain
    return unchanged(bound, *trial(bound, _both_ways, *inputs), tolerance=1e-8)


def _both_ways(bound: BoundModel, position: Any, marked: Window, future: Any, plain: Window) -> Any:
    replaced = marked.conditional.sites_given(future, marked, bound, position, None, None)
    return [sites[plain.target].log_prob for sites in (replaced, plain.sites(bound, position))]


def _refuse_placeholders(matched: Matched, window: Window, positions: Any) -> None:
    """A model that masks NaN by itself may feed the forecast a number that stands for nothing.

    One that imputes, or carries its own expectation over a gap, feeds it what the latents say.
    """
    bound, name = matched.bound, min(matched.hidden)
    outcomes = outcomes_in(bound, window.target, window.arguments).astype(float)
    gaps = np.isnan(outcomes)
    if not gaps.any() or any(site.endswith(UNOBSERVED) for site in bound.layout):
        return

    def densities(filling: Any, points: Any) -> np.ndarray:
        filled = with_outcomes(
            bound, window.target, window.arguments, np.where(gaps, filling, outcomes)
        )
        base = replace(
            window, arguments=with_outcomes(bound, window.target, window.arguments, outcomes)
        )
        found = scores(bound, base, replace(window, arguments=filled), positions=points)[1]
        return found.densities[-matched.size :]

    low, high = np.nanquantile(outcomes, [0.1, 0.9])
    if np.abs(densities(low, positions) - densities(high, positions)).max() < _NOTICEABLE:
        return
    last = np.maximum.accumulate(np.where(gaps, 0, np.indices(gaps.shape)[0]), axis=0)
    fillings = [
        0.0,
        1.0,
        -1.0,
        np.nanmean(outcomes[: -matched.size]),
        np.nanmedian(outcomes[: -matched.size]),
    ]
    fillings += [np.take_along_axis(outcomes, last, 0), *scalar_constants(bound)]
    as_it_is = densities(np.nan, None)
    if not np.isfinite(as_it_is).all() or any(
        unchanged(bound, as_it_is, densities(filling, None), tolerance=1e-8) for filling in fillings
    ):
        raise _cannot_forecast(
            f"{name!r} is NaN in row {np.argwhere(gaps)[-1, 0]}, and the next steps would read the "
            "placeholder that the model puts there",
            "To impute it, use scan and numpyro.sample(..., obs=y_t, obs_mask=~jnp.isnan(y_t)); "
            "or fit the rows before the gap, and forecast from there",
        )


def _refuse_later_outcomes(matched: Matched) -> None:
    """Another series that depends on the target's past would say something of its future."""
    structure = matched.bound.structure
    for site, flow in matched.rows.sites.items():
        reads = names(flow.distribution, "argument") | names(flow.distribution, "mixed")
        given = structure.observed_arguments([site]) & (matched.values.keys() - matched.hidden)
        if site not in matched.rows.targets and given and reads & matched.hidden:
            raise _cannot_forecast(
                f"the future {min(given)!r} depends on the target, so it would inform it",
                "Observe both series in one site, shaped (steps, series)",
            )


def _cannot_forecast(claim: str, remedy: str) -> Exception:
    return Finding("forecast", claim, "tested", remedy).refusal("Cannot forecast:")


def not_causal(matched: Matched, claim: str) -> Exception:
    remedy = (
        "Each row must depend on earlier rows alone. Pass times as an argument in place of "
        "linspace, write statistics and lags with jax.numpy, and do not centre a latent series"
    )
    opening = f"Cannot continue site {matched.rows.target!r} past its training rows:"
    return Finding("forecast", claim, "tested", remedy + matched.hint).refusal(opening)
