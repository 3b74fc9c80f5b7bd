"""Checks, on the very rows to be predicted, of what no trace can show."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.row_traces import follow_rows
from bayesuq._analysis.trials import of_rows, trial, unchanged
from bayesuq._conditioning.forward import Forward
from bayesuq._errors import BayesuqError, DataError
from bayesuq._families.wrappers import can_sample, scorable
from bayesuq._model.arguments import Arguments, describe
from bayesuq._model.bound import BoundModel
from bayesuq._model.row_tables import complete_rows, join_rows, take_rows
from bayesuq._queries.matching import Matched
from bayesuq._queries.places import every_row
from bayesuq._queries.window import ANY_KEY, Window
from bayesuq._runtime.programs import tracing

_NUM_COPIES = 7


def cannot_predict(claim: str, remedy: str) -> Exception:
    return Finding("predict", claim, "tested", remedy).refusal("Cannot predict:")


def grown_sites(bound: BoundModel, window: Window) -> frozenset[str]:
    """The latents that have new elements in `window`; or a refusal, if the model fails there."""
    shapes, drawable, structure, rows = {}, set(), bound.structure, rows_of(bound)

    def trace(window: Window) -> None:
        sites = window.sites(bound, jnp.zeros(bound.size), ANY_KEY, ANY_KEY)
        for name, site in sites.items():
            shapes[name] = jnp.shape(site.value)
            if site.role == "latent" and not site.scanned and can_sample(site.distribution):
                drawable.add(name)
        if not rows.is_rearranged:
            shapes[window.target] = window.pick(sites).outcome[0].shape()

    try:
        with tracing(bound.dtype):
            jax.eval_shape(trace, replace(window, wanted=None))
    except BayesuqError:
        raise
    except Exception as error:
        raise DataError(
            f"On the new rows the model raised {type(error).__name__} "
            f"({next(iter(str(error).splitlines()), '')}). Check its arguments: "
            f"{describe(window.arguments.values)}."
        ) from error
    if not rows.is_rearranged:
        expected = len(every_row(bound, window)), *structure.sites[window.target].outcome_shape[1:]
        if shapes[window.target] != expected:
            raise DataError(
                f"On these rows site {window.target!r} has shape {shapes[window.target]}, not "
                f"{expected}. Check the arguments: {describe(window.arguments.values)}."
            )
    grown = frozenset(window.latents.afresh).union(
        n for n in bound.layout if any(np.greater(shapes.get(n, 0), structure.sites[n].shape))
    )
    for name in sorted(grown & ancestors(bound) & structure.unsampleable - drawable):
        claim = f"new rows need new values of site {name!r}, but its prior cannot be sampled"
        raise cannot_predict(claim, "Give it a proper prior")
    return grown


def ancestors(bound: BoundModel) -> frozenset[str]:
    """The latent sites that the target's distribution is computed from, at any remove."""
    return frozenset().union(*map(bound.structure.ancestors, rows_of(bound).targets))


class Scores(NamedTuple):
    """A target's values and log densities, (rows, ..., positions)."""

    values: Any
    densities: Any


def scores(bound: BoundModel, *windows: Window, positions: Any = None) -> list[Scores]:
    """Of every row in each window. The rows that a window shares with the one before it, if that
    is no longer, are scored at that one's values.
    """
    is_rearranged = rows_of(bound).is_rearranged
    whole = [replace(w, wanted=every_row(bound, w) if is_rearranged else None) for w in windows]
    return trial(bound, _scores, whole, positions=positions)


def _scores(bound: BoundModel, position: Any, windows: list[Window]) -> list[Scores]:
    found = []
    values: Any = None
    for window in windows:
        site = window.pick(window.sites(bound, position))
        own = scorable(site.outcome[0], site.bounded_value[0])
        is_longer = values is not None and len(own) >= len(values)
        values = own.at[: len(values)].set(values) if is_longer else own
        both = own, site.outcome[0].log_prob(values)
        is_held = True if window.wanted is None else (window.wanted >= 0).any(axis=1)
        found.append(Scores(*(jnp.where(is_held, each, 0) for each in both)))
    return found


def training_window(bound: BoundModel, arguments: Arguments | None = None) -> Window:
    """On the training rows, with the same constant for every row's own latents."""
    rows = rows_of(bound)
    arguments = rows.arguments.sized(arguments or bound.arguments, {}, rows.size)
    return Window(rows.targets, arguments, latents=Forward(tuple(dict(rows.latents))))


def require_settings_to_keep_rows(matched: Matched, grown: Collection[str]) -> None:
    """A plate of groups may grow with the new settings; coefficients may not."""
    bound, rows = matched.bound, matched.rows
    windows = training_window(bound), training_window(bound, matched.training)
    if not unchanged(bound, *scores(bound, *windows)):
        raise cannot_predict(
            f"with these arguments site {min(grown)!r} grows in a way that changes the training "
            "rows' own distribution",
            "Keep the fit's settings, or fit again",
        )
    if "statistic" in rows.reads:
        now = follow_rows(bound.astype("float64"), matched.training, rows.arguments, rows.size)
        if now.statistics != rows.statistics:
            raise cannot_predict(
                f"the model computes a statistic of the rows for each member of {min(grown)!r}, "
                "and a new member has no training rows",
                "Pass it as an argument",
            )


def log_probs(bound: BoundModel, position: Any, window: Window, *, names: tuple[str, ...]) -> Any:
    sites = window.sites(bound, position)
    return {name: sites[name].log_prob for name in names}


def require_groups_apart(matched: Matched, grown: Collection[str]) -> None:
    """Entries appended for new groups must leave the fitted groups and rows as they were."""
    bound, names = matched.bound, (*matched.rows.targets, *sorted(grown))
    before, after = (
        trial(bound, log_probs, training_window(bound, arguments), names=names)
        for arguments in (bound.arguments, matched.training)
    )
    for name in names:
        old, new = before[name], after[name]
        # A prior that scores all its members in one term has none for the fitted ones alone.
        is_comparable = name not in grown or old.shape != new.shape
        if is_comparable and not unchanged(bound, old, new[tuple(map(slice, old.shape))]):
            raise cannot_predict(
                f"the entries appended to {min(matched.appended)!r} change site {name!r} for the "
                "fitted groups, as a mean over the groups does",
                "Compute such statistics outside the model, from the fitted groups alone",
            )


def require_statistics_held(bound: BoundModel) -> None:
    """A few training rows, given the training rows' statistics, must score as in the fit."""
    rows, whole = rows_of(bound), training_window(bound)
    if not len(few := _copies(bound)[: rows.size - 1]):
        return
    arguments = rows.arguments.take(bound.arguments, few)
    expected, found = scores(
        bound, whole, replace(whole, arguments=arguments, statistics_from=whole.arguments)
    )
    if not unchanged(bound, of_rows(expected, few), found):
        raise cannot_predict(
            f"site {rows.target!r} reads a statistic of the rows that cannot be held at its "
            "training value",
            "Compute it outside the model, and pass it in",
        )


def _copies(bound: BoundModel) -> np.ndarray:
    """A few training rows, backwards. They have no NaN, so a model imputes nothing for them."""
    complete = complete_rows([bound.arguments.values[n] for n in rows_of(bound).arguments.arrays])
    return np.unique(complete[np.linspace(0, len(complete) - 1, _NUM_COPIES).astype(int)])[::-1]


def require_rows_apart(matched: Matched, before: Arguments, window: Window) -> None:
    """Code that no trace can vouch for is given the training rows and then the new, as in `window`.

    That must leave the training rows as they are in `before`. Copies of training rows, put after
    the new ones, must score as their originals do and change nothing; nor may the hidden target.
    """
    bound, size, arguments = matched.bound, matched.rows.size, matched.rows.arguments
    total, copies = size + matched.size, _copies(bound)
    longer = arguments.take(window.arguments, np.concatenate([np.arange(total), copies]))
    longer = matched.with_other_stand_ins(longer, slice(size, total))
    fitted, first, second = scores(
        bound, training_window(bound, before), window, replace(window, arguments=longer)
    )
    compared = slice(1 if matched.hidden else 0, None)
    if unchanged(
        bound,
        (fitted, first[compared], of_rows(fitted, copies)),
        (
            of_rows(first, slice(size)),
            of_rows(second, slice(total))[compared],
            of_rows(second, slice(total, None)),
        ),
    ):
        return
    untraced = sorted(set(arguments.arrays) - set(bound.arguments.arrays))
    reader = (
        f"{', '.join(map(repr, untraced))} with NumPy"
        if untraced
        else "them in a callback or by their place"
    )
    raise cannot_predict(
        f"the model couples its rows, where it reads {reader}. A row changes with the other rows, "
        "with its place among them, or with its own target",
        "Write that step with jax.numpy, whose statistics are held at their training values, or "
        f"do it outside the model. Give new groups numbers after the known ones{matched.hint}",
    )


def require_rows_unmoved(bound: BoundModel, window: Window, changed: tuple[str, ...]) -> None:
    """Fitted rows that keep their inputs must not move when NumPy reads the others' new ones."""
    rows, old, new = rows_of(bound), bound.arguments.values, window.arguments.values
    half = rows.size // 2
    untraced = [name for name in changed if name not in window.arguments.arrays]
    for kept in (slice(half), slice(half, None)) if not rows.is_rearranged else ():
        places = np.arange(rows.size)
        places[kept] += rows.size
        mixed = {n: take_rows(join_rows([new[n], old[n]]), places) for n in untraced}
        both = (replace(window, arguments=bound.arguments.updated(each)) for each in ({}, mixed))
        if not unchanged(bound, *(of_rows(each, kept) for each in scores(bound, *both))):
            raise cannot_predict(
                f"the model reads {untraced[0]!r} with NumPy, and a row changes with the others",
                "Write that step with jax.numpy, whose statistics keep their training values",
            )


def target_parameters(
    bound: BoundModel, position: Any, arguments: Arguments, window: Window
) -> Any:
    """The arrays of the target's distribution, whose indexing the check of bounds follows."""
    sites = replace(window, arguments=arguments).sites(bound, position)
    return jax.tree.leaves([sites[n].distribution or sites[n].value for n in window.targets])
