"""New data, matched to the arguments of the fit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.minibatches import factors_of_rows
from bayesuq._analysis.rows import Rows
from bayesuq._errors import BayesuqError, DataError
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import (
    Arguments,
    as_numbers,
    is_frame,
    is_images,
    is_numbers,
    parameters,
    refuse_misspelling,
    refuse_non_finite,
    select,
)
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.labels import coded_like_training
from bayesuq._model.row_tables import altered, complete_rows, like_table, observed_columns
from bayesuq._model.targets import refuse_no_target
from bayesuq._queries.row_classes import class_inputs, row_class


@dataclass(frozen=True)
class Matched:
    """New data as arguments of the model.

    Attributes:
        bound: The fit's model, with an entry per row for any number that now has one.
        values: What the data supplied.
        arguments: All arguments, for `size` rows. A training row stands in for what is absent.
        hidden: The arguments whose values were put aside, since they hold the target.
        blank: For each table, the columns for which a training row stands in.
        simulated: The observed sites that the target reads, and whose values were left out.
    """

    bound: BoundModel
    rows: Rows
    values: Mapping[str, Any]
    arguments: Arguments
    size: int
    hidden: frozenset[str]
    blank: Mapping[str, list[Any]]
    simulated: tuple[str, ...] = ()

    @property
    def hint(self) -> str:
        """Sentences to follow a remedy, for a refusal that a table's missing columns may cause."""
        return "".join(
            f". Or the model reads one of the columns {columns} of {name!r}, which are the target, "
            "or absent, or hold a gap or an unknown label"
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
        per_row = {*self.rows.arguments.arrays, *self.rows.arguments.counts}
        return self.bound.arguments.updated(
            {name: value for name, value in self.values.items() if name not in per_row}
        )

    @property
    def appended(self) -> frozenset[str]:
        """The arrays that describe groups, and have more entries than in the fit."""
        training, per_row = self.bound.arguments.values, self.rows.arguments.arrays
        return frozenset(
            name
            for name, value in self.values.items()
            if name not in per_row
            and is_numbers(training.get(name))
            and value.shape != training[name].shape
        )

    @property
    def for_statistics(self) -> Arguments:
        """`training`, with the new value of each column that repeats a setting: dose[0]."""
        training, read = self.training, target_inputs(self.bound) | self.hidden
        settings = {
            name: np.broadcast_to(new[0], training.arrays[name].shape)
            for name, new in self.values.items()
            if name in self.rows.arguments.arrays and name in training.arrays and name not in read
            if (new == new[0]).all() and (training.arrays[name] == training.arrays[name][0]).all()
        }
        return training.updated(settings)


def target_rows(bound: BoundModel) -> Rows:
    """What is known of the rows of the site to predict; or a refusal, if there are none."""
    if not bound.structure.targets:
        refuse_no_target(bound.structure)
    if (rows := rows_of(bound)).kind == "unknown":
        raise rows.finding.refusal("Cannot predict, since")
    return rows


def match_training(bound: BoundModel) -> Matched:
    """The training rows' inputs, as if they were new."""
    rows, hidden = target_rows(bound), target_arguments(bound)
    values = {name: bound.arguments.values[name] for name in rows.arguments.arrays}
    return _assemble(bound, values, [], frozenset(), hidden, None)


def match_fitted_rows(bound: BoundModel, data: Any, *, outcomes: bool = False) -> Arguments:
    """The fit's arguments with those of `data`, each of its old shape; the target only if asked."""
    wider, values, _ = _read(bound, data, rows_of(bound).size)
    rows, training = rows_of(wider), wider.arguments.values
    held = bound.structure.observed_arguments(rows.targets)
    for name, new in values.items():
        old: Any = training.get(name)
        if is_frame(old) and is_frame(new) and len(new) == len(old):
            kept = () if outcomes else observed_columns(bound.structure, rows.target, name, old)
            values[name] = old.assign(
                **{c: new[c].array for c in old if c in new and c not in kept}
            )
        elif np.shape(new)[:1] != np.shape(old)[:1] or (
            name in rows.arguments.counts and new != old
        ):
            raise DataError(
                f"Argument {name!r} must keep the fit's size, {len(old) if np.ndim(old) else old}: "
                "the rows keep their fitted latents, so all are needed, in order. For other "
                "rows of a field, fit with them included and their targets NaN."
            )
        elif name in rows.arguments.numberings and not np.array_equal(new, old):
            raise DataError(f"Argument {name!r} must number the fitted rows as it did in the fit.")
    values = {n: v for n, v in values.items() if outcomes or n not in held or is_frame(v)}
    refuse_non_finite(
        {n: v for n, v in values.items() if n not in held and n not in _coping(training)}
    )
    return wider.arguments.updated(values)


def _coping(training: Mapping[str, Any]) -> set[str]:
    """A model that was fitted to NaN or infinite values of an argument knows what they mean."""
    return {n for n, v in training.items() if is_numbers(v) and not np.isfinite(v).all()}


def match_inputs(bound: BoundModel, data: Any, size: int | None = None) -> Matched:
    """All that the target's distribution needs, for `size` rows if the data may not say."""
    bound, values, ignored = _read(bound, data, size)
    analysis, training = target_rows(bound), bound.arguments.values
    observed = bound.structure.observed_arguments(bound.structure.row_sites)
    hidden = target_arguments(bound)
    optional = {n for n, p in parameters(bound.source.function).items() if p.default is None}
    absent = (optional | given_as_none(bound, data)) - values.keys()
    simulated, inputs = simulated_inputs(bound, absent, target_inputs(bound))
    for name in bound.structure.observed_arguments(simulated):
        refuse_misspelling(name, ignored)
    inputs |= class_inputs(bound, bound.derived(row_class))
    needed = (inputs | (bound.arguments.static.values.keys() - observed)) - hidden
    matched = replace(_assemble(bound, values, ignored, needed, hidden, size), simulated=simulated)
    used = needed | (bound.structure.used - set(analysis.arguments.arrays))
    refuse_non_finite(
        {name: value for name, value in values.items() if name in used - _coping(training)}
    )
    _refuse_other_members(matched)
    return matched


def match_outcomes(bound: BoundModel, data: Any) -> Matched:
    """All that the target's value and mask need."""
    bound, values, ignored = _read(bound, data)
    analysis = target_rows(bound)
    masks = (
        analysis.sites[analysis.target].weight | bound.structure.sites[analysis.target].mask_from
    )
    if bound.structure.sites[analysis.target].masked:
        masks = masks.union(*(analysis.sites[name].origins for name in factors_of_rows(bound)))
    needed = target_arguments(bound) | names(masks, "argument")
    return _assemble(bound, values, ignored, needed, frozenset(), None)


def target_arguments(bound: BoundModel) -> frozenset[str]:
    """The per-row arguments that hold the target. Only a series may read its own."""
    analysis = target_rows(bound)
    flow, facts = analysis.sites[analysis.target], bound.structure.sites[analysis.target]
    untraced = names(facts.value_from, "argument") - bound.arguments.arrays.keys()
    read = names(flow.value, "argument") | names(flow.value, "mixed") | untraced
    read &= set(analysis.arguments.arrays)
    if analysis.is_rearranged and (traced := read & bound.arguments.arrays.keys()):
        read = traced  # The others only choose its rows.
    own = read if analysis.kind != "independent" and len(read) == 1 else read - target_inputs(bound)
    if not own:
        claim = f"the distribution of {analysis.target!r} is computed from its own value"
        remedy = "Observe one argument as it is, and move any divisor into the distribution"
        raise Finding("predict", claim, remedy=remedy).refusal("Cannot predict:")
    return own


def target_inputs(bound: BoundModel) -> frozenset[str]:
    """The traced per-row arguments that a new row's target depends on."""
    return inputs_of(bound, target_rows(bound).targets)


def inputs_of(bound: BoundModel, sites: Collection[str]) -> frozenset[str]:
    """The traced per-row arguments that these sites depend on, in a new row."""
    analysis = rows_of(bound)
    read = frozenset().union(*map(bound.structure.ancestors, sites))
    flows = [analysis.sites[n] for n in (*sites, *(read & dict(analysis.latents).keys()))]
    found = frozenset().union(*(flow.distribution for flow in flows))
    return names(found, "argument") | names(found, "mixed")


def given_as_none(bound: BoundModel, data: Any) -> set[str]:
    """The arguments that held an array in the fit, and are `None` in `data`."""
    given, training = select(bound.source.function, data)[0], bound.arguments.values
    return {n for n, value in given.items() if value is None and is_numbers(training.get(n))}


def simulated_inputs(
    bound: BoundModel, absent: Collection[str], inputs: frozenset[str]
) -> tuple[tuple[str, ...], frozenset[str]]:
    """The sites that can draw the `absent` ones among `inputs`, and the inputs then needed."""
    structure, rows, found = bound.structure, rows_of(bound), list[str]()
    for site in reversed(structure.row_sites if rows.kind == "independent" else ()):
        own = structure.observed_arguments([site])
        if site in rows.targets or len(own) != 1 or structure.sites[site].masked:
            continue
        if own <= inputs.intersection(absent) and not own & inputs_of(bound, [site]):
            found.insert(0, site)
            inputs = (inputs - own) | inputs_of(bound, [site])
    return tuple(found), inputs


def coded(bound: BoundModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """With the fit's numbers in place of labels, and the next ones in place of new labels."""
    unbounded = {*bound.arguments.static.values, *rows_of(bound).arguments.numberings}
    return coded_like_training(bound.source, bound.structure, unbounded, given)


def _read(
    bound: BoundModel, data: Any, size: int | None = None
) -> tuple[BoundModel, dict[str, Any], list[str]]:
    """The arguments in `data`, shaped and typed like the training data's.

    One value stands for a whole column: of `size` rows, or else as long as the others.
    """
    given, ignored = select(bound.source.function, data)
    single = {n for n, v in given.items() if np.isscalar(v) or getattr(v, "ndim", 1) == 0}
    single &= set(rows_of(bound).arguments.arrays)
    given = coded(bound, given | {n: np.asarray(given[n]).item() for n in single})
    bound, given = _with_numbers_per_row(bound, given)
    training, rows = bound.arguments.values, rows_of(bound).arguments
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
    lengths: list[Any] = [
        len(values[n]) for n in rows.arrays if n not in single and np.ndim(values.get(n, 0))
    ]
    lengths += [values[n] for n in rows.counts if isinstance(values.get(n), int)]
    for name in (n for n in single if is_numbers(values[n])):
        values[name] = np.repeat(values[name], size or max([1, *lengths]))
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
    has_rows = not given.keys().isdisjoint(rows_of(bound).arguments.arrays)
    # A table can hold a setting only as a column that repeats it.
    settings = {n: v[0].item() for n, v in columns.items() if has_rows and (v == v[0]).all()}
    if widened := tuple(sorted(columns.keys() - settings.keys())):
        bound = bound.derived(_widened, widened)
    return bound, {**given, **settings}


def _widened(bound: BoundModel, widened: tuple[str, ...]) -> BoundModel:
    source, size = bound.source, target_rows(bound).size
    values = {name: np.full(size, _number_in_fit(bound, name)) for name in widened}
    rows = source.rows and (*source.rows, *widened)
    try:
        wider = bind(replace(source, values={**source.values, **values}, rows=rows))
        if wider.layout == bound.layout and set(widened) <= set(
            target_rows(wider).arguments.arrays
        ):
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
    _refuse_other_scale(name, array, training)
    with np.errstate(invalid="ignore"):
        converted = array.astype(training.dtype)
    return converted if np.array_equal(converted, array) else array


def _refuse_other_scale(name: str, array: np.ndarray, training: np.ndarray) -> None:
    """Bytes on one side and small floats on the other are images that were scaled only once."""
    if is_images(array) == is_images(training):
        return
    new, old = (float(each.max(initial=0)) for each in (array, training))
    peak_byte, peak_float = (new, old) if is_images(array) else (old, new)
    if 0 < 10 * peak_float < peak_byte:
        raise DataError(
            f"Argument {name!r} reaches {new:.3g} here, but {old:.3g} in the fit, and only one of "
            "them holds bytes. Scale images as in the fit; if they are, give them its dtype."
        )


def _assemble(
    bound: BoundModel,
    values: Mapping[str, Any],
    ignored: list[str],
    needed: frozenset[str],
    hidden: frozenset[str],
    size: int | None,
) -> Matched:
    training, analysis = bound.arguments, target_rows(bound)
    rows = analysis.arguments
    for name in sorted(needed & set(rows.arrays) - values.keys() - set(rows.numberings)):
        refuse_misspelling(name, ignored)
        raise DataError(f"The data lacks the per-row argument {name!r}. Add it under that name.")
    lengths = {name: len(values[name]) for name in rows.arrays if name in values}
    lengths = {n: v for n, v in lengths.items() if n not in hidden} or lengths
    lengths |= {} if size is None else {"steps": size}
    lengths = lengths or {name: values[name] for name in rows.counts if name in values}
    if not lengths and not rows.counts and hidden.issuperset(rows.arrays):
        raise DataError(
            f"Only {min(hidden)!r} says how many rows there are. Pass it with any values: they are "
            "never read."
        )
    if len(set(lengths.values())) != 1 or min(lengths.values()) < 1:
        raise DataError(
            f"The data must hold one or more rows, equally many in each of "
            f"{', '.join(rows.arrays + rows.counts)}; it has {lengths or 'none of them'}."
        )
    size = min(lengths.values())
    for name in values.keys() & set(rows.numberings):
        if len(np.unique(values[name])) < size:
            raise DataError(
                f"Argument {name!r} gave each fitted row a latent of its own, and here two rows "
                "share one. Give every row its own number, or pass their count as an argument."
            )
    merged, blank = dict(values), {}
    for name in rows.arrays:
        column = training.values[name]
        if is_frame(column):
            own = observed_columns(bound.structure, analysis.target, name, column)
            merged[name], blank[name] = like_table(
                name, values.get(name, column.iloc[[0] * size, :0]), column, own if hidden else ()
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
    bound, analysis = matched.bound, matched.rows
    training, sites = bound.arguments.values, bound.structure.sites
    kept = bound.structure.ancestors(analysis.target) - dict(analysis.latents).keys()
    fitted = bound.structure.observed_arguments(n for n in sites if sites[n].role == "observed")
    fitted = fitted.union(*(names(sites[n].distribution_from, "argument") for n in kept))
    for name in sorted(
        matched.values.keys() - {*analysis.arguments.arrays, *analysis.arguments.counts}
    ):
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
