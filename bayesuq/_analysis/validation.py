"""Refusing data on which JAX would compute a number without complaint."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from bayesuq._analysis.analysis import rows_of
from bayesuq._errors import BayesuqError, DataError, InferenceError
from bayesuq._families.wrappers import with_trailing_axes
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import Arguments, is_frame, is_numbers, refuse_non_finite
from bayesuq._model.bound import BoundModel, as_written
from bayesuq._model.gaps import nan_arguments
from bayesuq._model.indexes import Dates
from bayesuq._model.missing import without_nan
from bayesuq._model.source import Batch

# Far enough below zero to be out of bounds even after JAX has wrapped it around.
_FAR = 2**30
_WITH_TOTALS = ("Binomial", "BetaBinomial", "Multinomial", "DirichletMultinomial")


def require_order(
    bound: BoundModel, future: Dates | None = None, *, is_series: bool = False
) -> None:
    """Refuse a series whose dates show that its rows, or its `future`, are out of order."""
    fitted = bound.source.dates
    for dates in filter(None, (fitted, future)):
        if dates.disorder and (is_series or rows_of(bound).kind == "series"):
            raise DataError(
                f"The model reads its rows in order, but the dates in {dates.name} "
                f"{dates.disorder}. Sort the rows from oldest to newest; if those dates are not "
                "the rows' times, leave them out."
            )
    if fitted and future and future.name == fitted.name and future.first < fitted.last:
        raise DataError(
            f"A forecast follows the fit's rows, which end at {fitted.last[:10]}; but "
            f"{future.name} starts at {future.first[:10]}. Pass the later rows alone."
        )


def refuse_unhandled_nan(bound: BoundModel) -> None:
    """A comparison with NaN is merely false, so a finite density does not clear an input."""
    structure, gaps = bound.structure, bound.arguments.static.gaps
    if not any(site.masked and name not in gaps for name, site in structure.sites.items()):
        unhandled = structure.used - structure.dataflow.nan_tested - _left_out(bound)
        arrays = {n: array for n, array in bound.arguments.arrays.items() if n in unhandled}
        refuse_non_finite(arrays, allow_infinite=True)
    for name in set(gaps) - set(bound.layout):
        _require_gaps_to_match(bound, name)


def _left_out(bound: BoundModel) -> frozenset[str]:
    """The arguments whose NaN only masks a site."""
    gaps = bound.arguments.static.gaps
    return bound.structure.observed_arguments(name for name in gaps if name not in bound.layout)


def _value_and_mask(bound: BoundModel, position: Any, data: Batch, *, name: str) -> Any:
    site = without_nan(replace(bound.sites(position, data)[name], mask=True))
    mask = with_trailing_axes(site.mask, site.distribution.event_dim)
    mask = mask if site.known is None else site.known
    return site.value, jnp.broadcast_to(mask, jnp.shape(site.value))


def _require_gaps_to_match(bound: BoundModel, name: str) -> None:
    """On the way to a site, `y > 0` would lose a NaN, and the log of a negative would add one."""
    inputs = (np.zeros(bound.size, bound.dtype), bound.data)
    value, kept = bound.compile(_value_and_mask, *inputs, quick=True, name=name).numpy(*inputs)
    given = nan_arguments(bound.arguments, bound.structure, name)
    count = len({row for rows in given.values() for row in np.flatnonzero(rows)})
    if np.isnan(value).all():
        problem = "nothing would be left to observe"
    elif (np.isnan(value) == kept).any():
        problem = (
            "it scores values jointly, of which only some are missing, and has no known margin"
        )
    elif (~kept).reshape(len(kept), -1).any(axis=1).sum() != count and not _is_moved(
        bound, name, value
    ):
        problem = "its own value is NaN in other rows. Check how it is computed"
    else:
        return
    raise DataError(
        f"Argument {min(given)!r} is nan in row {np.argmax(given[min(given)])} (counting from 0). "
        f"Site {name!r} cannot leave such rows out, since {problem}. Impute them in the model."
    )


def _is_moved(bound: BoundModel, name: str, value: np.ndarray) -> bool:
    """Whether a site that reshapes or splits its argument can hold the same NaN elsewhere."""
    given = [
        bound.arguments.values[n] for n in nan_arguments(bound.arguments, bound.structure, name)
    ]
    count, found = sum(int(np.isnan(each).sum()) for each in given), int(np.isnan(value).sum())
    if all(each.shape != value.shape and each.size == value.size for each in given):
        return found == count
    return name in bound.structure.targets[1:] + bound.structure.targets[:-1] and found <= count


def refuse_rounded_counts(bound: BoundModel) -> None:
    """In 32 bits, whole numbers wrap around past 2**31, and counts are rounded past 2**24."""
    if bound.dtype != np.float32:
        return
    counted = [n for n, s in bound.structure.sites.items() if s.family.startswith(_WITH_TOTALS)]
    counts = bound.structure.observed_arguments(counted)
    for name, value in bound.arguments.values.items():
        if is_numbers(value) or type(value) is int:
            array = np.asarray(value)
            limit = 2**24 if name in counts else 2**31 - 1 if array.dtype.kind == "i" else np.inf
            if (np.abs(array) > limit).any():
                raise DataError(
                    f"Argument {name!r} reaches {np.nanmax(np.abs(array)):.4g}, too large a whole "
                    "number for the precision of float32. Fit with dtype='float64'."
                )


def _slopes(bound: BoundModel, position: Any, data: Batch) -> dict[str, Any]:
    def log_probs(position: Any) -> dict[str, Any]:
        sites = bound.sites(position, data)
        return {name: site.log_prob for name, site in sites.items() if site.role != "deterministic"}

    return jax.jvp(log_probs, (position,), (jnp.ones_like(position),))[1]


def _scores(bound: BoundModel, position: Any, data: Batch) -> dict[str, tuple[Any, Any, Any]]:
    return {
        name: (site.value, site.log_prob, site.in_support if site.role == "observed" else True)
        for name, site in bound.sites(position, data).items()
        if site.role != "deterministic"
    }


def _supports(bound: BoundModel, position: Any, data: Batch) -> dict[str, tuple[Any, Any]]:
    sites = bound.sites(position, data)
    return {name: (sites[name].value, sites[name].in_support) for name in bound.structure.row_sites}


def refuse_outside_support(bound: BoundModel) -> None:
    """Every row's outcome, without the cost of its density."""
    inputs = (np.zeros(bound.size, bound.dtype), bound.data)
    for name, (value, inside) in bound.compile(_supports, *inputs).numpy(*inputs).items():
        if not np.all(inside):
            source = " and ".join(map(repr, sorted(bound.structure.observed_arguments([name]))))
            raise outside_support(name, source, value, inside)


def explain_no_start(bound: BoundModel) -> BayesuqError:
    """Why no position has a finite density and gradient."""
    left_out = _left_out(bound) | bound.structure.dataflow.nan_tested
    refuse_non_finite({n: v for n, v in bound.arguments.values.items() if n not in left_out})
    refuse_rounded_counts(bound)
    inputs = (np.full(bound.size, 1e-3, bound.dtype), bound.data)
    scores = bound.compile(_scores, *inputs, quick=True).numpy(*inputs)
    for name, facts in bound.structure.sites.items():
        if name not in scores:
            continue
        value, log_prob, in_support = scores[name]
        source = " and ".join(map(repr, sorted(names(facts.value_from, "argument"))))
        if not np.all(in_support):
            return outside_support(name, source, value, in_support)
        if not np.isfinite(log_prob).all():
            first = tuple(np.argwhere(~np.isfinite(log_prob))[0])
            place = f" in row {first[0]} (counting from 0)" if first else ""
            return DataError(
                f"Site {name!r} has log density {log_prob[first]}{place} wherever it was tried. "
                "Check that its value lies inside its support and that its parameters are valid: "
                "scales and means of counts positive, probabilities between 0 and 1."
            )
    # A custom_vjp has no forward derivative, and then no row can be named.
    with suppress(TypeError):
        slopes = bound.compile(_slopes, *inputs, quick=True).numpy(*inputs)
        for name, slope in slopes.items():
            if slope.ndim and 0 < (bad := np.argwhere(~np.isfinite(slope))).size < slope.size:
                return DataError(
                    f"The gradient of site {name!r} is NaN in row {bad[0, 0]} (counting from 0). "
                    "A mean or scale of exactly zero does this, as from an exposure of zero. Drop "
                    "such rows: a count that must be zero says nothing of the parameters."
                )
    return InferenceError(
        "The model's gradient is NaN wherever it was tried. Look for a square root or a norm at "
        "zero, or a jnp.where whose unused branch is NaN."
    )


def outside_support(site: str, source: str, value: np.ndarray, inside: np.ndarray) -> DataError:
    first = tuple(np.argwhere(~inside)[0])
    place = f" in row {first[0]} (counting from 0)" if first else ""
    shown = value[first] if value.shape[: len(first)] == inside.shape else value
    return DataError(
        f"Site {site!r} observes {shown}{place}{f', from argument {source},' if source else ''} "
        "which is outside its distribution's support. Class labels run from 0 to one less than "
        "the number of classes, and counts are whole. Recode the data or change the likelihood."
    )


def _checked(bound: BoundModel, *inputs: Any, function: Callable[..., Any]) -> Any:
    def run(*inputs: Any) -> Any:
        return function(bound, jnp.zeros(bound.size), *inputs)

    return checkify.checkify(run, errors=checkify.index_checks)(*inputs)[0]


def bad_index(
    bound: BoundModel, function: Callable[..., Any], *inputs: Any
) -> tuple[int, int] | None:
    """An index that is out of bounds in `function(bound, position, *inputs)`, and that bound."""
    message = bound.compile(_checked, *inputs, quick=True, function=function)(*inputs).get()
    found = re.search(r"index (-?\d+) is out of bounds .* size (\d+)", message or "")
    return None if found is None else (int(found[1]), int(found[2]))


def refuse_bad_indices(
    bound: BoundModel,
    arguments: Arguments,
    function: Callable[..., Any],
    first_row: int = 0,
    *others: Any,
) -> None:
    """JAX clamps an index past the end and wraps a negative one; both take another group.

    `function(bound, position, arguments, *others)` runs the part of the model that matters.
    """
    suspects = index_suspects(bound, arguments)

    def out_of_bounds(arguments: Arguments) -> tuple[int, int] | None:
        if arguments.static.mode == "dropout":  # NNX's random streams break checkify.
            plain = replace(arguments, static=replace(arguments.static, mode=None, carried=()))
            return bad_index(bound.derived(as_written), function, plain, *others)
        return bad_index(bound, function, arguments, *others)

    def refuse(name: str, bad: np.ndarray, size: int) -> DataError:
        first = tuple(np.argwhere(bad)[0])
        return DataError(
            f"Argument {name!r} is {suspects[name][first]} in row {first_row + first[0]} (counting "
            f"from 0), which indexes outside an array of {size}. Number groups from 0; for a new "
            "group, also pass the larger number of groups. If the model counts them itself, number "
            "new groups straight after the known ones."
        )

    if suspects and (found := out_of_bounds(arguments)):
        index, size = found
        # The culprit is the argument whose extreme is nearest to the index that failed.
        extremes = {name: a.max() if index >= 0 else a.min() for name, a in suspects.items()}
        name = min(extremes, key=lambda name: abs(extremes[name] - index))
        raise refuse(name, suspects[name] == extremes[name], size)
    for name, array in suspects.items():
        lowest = array == array.min()
        # The model may shift the argument, so ask which index its lowest value leads to.
        is_traced = name in arguments.arrays
        if is_traced and array.dtype.kind == "i":
            shift = _FAR * lowest.reshape(arguments.arrays[name].shape)
            found = out_of_bounds(arguments.updated({name: arguments.arrays[name] - shift}))
            if found and found[0] < 0 and found[0] + _FAR - found[1] < 0:
                # A scatter does not wrap its indices, which a shift the other way shows.
                above = out_of_bounds(arguments.updated({name: arguments.arrays[name] + shift}))
                if not above or above[0] < _FAR:
                    raise refuse(name, lowest, found[1])
        elif not is_traced and array.min() < 0:
            raise refuse(name, lowest, len(np.unique(array)) - 1)


def index_suspects(bound: BoundModel, arguments: Arguments) -> dict[str, np.ndarray]:
    """The arguments that may be used as indices, other than the labels of observed sites."""
    structure = bound.structure
    if not structure.dataflow.indexes:
        return {}
    inputs = frozenset().union(
        *(names(site.distribution_from, "argument") for site in structure.sites.values())
    )
    traced = {
        n: a
        for n, a in arguments.arrays.items()
        if n in structure.dataflow.index_arguments & inputs
    }
    static = {
        n: a for n, a in arguments.static.values.items() if is_numbers(a) and a.dtype.kind == "i"
    }
    for name, table in arguments.static.values.items():
        # Nothing tells which columns of a table are indices, but those were never negative.
        for column, known in (
            bound.arguments.values[name].items()
            if is_frame(table) and name in bound.arguments.values
            else ()
        ):
            if known.dtype.kind in "iu" and known.min() >= 0:
                static[f"{name}[{column}]"] = table[column].to_numpy()
    return {name: np.atleast_1d(a) for name, a in {**traced, **static}.items() if a.size}
