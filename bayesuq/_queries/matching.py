"""New data, matched to the arguments of the fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from bayesuq._analysis.row_traces import RowAnalysis
from bayesuq._analysis.rows import analysed_rows
from bayesuq._errors import BayesuqError, DataError, UnsupportedModelError
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import (
    Arguments,
    as_numbers,
    is_frame,
    is_numbers,
    parameters,
    refuse_misspelling,
    refuse_non_finite,
    select,
)
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.images import warn_of_other_scale
from bayesuq._model.labels import coded_like_training
from bayesuq._model.row_tables import altered, complete_rows, like_table, observed_columns


@dataclass(frozen=True)
class Matched:
    """New data as arguments of the model.

    Attributes:
        bound: The fit's model, with an entry per row for any number that now has one.
        values: What the data supplied.
        arguments: All arguments, for `size` rows. A training row stands in for what is absent.
        hidden: The arguments whose values were put aside, since they hold the target.
        blank: For each table, the columns for which a training row stands in.
    """

    bound: BoundModel
    analysis: RowAnalysis
    values: Mapping[str, Any]
    arguments: Arguments
    size: int
    hidden: frozenset[str]
    blank: Mapping[str, list[Any]]

    @property
    def hint(self) -> str:
        """A sentence for a refusal that a table's missing columns may have caused."""
        return "".join(
            f" Or the model reads one of the columns {columns} of {name!r}, which are the target, "
            "or absent, or hold a gap or an unknown label. For lags of the target, make its "
            "column an argument of the model; fit finds it in the table by name."
            for name, columns in self.blank.items()
            if columns
        )

    def with_other_stand_ins(self, arguments: Arguments, rows: slice) -> Arguments:
        """`arguments` with other values, in these rows, of all that must not be read."""
        values = arguments.values
        return arguments.updated(
            {
                n: altered(values[n], rows, self.blank.get(n, ()))
                for n in {*self.hidden, *self.blank}
            }
        )

    @property
    def training(self) -> Arguments:
        """The training rows, with the new data's other arguments."""
        per_row = {*self.analysis.rows.arrays, *self.analysis.rows.counts}
        return self.bound.arguments.updated(
            {name: value for name, value in self.values.items() if name not in per_row}
        )

    @property
    def appended(self) -> frozenset[str]:
        """The arrays that describe groups, and have more entries than in the fit."""
        training, per_row = self.bound.arguments.values, self.analysis.rows.arrays
        return frozenset(
            name
            for name, value in self.values.items()
            if name not in per_row
            and is_numbers(training.get(name))
            and value.shape != training[name].shape
        )

    @property
    def repeats_training(self) -> bool:
        """Whether all that was supplied of the rows is what the fit had."""
        training = self.bound.arguments.values
        supplied = self.values.keys() & set(self.analysis.rows.arrays)
        return bool(supplied) and all(
            training[name].equals(self.values[name])
            if is_frame(training[name])
            else np.array_equal(self.values[name], training[name], equal_nan=True)
            for name in supplied
        )


def match_inputs(bound: BoundModel, data: Any, size: int | None = None) -> Matched:
    """All that the target's distribution needs, for `size` rows if the data may not say."""
    bound, values, ignored = _read(bound, data)
    analysis, training = analysed_rows(bound), bound.arguments.values
    observed = bound.structure.observed_arguments(bound.structure.row_sites)
    hidden = target_arguments(bound)
    needed = (target_inputs(bound) | (bound.arguments.static.values.keys() - observed)) - hidden
    matched = _assemble(bound, values, ignored, needed, hidden, size)
    # A model that was fitted to NaN or infinite values of an argument knows what they mean.
    coping = {n for n, v in training.items() if is_numbers(v) and not np.isfinite(v).all()}
    used = needed | (bound.structure.used - set(analysis.rows.arrays))
    refuse_non_finite({name: value for name, value in values.items() if name in used - coping})
    _refuse_other_members(matched)
    return matched


def match_outcomes(bound: BoundModel, data: Any) -> Matched:
    """All that the target's value and mask need."""
    bound, values, ignored = _read(bound, data)
    analysis = analysed_rows(bound)
    masks = (
        analysis.sites[analysis.target].weight | bound.structure.sites[analysis.target].mask_from
    )
    needed = target_arguments(bound) | names(masks, "argument")
    return _assemble(bound, values, ignored, needed, frozenset(), None)


def target_arguments(bound: BoundModel) -> frozenset[str]:
    """The per-row arguments that hold the target. Only a series may read its own."""
    analysis = analysed_rows(bound)
    flow, facts = analysis.sites[analysis.target], bound.structure.sites[analysis.target]
    untraced = names(facts.value_from, "argument") - bound.arguments.arrays.keys()
    read = names(flow.value, "argument") | names(flow.value, "mixed") | untraced
    read &= set(analysis.rows.arrays)
    own = read if analysis.couplings and len(read) == 1 else read - target_inputs(bound)
    if not own:
        raise UnsupportedModelError(
            f"Cannot predict: the distribution of site {analysis.target!r} is computed from the "
            "value that it observes. Observe one argument as it is, and move any factor, such as a "
            "population, into the distribution."
        )
    return own


def target_inputs(bound: BoundModel) -> frozenset[str]:
    """The traced per-row arguments that a new row's target depends on."""
    analysis = analysed_rows(bound)
    drawn = bound.structure.ancestors(analysis.target) & dict(analysis.latents).keys()
    found = frozenset().union(*(analysis.sites[n].distribution for n in (analysis.target, *drawn)))
    return names(found, "argument") | names(found, "mixed")


def _read(bound: BoundModel, data: Any) -> tuple[BoundModel, dict[str, Any], list[str]]:
    """The arguments in `data`, shaped and typed like the training data's."""
    given, ignored = select(bound.source.function, data)
    given = coded_like_training(bound.source, bound.structure, given)
    bound, given = _with_numbers_per_row(bound, given)
    training, rows = bound.arguments.values, analysed_rows(bound).rows
    values = {}
    for name, value in given.items():
        columns = bound.source.columns.get(name)
        if (
            columns is not None
            and is_frame(value)
            and not (name in rows.arrays and is_frame(training[name]))
        ):
            if absent := [column for column in columns if column not in value.columns]:
                raise DataError(f"Argument {name!r} lacks the training column {absent[0]!r}.")
            value = value[columns]
        if is_numbers(training.get(name)) and value is not None:
            values[name] = _like(name, value, training[name], name in rows.arrays)
        elif training.get(name) is None and np.ndim(value):
            raise DataError(
                f"Argument {name!r} was not given in the fit. Leave it out here too, or fit with "
                "a neutral value for it, such as zeros for an offset."
            )
        elif value is not None or name not in training:
            values[name] = as_numbers(value) if np.isscalar(value) else value
    return bound, values, ignored


def _number_in_fit(bound: BoundModel, name: str) -> Any:
    """The single number that an argument was in the fit, perhaps by default; else `None`."""
    parameter = parameters(bound.source.function).get(name)
    value = bound.arguments.values.get(name, parameter and parameter.default)
    return value if isinstance(value, Real) or (is_numbers(value) and not value.ndim) else None


def _with_numbers_per_row(
    bound: BoundModel, given: dict[str, Any]
) -> tuple[BoundModel, dict[str, Any]]:
    """An argument that was one number, as `exposure=1` is, may now have an entry per row."""
    columns = {n: as_numbers(v) for n, v in given.items() if _number_in_fit(bound, n) is not None}
    columns = {n: v for n, v in columns.items() if is_numbers(v) and v.ndim == 1 and len(v)}
    has_rows = not given.keys().isdisjoint(analysed_rows(bound).rows.arrays)
    # A table can hold a setting only as a column that repeats it.
    settings = {n: v[0].item() for n, v in columns.items() if has_rows and (v == v[0]).all()}
    if widened := tuple(sorted(columns.keys() - settings.keys())):
        bound = bound.derived(_widened, widened)
    return bound, {**given, **settings}


def _widened(bound: BoundModel, widened: tuple[str, ...]) -> BoundModel:
    source, size = bound.source, analysed_rows(bound).size
    values = {name: np.full(size, _number_in_fit(bound, name)) for name in widened}
    rows = source.rows and (*source.rows, *widened)
    try:
        wider = bind(replace(source, values={**source.values, **values}, rows=rows))
        if wider.layout == bound.layout and set(widened) <= set(analysed_rows(wider).rows.arrays):
            return wider
    except BayesuqError:
        pass
    raise DataError(
        f"Argument {widened[0]!r} was one number in the fit, and the model cannot take one for "
        "each row. Pass one number."
    )


def _like(name: str, value: Any, training: np.ndarray, is_per_row: bool) -> np.ndarray:
    array = as_numbers([value] if np.isscalar(value) and training.ndim else value)
    array = np.asarray(array) if isinstance(array, int | float) else array
    if not is_numbers(array):
        raise DataError(f"Argument {name!r} must hold numbers, as it did in the fit.")
    if array.ndim != training.ndim or (is_per_row and array.shape[1:] != training.shape[1:]):
        raise DataError(
            f"Argument {name!r} has shape {array.shape}, but had {training.shape} in the fit. "
            "Only the number of rows may differ."
        )
    warn_of_other_scale(name, array, training)
    with np.errstate(invalid="ignore"):
        converted = array.astype(training.dtype)
    return converted if np.array_equal(converted, array) else array


def _assemble(
    bound: BoundModel,
    values: Mapping[str, Any],
    ignored: list[str],
    needed: frozenset[str],
    hidden: frozenset[str],
    size: int | None,
) -> Matched:
    training, analysis = bound.arguments, analysed_rows(bound)
    rows = analysis.rows
    for name in sorted(needed & set(rows.arrays) - values.keys()):
        refuse_misspelling(name, ignored)
        raise DataError(f"The data lacks the per-row argument {name!r}. Add it under that name.")
    lengths = {name: len(values[name]) for name in rows.arrays if name in values}
    lengths = {n: v for n, v in lengths.items() if n not in hidden} or lengths
    lengths |= {} if size is None else {"steps": size}
    lengths = lengths or {name: values[name] for name in rows.counts if name in values}
    if len(set(lengths.values())) != 1 or min(lengths.values()) < 1:
        raise DataError(
            f"The data must hold one or more rows, equally many in each of "
            f"{', '.join(rows.arrays + rows.counts)}; it has {lengths or 'none of them'}."
        )
    size = min(lengths.values())
    merged, blank = dict(values), {}
    for name in rows.arrays:
        column = training.values[name]
        if is_frame(column):
            own = observed_columns(bound.structure, analysis.target, name, column)
            merged[name], blank[name] = like_table(
                name, values.get(name), column, own if hidden else ()
            )
            if not hidden and (absent := set(own).intersection(blank[name])):
                raise DataError(
                    f"Argument {name!r} lacks the target {absent.pop()!r}, or has gaps in it."
                )
        elif name in hidden or name not in values:
            # A row without NaN, so that a model which looks for NaN finds none.
            stand_in = column[complete_rows([column])[0]]
            merged[name] = np.broadcast_to(stand_in, (size, *column.shape[1:]))
    return Matched(bound, analysis, values, rows.sized(training, merged, size), size, hidden, blank)


def _refuse_other_members(matched: Matched) -> None:
    """An array that describes groups may gain entries, but the fitted groups stay who they are."""
    bound, analysis = matched.bound, matched.analysis
    training, sites = bound.arguments.values, bound.structure.sites
    kept = bound.structure.ancestors(analysis.target) - dict(analysis.latents).keys()
    fitted = bound.structure.observed_arguments(n for n in sites if sites[n].role == "observed")
    fitted = fitted.union(*(names(sites[n].distribution_from, "argument") for n in kept))
    for name in sorted(matched.values.keys() - {*analysis.rows.arrays, *analysis.rows.counts}):
        old, new = training.get(name), matched.values[name]
        if name in analysis.ambiguous and bound.source.rows is None and old != new == matched.size:
            raise DataError(
                f"Argument {name!r} equals the number of rows, here and in the fit, but the model "
                "does more with it than count them. When fitting, name the per-row arguments with "
                f"rows=, and {name!r} among them if it is their number."
            )
        if not is_numbers(old):
            continue
        may_be_per_row = new.shape[:1] == (matched.size,)
        if old.shape == new.shape and name not in fitted and not may_be_per_row:
            continue
        if not np.array_equal(new[tuple(map(slice, old.shape))], old, equal_nan=True):
            raise DataError(
                f"Argument {name!r} did not have an entry per row in the fit, and differs from "
                "the fit's. Leave it out; or, for new groups, append their entries to the training "
                "values and number the new groups after the known ones. To give it per row, fit "
                "so too, and name it in rows=."
            )
