"""Refusals of questions to which running the model on changed inputs would give a wrong answer."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.trials import of_rows, trial, unchanged
from bayesuq._estimates.columns import Input
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import is_frame, is_numbers
from bayesuq._model.bound import BoundModel
from bayesuq._model.row_tables import join_rows, take_rows
from bayesuq._queries.checks import ancestors, log_probs, scores
from bayesuq._queries.joint_rows import is_joint_target
from bayesuq._queries.matching import inputs_of
from bayesuq._queries.new_data import own_latents
from bayesuq._queries.query import Query
from bayesuq._queries.simulated import SimulatedInputs
from bayesuq._queries.window import Window

_MAX_JOINT_ROWS = 4096
_CONTRAST = "Use contrast between two values"


def _refusal(claim: str, remedy: str) -> Exception:
    return Finding("estimate", claim, remedy=remedy).refusal("Cannot estimate this, since")


def require_expectation(bound: BoundModel, query: Query) -> None:
    if is_joint_target(bound) or query.has_paths:
        raise _refusal(
            f"the rows of {bound.target!r} are scored jointly, so their means leave out what is "
            "unknown of the process",
            "Predict all the rows in one call, and average its sample()",
        )
    if query.dependence == "blocks" and query.num_rows > _MAX_JOINT_ROWS:
        claim = f"a process can be drawn at up to {_MAX_JOINT_ROWS:,} new points at once"
        raise _refusal(claim, "Pass fewer rows")


def _mixed(bound: BoundModel) -> frozenset[str]:
    """The arguments of which one row's entry reaches other rows."""
    return frozenset().union(
        *(names(f.distribution, "mixed") for f in rows_of(bound).sites.values())
    )


def _simulated(window: Window) -> list[str]:
    inputs = window.conditional
    return list(inputs.ways_back) if isinstance(inputs, SimulatedInputs) else []


def _has_gaps(bound: BoundModel, name: str) -> bool:
    structure, column = bound.structure, bound.arguments.values.get(name)
    masked = [n for n, site in structure.sites.items() if site.role == "observed" and site.masked]
    has_nan = is_numbers(column) and bool(np.isnan(column).any())
    return has_nan or name in structure.observed_arguments(masked)


def require_same_units_to_respond(bound: BoundModel, window: Window) -> None:
    """Inputs that differ from the fit's must reach the outcome."""
    if not own_latents(bound):
        return
    old, new = bound.arguments.values, window.arguments.values
    changed = {n: new[n] for n in rows_of(bound).arguments.arrays if not _is_same(old[n], new[n])}
    require_change_to_act(bound, window, changed)


def _is_same(old: Any, new: Any) -> bool:
    if is_frame(old):
        return bool(old.equals(new))
    return np.array_equal(old, new, equal_nan=is_numbers(old) and is_numbers(new))


def require_change_to_act(bound: BoundModel, window: Window, changed: Mapping[str, Any]) -> None:
    """A fitted latent stays as it is, so nothing may reach the outcome through one's prior."""
    rows, traced = rows_of(bound), bound.arguments.arrays
    replaced = {*window.latents.afresh, *dict(window.latents.groups), *window.latents.fixed}
    kept = [name for name in own_latents(bound) if name not in replaced]
    _require_own_coding(bound, window, changed)
    for name, value in changed.items():
        is_per_row = name in rows.arguments.arrays
        in_kernel = name in bound.structure.dataflow.factorised and rows.kind != "independent"
        if is_per_row and (in_kernel or (rows.kind == "process" and name not in traced)):
            raise _refusal(
                f"{name!r} may be an input of a Gaussian process",
                f"Pass its points as data, with by={name!r}, and subtract columns of .draws",
            )
        if is_per_row and (value is None or name in traced):
            if name in inputs_of(bound, kept):
                raise _through_prior(bound, name, kept)
        elif held := tuple(
            kept if is_per_row else sorted(ancestors(bound) - {*window.latents.afresh})
        ):
            _require_same_priors(
                bound, name, window.arguments.values[name] if is_per_row else value, held
            )
        nan_tested = bound.structure.dataflow.nan_tested
        if is_per_row and name in traced and _has_gaps(bound, name) and name not in nan_tested:
            raise _refusal(
                f"{name!r} has missing values, whose imputations would stay in their place",
                f"Mark them as NaN, and impute them with obs_mask=~jnp.isnan({name})",
            )


def _require_own_coding(bound: BoundModel, window: Window, changed: Collection[str]) -> None:
    """Changed rows must mean the same among fitted ones: `np.unique` codes any lone level as 0."""
    rows, old, new = rows_of(bound), bound.arguments.values, window.arguments.values
    untraced = [
        n for n in changed if n in rows.arguments.arrays and n not in bound.arguments.arrays
    ]
    if not untraced or rows.kind == "series" or rows.is_rearranged:
        return
    if len(new[untraced[0]]) != rows.size:
        return  # New rows are run after the fitted ones, which their query has checked.
    for half in (slice(rows.size // 2), slice(rows.size // 2, None)):
        places = np.arange(rows.size)
        places[half] += rows.size
        mixed = {n: take_rows(join_rows([old[n], new[n]]), places) for n in untraced}
        other = replace(window, arguments=window.arguments.updated(mixed))
        if not unchanged(bound, *(of_rows(each, half) for each in scores(bound, window, other))):
            raise _refusal(
                f"the model reads {untraced[0]!r} with NumPy or pandas, and a row's value depends "
                "on which others there are",
                "Pass labels as an argument of their own and index with it, as in effect[group]; "
                "compute statistics with jax.numpy",
            )


def _require_same_priors(bound: BoundModel, name: str, value: Any, held: tuple[str, ...]) -> None:
    """No trace shows where a Python number goes, or an array that NumPy reads."""
    both = bound.arguments, bound.arguments.updated({name: value})
    old, new = (trial(bound, log_probs, Window((bound.target,), each), names=held) for each in both)
    moved = [
        n for n in held if old[n].shape == new[n].shape and not unchanged(bound, old[n], new[n])
    ]
    if moved:
        raise _through_prior(bound, name, moved)


def _through_prior(bound: BoundModel, name: str, latents: Collection[str]) -> Exception:
    readers = [
        n for n in latents if name in names(bound.structure.sites[n].distribution_from, "argument")
    ]
    latent = min(readers or latents)
    remedy = f"Write {latent!r} as a function of {name!r} and of noise with a fixed prior"
    if rows_of(bound).kind == "independent" and latent in own_latents(bound):
        remedy = "Pass units='new' to draw them afresh"
    return _refusal(
        f"{name!r} acts through the prior of {latent!r}, whose values are fitted", remedy
    )


def require_read(bound: BoundModel, window: Window, name: str) -> None:
    """An effect of exactly zero would be a mistake in the question, not a finding."""
    is_traced = name in rows_of(bound).arguments.arrays and name in bound.arguments.arrays
    if is_traced and name not in inputs_of(bound, [*window.targets, *_simulated(window)]):
        raise _refusal(
            f"the distribution of {window.target!r} is not computed from {name!r}",
            "If it acts through another observed input, simulate that with at={input: None}",
        )


def may_be_time(bound: BoundModel, name: str) -> bool:
    """Whether rows read each other's values of it, so that a shift could move their origin too."""
    return name in _mixed(bound)


def require_derivative(bound: BoundModel, window: Window, varied: Input) -> None:
    rows, structure, name = rows_of(bound), bound.structure, varied.argument
    column = window.arguments.values[name]
    is_index = name in structure.dataflow.index_arguments and np.asarray(column).dtype.kind == "i"
    if name in bound.source.categories or is_index or np.asarray(column).dtype.kind == "b":
        raise _refusal(f"{name!r} holds labels, which have no slope", _CONTRAST)
    if name in rows.arguments.arrays:
        if name not in bound.arguments.arrays:
            claim = f"the model reads {name!r} with NumPy or pandas, which cannot be differentiated"
            raise _refusal(claim, _CONTRAST)
        if _has_gaps(bound, name):
            raise _refusal(
                f"{name!r} has missing values, whose imputations would not move", _CONTRAST
            )
        training = bound.arguments.arrays[name]
        is_rising = training.ndim == 1 and bool((np.diff(training) > 0).all())
        if rows.kind == "series" and is_rising and name in _mixed(bound):
            raise _refusal(f"{name!r} may be the time, of which rows read each other's", _CONTRAST)
    if not (window.conditional is None or _simulated(window)):
        raise _refusal("these rows are conditioned on the training rows", _CONTRAST)
    for site in (*_simulated(window), *ancestors(bound).intersection(window.latents.afresh)):
        family = structure.sites[site].family
        jumps = rows.sites[site].is_discrete or family.startswith(("Mixture", "Zero", "Hurdle"))
        if jumps and (inputs_of(bound, [site]) or name not in rows.arguments.arrays):
            raise _refusal(f"the drawn values of {site!r} move in jumps", _CONTRAST)
