"""The rows of a question as named columns, to be set, grouped by and weighted with."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesuq._analysis.analysis import rows_of
from bayesuq._errors import DataError
from bayesuq._model.arguments import as_numbers, is_frame, is_numbers, parameters, select
from bayesuq._model.bound import BoundModel
from bayesuq._model.indexes import is_indexed, require_index_of, require_one_index
from bayesuq._model.labels import with_labels
from bayesuq._model.row_tables import observed_columns

_MAX_LISTED = 30


class Input(NamedTuple):
    """An argument; or one `column` of it, by its place in a matrix or its name in a table."""

    argument: str
    column: Any = None


class Grouping(NamedTuple):
    """Each row's group and its share of that group's weight, (rows,); and the groups' labels."""

    codes: np.ndarray
    shares: np.ndarray
    labels: pd.DataFrame


def some(items: Any) -> str:
    items = list(items)
    return ", ".join(map(repr, items[:_MAX_LISTED])) + ", ..." * (len(items) > _MAX_LISTED)


@dataclass(frozen=True, eq=False)
class Columns:
    """The rows of `data`, or the training rows for `None`."""

    bound: BoundModel
    data: Any

    @cached_property
    def given(self) -> dict[str, Any]:
        """The model's arguments, with labels where they had any."""
        if self.data is not None:
            return select(self.bound.source.function, self.data)[0]
        values = with_labels(self.bound.source)
        return {name: values[name] for name in rows_of(self.bound).arguments.arrays}

    @cached_property
    def size(self) -> int:
        rows = rows_of(self.bound).arguments
        lengths = [len(self.given[n]) for n in rows.arrays if np.ndim(self.given.get(n, 0))]
        if is_frame(self.data):
            return len(self.data)
        return max(lengths or [self.given.get(name, 1) for name in rows.counts], default=1)

    @cached_property
    def inputs(self) -> dict[str, Input]:
        """All that can be set, by name."""
        bound, rows = self.bound, rows_of(self.bound)
        defaults = {n: p.default for n, p in parameters(bound.source.function).items()}
        outcomes = bound.structure.observed_arguments(rows.targets)
        whole: dict[str, Input] = {}
        parts: dict[str, Input] = {}
        for name, value in (defaults | bound.arguments.values).items():
            is_per_row = name in rows.arguments.arrays
            if is_per_row and is_frame(value):
                held = observed_columns(bound.structure, rows.target, name, value)
                parts |= {str(c): Input(name, c) for c in value.columns if c not in held}
            elif name in (*outcomes, *rows.arguments.counts, *rows.arguments.numberings):
                continue
            elif is_per_row and value.ndim == 2:
                known = bound.source.columns.get(name)
                labels = known or [f"{name}[{place}]" for place in range(value.shape[1])]
                for place, label in enumerate(labels):
                    text = label if isinstance(label, str) else f"{name}[{label}]"
                    parts[f"{name}[{text}]" if text in parts else text] = Input(name, place)
            elif isinstance(value, Real) or (is_numbers(value) and value.ndim == is_per_row):
                whole[name] = Input(name)
        for name in parts.keys() & whole.keys():
            parts[f"{parts[name].argument}[{name}]"] = parts[name]
        return parts | whole

    def input(self, name: Any) -> Input:
        if not isinstance(name, str) or name not in self.inputs:
            raise DataError(f"{name!r} is none of the model's inputs: {some(self.inputs)}.")
        return self.inputs[name]

    def setting(self, name: str, value: Any) -> Any:
        """One value of an input, or an array with one for each row."""
        if not np.ndim(value):
            return as_numbers(value)
        if self.input(name).argument not in rows_of(self.bound).arguments.arrays:
            raise DataError(f"{name!r} is one number for all rows, so it cannot take a column.")
        return self.column("Each of values", value, self.size).to_numpy()

    def changed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that differ, once each named input has its `setting`."""
        found: dict[str, Any] = {}
        for name, value in values.items():
            argument, column = self.input(name)
            if column is not None:
                found[argument] = self._with_column(found, argument, column, value)
            elif value is None or argument not in rows_of(self.bound).arguments.arrays:
                found[argument] = value
            else:
                found[argument] = self._repeated(argument, value, values)
        return found

    def _repeated(self, argument: str, value: Any, values: Mapping[str, Any]) -> Any:
        labels = self.bound.source.categories.get(argument)
        if labels is None:
            return np.full(self.size, _number(argument, value))
        codes, distinct = pd.factorize(np.ravel(np.asarray(value, object)), use_na_sentinel=False)
        own = [each if isinstance(each, Real) else str(each) for each in distinct]
        counts = [n for n in (*self.given, *values) if type(self.bound.source.values.get(n)) is int]
        # A new label needs a larger count of groups, which the query checks.
        for label in own:
            if label not in labels and not (counts and isinstance(label, str)):
                raise DataError(
                    f"Argument {argument!r} has no level {label!r}. It has {some(labels)}."
                )
        return pd.Categorical.from_codes(np.full(self.size, codes), own)

    def _with_column(self, found: dict[str, Any], argument: str, column: Any, value: Any) -> Any:
        whole, training = found.get(argument, self._table(argument)), self.bound.arguments.values
        if not is_frame(training[argument]):
            matrix = np.array(whole, float)
            matrix[:, column] = _number(argument, value)
            return matrix
        known, table = training[argument][column], whole.copy()
        if known.dtype.kind in "biuf":
            table[column] = _number(column, value)
        elif pd.Index(np.ravel(value)).isin(known.dropna()).all():
            table[column] = pd.Series(value, table.index, known.dtype)
        else:
            levels = some(known.dropna().unique())
            raise DataError(f"Column {column!r} has no level {value!r}. It has {levels}.")
        return table

    def _table(self, argument: str) -> Any:
        """A matrix with the fit's columns, or a table that the model reads itself."""
        value: Any = self.given.get(argument)
        training = self.bound.arguments.values[argument]
        known = self.bound.source.columns.get(argument)
        if is_frame(value) and known and not is_frame(training) and set(known) <= set(value):
            value = value[known]
        if is_frame(training) and is_frame(value):
            return value
        if (
            is_frame(training)
            or np.shape(value)[1:] != training.shape[1:]
            or (is_frame(value) and known and list(value) != known)
        ):
            raise DataError(f"The data must hold {argument!r}, with the columns of the fit.")
        return value

    def column(self, setting: str, given: Any, size: int) -> pd.Series:
        """(size,) values that a `setting` names or holds, numbered from 0."""
        values = self._named(setting, given) if isinstance(given, str) else given
        if isinstance(given, str) and not np.ndim(values):
            values = [values] * size
        if np.shape(values) != (size,):
            raise DataError(
                f"{setting} must name a column, or hold one value for each of the {size:,} rows; "
                f"got shape {np.shape(values)}."
            )
        if is_indexed(given):
            self._require_index(setting, given)
        return pd.Series(values).reset_index(drop=True)

    def _named(self, setting: str, name: str) -> Any:
        others = self.bound.source.unused if self.data is None else self.data
        known = dict(self.given) | dict(others.items())
        for table in filter(is_frame, self.given.values()):
            known = dict(table.items()) | known
        known = {n: v for n, v in known.items() if v is not None and np.ndim(v) < 2}
        parts = {n: each for n, each in self.inputs.items() if each.column is not None}
        if name in known:
            if is_indexed(known[name]) and self.data is not None:
                require_one_index({**self.given, name: known[name]})
            elif is_indexed(known[name]) and name in others:
                self._require_index(setting, known[name])
            return known[name]
        if name in parts:
            table = self._table(parts[name].argument)
            if not is_frame(self.bound.arguments.values[parts[name].argument]):
                return np.asarray(table)[:, parts[name].column]
        kept = " A saved fit keeps only its model's arguments; for other columns, pass data="
        raise DataError(
            f"{setting}= names {name!r}, which is none of the columns {some(known | parts)}."
            + f"{kept}." * (self.data is None)
        )

    def _require_index(self, setting: str, given: pd.Series) -> None:
        index = self.bound.source.index
        if self.data is not None:
            require_index_of(self.data, setting, given)
        elif index is not None and len(index) == len(given):
            require_one_index({"the training data": pd.Series(0, index), setting: given})
        elif not given.index.is_monotonic_increasing:
            raise DataError(
                f"The pandas index of {setting} is out of order, and the fit has none to match it "
                "with. Pass data= too; or to match by position, pass it after .to_numpy()."
            )

    def grouping(self, by: Any, weights: Any, size: int) -> Grouping:
        keys = {}
        for number, each in enumerate(self._each_key(by, size)):
            name = each if isinstance(each, str) else getattr(each, "name", None)
            name = f"by{number or ''}" if name is None or name in keys else name
            keys[name] = self.column("by", each, size)
            if keys[name].isna().any():
                raise DataError(
                    f"by has no label in row {keys[name].isna().argmax()} (counting from 0). Drop "
                    "such rows, or give them a label of their own."
                )
        codes, labels = np.zeros(size, int), pd.DataFrame(index=range(1))
        if keys:
            table = pd.DataFrame(keys)
            codes = table.groupby(list(keys), observed=True).ngroup().to_numpy()
            labels = table.iloc[np.unique(codes, return_index=True)[1]]
        amounts = np.ones(size) if weights is None else self._weights(weights, size)
        totals = np.bincount(codes, amounts)
        if not totals.all():
            where = f" where {labels.iloc[totals.argmin()].to_dict()}" if keys else ""
            raise DataError(f"The weights are all zero{where}. Drop those rows, or weight some.")
        return Grouping(codes, amounts / totals[codes], labels)

    def _each_key(self, by: Any, size: int) -> list[Any]:
        """A list holds several keys, unless it is one label for each row."""
        if is_frame(by):
            return [column for _, column in by.items()]
        if not isinstance(by, list | tuple):
            return [] if by is None else [by]
        known = {
            *self.given,
            *self.inputs,
            *(self.bound.source.unused if self.data is None else self.data),
        }
        if len(by) == size and all(map(np.isscalar, by)) and not known.issuperset(by):
            return [list(by)]
        return list(by)

    def _weights(self, weights: Any, size: int) -> np.ndarray:
        amounts = as_numbers(self.column("weights", weights, size))
        if not is_numbers(amounts):
            raise DataError("weights must be numbers, or name a column of numbers.")
        if (bad := ~np.isfinite(amounts) | (amounts < 0)).any():
            raise DataError(
                f"weights must be finite and not negative; row {bad.argmax()} has "
                f"{amounts[bad.argmax()]}."
            )
        return amounts.astype(float)


def _number(name: str, value: Any) -> Any:
    if np.ndim(value):
        if not is_numbers(column := as_numbers(value)) or not np.isfinite(column).all():
            raise DataError(f"{name!r} held numbers in the fit, so each row needs a finite one.")
        return column
    if not isinstance(value, Real) or not np.isfinite(float(value)):
        raise DataError(f"{name!r} held numbers in the fit, so it cannot be set to {value!r}.")
    return value
