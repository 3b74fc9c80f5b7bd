"""Averages, contrasts and slopes of the expected outcome, draw by draw."""

import reprlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bayesuq._analysis.analysis import rows_of
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._estimates import effects
from bayesuq._estimates.columns import Columns, Grouping
from bayesuq._estimates.estimate import Estimate
from bayesuq._estimates.expectation import Averages, averages
from bayesuq._estimates.groups import grouped_query
from bayesuq._estimates.summary import label_text, summarise
from bayesuq._model.arguments import as_numbers, nest, parameters
from bayesuq._model.bound import BoundModel
from bayesuq._model.targets import refuse_no_target
from bayesuq._posterior.call_cache import call_cache
from bayesuq._posterior.record import FitState
from bayesuq._predictive.regions import check_level
from bayesuq._queries.matching import inputs_of
from bayesuq._queries.new_data import changed_query, fitted_query, query_of
from bayesuq._queries.query import Query
from bayesuq._queries.sampled_times import time_argument
from bayesuq._seeds import derive_key

_SCALES = ("difference", "ratio", "odds_ratio")
_MAX_VALUES = 100_000_000


@dataclass(eq=False)
class Question:
    """The arguments that `average`, `contrast` and `slope` share."""

    state: FitState
    data: Any
    at: Mapping[str, Any] | None
    by: Any
    weights: Any
    level: float
    units: str | None
    groups: Any
    _grouping: Grouping | None = None

    def __post_init__(self) -> None:
        check_level(self.level)
        if self.units not in (None, "same", "new"):
            raise DataError(f"units must be 'same' or 'new'; got {self.units!r}.")
        if not isinstance(self.at, Mapping | None):
            raise DataError(
                f"at must map inputs to values, as in {{'x': [0, 1]}}; got {self.at!r}."
            )

    @cached_property
    def bound(self) -> BoundModel:
        bound = self.state.require_model()
        if not bound.structure.targets:
            refuse_no_target(bound.structure)
        if not rows_of(bound).sites:
            raise rows_of(bound).finding.refusal("Cannot average over rows, since")
        return bound

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.bound, self.data)

    @cached_property
    def cells(self) -> list[dict[str, Any]]:
        """Each combination of the values in `at`."""
        lists = {}
        for name, given in (self.at or {}).items():
            self.columns.input(name)
            values = np.asarray(given, object)
            if values.ndim > 1 or not values.size:
                raise DataError(f"at must give {name!r} one value, or a flat list of some.")
            if pd.Index(values.ravel()).has_duplicates:
                raise DataError(
                    f"at gives every row each value of {name!r} in turn, and this list repeats "
                    "some. For a value in each row, pass the column in data, or to contrast."
                )
            lists[name] = [as_numbers(value) for value in values.ravel()]
        return [dict(zip(lists, each, strict=True)) for each in product(*lists.values())]

    def averages(self, name: str | None = None, *value: Any) -> Averages:
        """(draws, cells, groups, ...) with input `name` at a `value`; without one, its slope."""
        setting = {name: value[0]} if name and value else {}
        with call_cache():
            found = [self._of_cell(cell | setting, name, not value) for cell in self.cells]
        values = np.stack([each.values for each in found], axis=1)
        return Averages(values, found[0].has_classes, all(each.is_share for each in found))

    def _of_cell(self, cell: dict[str, Any], name: str | None, is_slope: bool) -> Averages:
        bound, changed = self.bound, self.columns.changed(cell)
        asked = None if name is None else self.columns.input(name)
        varied = asked if is_slope else None
        if varied and varied.argument not in (
            *rows_of(bound).arguments.arrays,
            *self.columns.given,
        ):
            default = parameters(bound.source.function).get(varied.argument)
            value = bound.arguments.values.get(varied.argument, default and default.default)
            changed = {varied.argument: value} | changed
        query = self._query(changed)
        window = query.chunk(0, 1)
        effects.require_expectation(bound, query)
        if asked:
            effects.require_read(bound, window, asked.argument)
        if varied:
            effects.require_derivative(bound, window, varied)
            changed |= {varied.argument: window.arguments.values[varied.argument] + 1e-3}
        effects.require_change_to_act(bound, window, changed)
        if self.units == "same" and self.data is not None:
            effects.require_same_units_to_respond(bound, window)
        grouping = self._grouping = self._grouping or self.columns.grouping(
            self.by, self.weights, query.num_rows
        )
        count = len(self.cells) * len(grouping.labels)
        if count * len(self.state.draws.positions) > _MAX_VALUES:
            raise DataError(f"at and by make {count:,} estimates. Ask for fewer at once.")
        return averages(
            self.state, query, grouping, derive_key(self.state.seed, "estimate"), varied
        )

    def _query(self, changed: dict[str, Any]) -> Query:
        bound, rows, given = self.bound, rows_of(self.bound), self.columns.given
        as_new = partial(query_of, bound, units=self.units)
        if self.data is not None:
            return grouped_query(bound, nest(given | changed), self.groups, as_new)
        is_plain = rows.kind == "independent" and not rows.latents and rows.reads <= {"statistic"}
        is_timed = rows.kind == "series" and bound.derived(time_argument) in changed
        if is_plain or is_timed or self.units == "new":
            # An outcome that no site reads would pass for evidence on the new rows' latents.
            unread = bound.structure.observed_arguments(bound.structure.row_sites)
            unread -= inputs_of(bound, list(rows.sites))
            kept = {
                n: v for n, v in given.items() if n not in unread or n not in bound.arguments.arrays
            }
            data = kept | changed
            counted = any(data.get(name) is not None for name in rows.arguments.arrays)
            data = data if counted else given | changed
            return grouped_query(bound, nest(data), self.groups, partial(as_new, units="new"))
        if changed:
            return grouped_query(bound, nest(changed), self.groups, partial(changed_query, bound))
        return grouped_query(bound, None, self.groups, lambda _: fitted_query(bound))

    def estimate(self, found: Averages, name: str) -> Estimate:
        assert self._grouping is not None
        listed = [n for n, given in (self.at or {}).items() if np.ndim(given)]
        settings = [["None" if c[n] is None else c[n] for n in listed] for c in self.cells]
        parts = [pd.DataFrame(settings, columns=listed)]
        parts.append(self._grouping.labels.rename(columns={n: f"given {n}" for n in listed}))
        shape = found.values.shape[3:]
        for axis, length in enumerate(shape):
            if found.has_classes and axis == len(shape) - 1:
                parts.append(pd.DataFrame({"class": self._classes(length)}))
            else:
                parts.append(pd.DataFrame({f"element{axis or ''}": range(length)}))
        places = np.indices([len(part) for part in parts]).reshape(len(parts), -1)
        levels = [p[c].iloc[at] for p, at in zip(parts, places, strict=True) for c in p.columns]
        fixed = [f"{n} = {label_text(v)}" for n, v in self.cells[0].items() if n not in listed]
        name += f", at {', '.join(fixed)}" * bool(fixed)
        index = pd.MultiIndex.from_arrays(levels or [[name]])
        index = index if index.nlevels > 1 else index.get_level_values(0)
        draws = found.values.reshape(len(found.values), -1)
        table = summarise(self.state, draws, index, self.level)
        return Estimate(table, draws, name, self.level, self.state.diagnostics.verdict)

    def outcome(self, found: Averages) -> str:
        """The site, or the probability that its mean is, where that needs saying."""
        target = self.bound.target
        if found.has_classes:
            return f"P({target} = class)"
        labels = self._classes(2)
        return target if isinstance(labels, range) else f"P({target} = {labels[1]})"

    def _classes(self, count: int) -> Sequence[Any]:
        own = self.bound.structure.observed_arguments([self.bound.target])
        labels = [v for n, v in self.bound.source.categories.items() if n in own]
        return labels[0] if len(labels) == 1 and len(labels[0]) == count else range(count)


def average(question: Question) -> Estimate:
    found = question.averages()
    outcome = question.outcome(found)
    return question.estimate(found, "Expected " * (outcome == question.bound.target) + outcome)


def contrast(question: Question, name: str, values: Any, scale: str) -> Estimate:
    if not isinstance(scale, str) or scale not in _SCALES:
        raise DataError(f"scale must be one of {_SCALES}; got {scale!r}.")
    question.columns.input(name)
    is_ordered = np.iterable(values) and not isinstance(values, str | Set | Mapping | pd.DataFrame)
    pair = list(values) if is_ordered else [values]
    if len(pair) != 2:
        raise DataError(
            f"A contrast takes two values of {name!r} in order, such as (0, 1), or two columns; "
            f"got {reprlib.repr(values)}."
        )
    if name in (question.at or {}):
        raise DataError(f"{name!r} is contrasted, so at= cannot set it too. Leave it out of at=.")
    first, second = (question.averages(name, question.columns.setting(name, v)) for v in pair)
    base, other = first.values, second.values
    if scale == "odds_ratio":
        if not (first.is_share and second.is_share):
            raise DataError(
                f"Only a probability has odds, and {question.bound.target!r} can lie outside 0 to "
                "1. Use scale='ratio'; or for a binomial, set its number of trials to 1 with at=."
            )
        with np.errstate(divide="ignore"):
            base, other = base / (1 - base), other / (1 - other)
    keeps_sign = (base > 0).all(axis=0) | (base < 0).all(axis=0)
    if scale != "difference" and not (
        keeps_sign.all() and np.isfinite(np.stack([base, other])).all()
    ):
        raise DataError(
            f"The {scale} has no mean, since in some draws it divides by zero or its denominator "
            "changes sign. Use scale='difference'."
        )
    found = first._replace(values=other - base if scale == "difference" else other / base)
    start, end = (
        f"column {number}" if np.ndim(value) else label_text(value)
        for number, value in enumerate(pair, 1)
    )
    kind = scale.replace("_", " ").capitalize()
    return question.estimate(
        found, f"{kind} in {question.outcome(found)}, {name} {end} against {start}"
    )


def slope(question: Question, name: str) -> Estimate:
    question.columns.input(name)
    if any(cell.get(name, 0) is None for cell in question.cells):
        raise DataError(f"{name!r} is simulated, so it has no slope. Leave it out of at=.")
    opening = f"Cannot take a slope in {name!r}, since"
    remedy = "Use contrast between two values."
    try:
        found = question.averages(name)
    except (TypeError, NotImplementedError, IndexError) as error:
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise UnsupportedModelError(
            f"{opening} JAX cannot differentiate the model ({cause}). {remedy}"
        ) from error
    is_chosen = name in (question.at or {}) or question.data is not None
    if not (found.values.any() or (is_chosen and _is_smooth(question, name))):
        raise UnsupportedModelError(
            f"{opening} the outcome changes only in steps, if at all. {remedy}"
        )
    return question.estimate(found, f"Slope of {question.outcome(found)} in {name}")


def _is_smooth(question: Question, name: str) -> bool:
    """A slope of exactly zero is real if the training rows have another."""
    plain = Question(question.state, None, None, None, None, question.level, None, None)
    return bool(plain.averages(name).values.any())
