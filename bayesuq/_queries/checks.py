"""Checks, on the very rows to be predicted, of what no trace can show."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.row_traces import RowAnalysis, follow_rows
from bayesuq._analysis.rows import agree, trial_positions
from bayesuq._errors import BayesuqError, DataError, UnsupportedModelError
from bayesuq._families.wrappers import can_sample, scorable
from bayesuq._model.arguments import Arguments, describe
from bayesuq._model.bound import BoundModel
from bayesuq._model.row_tables import complete_rows
from bayesuq._model.sites import Site
from bayesuq._queries.matching import Matched
from bayesuq._queries.query import ANY_KEY, Window
from bayesuq._queries.selection import on_rows
from bayesuq._runtime.programs import tracing

_NUM_COPIES = 7


def grown_sites(bound: BoundModel, window: Window, expected: tuple[int, ...]) -> frozenset[str]:
    """The latents that have new elements in `window`, whose target must have this shape."""
    shapes, drawable = {}, set()

    def trace(window: Window) -> None:
        for name, site in window.sites(bound, jnp.zeros(bound.size), ANY_KEY, ANY_KEY).items():
            shapes[name] = jnp.shape(site.value)
            if name == window.target:
                shapes[name] = _every_row(site).outcome[0].shape()
            elif site.role == "latent" and not site.scanned and can_sample(site.distribution):
                drawable.add(name)

    try:
        with tracing(bound.dtype):
            jax.eval_shape(trace, window)
    except BayesuqError:
        raise
    except Exception as error:
        raise DataError(
            f"On the new rows the model raised {type(error).__name__} "
            f"({next(iter(str(error).splitlines()), '')}). Check its arguments: "
            f"{describe(window.arguments.values)}."
        ) from error
    if shapes[window.target] != expected:
        raise DataError(
            f"On these rows site {window.target!r} has shape {shapes[window.target]}, not "
            f"{expected}. Check the arguments: {describe(window.arguments.values)}."
        )
    structure = bound.structure
    grown = frozenset(window.redrawn).union(
        name
        for name in bound.layout
        if any(np.greater(shapes.get(name, 0), structure.sites[name].shape))
    )
    for name in sorted(grown & structure.ancestors(window.target) & structure.unsampleable):
        if name not in drawable:
            raise UnsupportedModelError(
                f"New rows need new values of site {name!r}, but its prior cannot be sampled. "
                "Give it a proper prior."
            )
    return grown


def _every_row(site: Site) -> Site:
    return on_rows(site, jnp.arange(len(site.value)))


def _scores(bound: BoundModel, position: Any, windows: list[Window]) -> list[tuple[Any, Any]]:
    """Each window's values, and its log densities of the values that the last one before had."""
    found = []
    values: Any = None
    for window in windows:
        site = _every_row(window.sites(bound, position)[window.target])
        own = scorable(site.outcome[0], site.bounded_value[0])
        is_longer = values is not None and len(own) >= len(values)
        values = own.at[: len(values)].set(values) if is_longer else own
        found.append((own, site.outcome[0].log_prob(values)))
    return found


def trials(bound: BoundModel, *windows: Window) -> list[list[np.ndarray]]:
    """For each window, its values (rows, ...) and log densities (rows, ..., positions)."""
    exact = bound.astype("float64")
    positions = trial_positions(exact)
    program = exact.compile(_scores, positions[0], list(windows), quick=True)
    results = [program.numpy(position, list(windows)) for position in positions]
    return [
        [each[0][0], np.stack([density for _, density in each], axis=-1)]
        for each in zip(*results, strict=True)
    ]


def _same(bound: BoundModel, first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return all(agree(bound, a, b) for a, b in zip(first, second, strict=True))


def _part(scores: list[np.ndarray], rows: Any) -> list[np.ndarray]:
    return [each[rows] for each in scores]


def require_settings_to_keep_rows(
    bound: BoundModel, analysis: RowAnalysis, training: Arguments, grown: Collection[str]
) -> None:
    """A plate of groups may grow with the settings in `training`; coefficients may not."""
    fitted = Window(analysis.target, bound.arguments, redrawn=tuple(dict(analysis.latents)))
    if not _same(bound, *trials(bound, fitted, replace(fitted, arguments=training))):
        raise UnsupportedModelError(
            f"Cannot predict: with these arguments site {min(grown)!r} grows in a way that changes "
            "the training rows' own distribution. Keep the fit's settings, or fit again."
        )
    if "statistic" in analysis.kinds:
        now = follow_rows(bound, training, analysis.rows, analysis.size)
        if now.statistics != analysis.statistics:
            raise UnsupportedModelError(
                f"Cannot predict: the model computes a statistic of the rows for each member of "
                f"{min(grown)!r}, and a new member has no training rows. Pass it as an argument."
            )


def _log_probs(
    bound: BoundModel, position: Any, window: Window, *, names: tuple[str, ...]
) -> list[Any]:
    sites = window.sites(bound, position)
    return [sites[name].log_prob for name in names]


def require_groups_apart(matched: Matched, grown: Collection[str]) -> None:
    """Entries appended for new groups must leave the fitted groups and rows as they were."""
    bound, analysis = matched.bound, matched.analysis
    exact, names = bound.astype("float64"), (analysis.target, *sorted(grown))
    fitted = Window(analysis.target, bound.arguments, redrawn=tuple(dict(analysis.latents)))
    for position in trial_positions(exact):
        before, after = (
            exact.compile(_log_probs, position, w, quick=True, names=names).numpy(position, w)
            for w in (fitted, replace(fitted, arguments=matched.training))
        )
        for name, old, new in zip(names, before, after, strict=True):
            # A prior that scores all its members in one term has none for the fitted ones alone.
            is_comparable = name == analysis.target or old.shape != new.shape
            if is_comparable and not agree(bound, new[tuple(map(slice, old.shape))], old):
                raise UnsupportedModelError(
                    f"Cannot predict: the entries appended to {min(matched.appended)!r} change "
                    f"site {name!r} for the fitted groups, as a mean over the groups does. Compute "
                    "such statistics outside the model, from the fitted groups alone."
                )


def require_statistics_held(bound: BoundModel, analysis: RowAnalysis) -> None:
    """A few training rows, given the training rows' statistics, must score as in the fit."""
    whole = Window(analysis.target, bound.arguments, redrawn=tuple(dict(analysis.latents)))
    few = _copies(bound, analysis)[: analysis.size - 1]
    if not len(few):
        return
    part = replace(
        whole, arguments=analysis.rows.take(bound.arguments, few), training=bound.arguments
    )
    expected, found = trials(bound, whole, part)
    if not _same(bound, _part(expected, few), found):
        raise UnsupportedModelError(
            f"Cannot predict: site {analysis.target!r} reads a statistic of the rows that cannot "
            "be held at its training value. Compute it outside the model, and pass it in."
        )


def _copies(bound: BoundModel, analysis: RowAnalysis) -> np.ndarray:
    """A few training rows, backwards. They have no NaN, so a model imputes nothing for them."""
    complete = complete_rows([bound.arguments.values[name] for name in analysis.rows.arrays])
    return np.unique(complete[np.linspace(0, len(complete) - 1, _NUM_COPIES).astype(int)])[::-1]


def require_rows_apart(matched: Matched, before: Arguments, window: Window) -> None:
    """NumPy and callbacks are given the training rows and then the new ones, as in `window`.

    That must leave the training rows as they are in `before`. Copies of training rows, put after
    the new ones, must score as their originals do and change nothing; nor may the hidden target.
    """
    bound, analysis = matched.bound, matched.analysis
    size, rows, joined = analysis.size, analysis.rows, window.arguments
    total, copies = len(joined.values[rows.arrays[0]]), _copies(bound, analysis)
    longer = rows.take(joined, np.concatenate([np.arange(total), copies]))
    longer = matched.with_other_stand_ins(longer, slice(size, total))
    alone = replace(window, arguments=before, training=None)
    fitted, first, second = trials(bound, alone, window, replace(window, arguments=longer))
    compared = slice(1 if matched.hidden else 0, None)
    if not (
        _same(bound, _part(first, slice(size)), fitted)
        and _same(bound, _part(second, slice(total))[compared], first[compared])
        and _same(bound, _part(second, slice(total, None)), _part(fitted, copies))
    ):
        untraced = sorted(set(rows.arrays) - set(bound.arguments.arrays))
        reader = (
            f"{', '.join(map(repr, untraced))} with NumPy" if untraced else "them in a callback"
        )
        raise UnsupportedModelError(
            f"Cannot predict: the model couples its rows, where it reads {reader}. A row changes "
            "with the other rows, with its place among them, or with its own target. Write that "
            "step with jax.numpy, whose statistics are held at their training values, or do it "
            "outside the model. Give new groups numbers after the known ones; for a series, use "
            f"forecast.{matched.hint}"
        )


def target_parameters(
    bound: BoundModel, position: Any, arguments: Arguments, window: Window
) -> Any:
    """What an index check must compute."""
    sites = replace(window, arguments=arguments).sites(bound, position)
    return jax.tree.leaves(sites[window.target].distribution)
