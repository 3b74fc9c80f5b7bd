"""New data, matched to the arguments of the fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesuq._errors import DataError
from bayesuq._model.arguments import (
    Arguments,
    as_numbers,
    is_frame,
    is_numbers,
    refuse_misspelling,
    select,
)
from bayesuq._model.bound import BoundModel
from bayesuq._model.rows import independent_rows


def read_like_training(bound: BoundModel, data: Any) -> tuple[dict[str, Any], list[str]]:
    """The arguments in `data`, shaped and typed like the training data's."""
    given, ignored = select(bound.source.function, data)
    training, rows = bound.arguments.values, independent_rows(bound)
    values = {}
    for name, value in given.items():
        columns = bound.source.columns.get(name)
        if columns is not None and is_frame(value):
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
    return values, ignored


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
    with np.errstate(invalid="ignore"):
        converted = array.astype(training.dtype)
    return converted if np.array_equal(converted, array) else array


def assemble(
    bound: BoundModel,
    values: Mapping[str, Any],
    ignored: list[str],
    needed: frozenset[str],
    hidden: frozenset[str],
) -> tuple[Arguments, int]:
    """Arguments for the rows in `values`; a training row stands in for what is hidden or absent."""
    training, rows = bound.arguments, independent_rows(bound)
    for name in sorted(needed & set(rows.arrays) - values.keys()):
        refuse_misspelling(name, ignored)
        raise DataError(f"The data lacks the per-row argument {name!r}. Add it under that name.")
    lengths = {name: len(values[name]) for name in rows.arrays if name in values}
    lengths = {n: v for n, v in lengths.items() if n not in hidden} or lengths
    lengths = lengths or {name: values[name] for name in rows.counts if name in values}
    if len(set(lengths.values())) != 1 or min(lengths.values()) < 1:
        raise DataError(
            f"The data must hold one or more rows, equally many in each of "
            f"{', '.join(rows.arrays + rows.counts)}; it has {lengths or 'none of them'}."
        )
    size = min(lengths.values())
    merged = dict(values)
    for name in rows.arrays:
        if name in hidden or name not in values:
            column = training.values[name]
            # The first row without NaN, so that a model which looks for NaN finds none.
            stand_in = column[np.argmin(np.isnan(column).reshape(len(column), -1).any(axis=1))]
            merged[name] = np.broadcast_to(stand_in, (size, *column.shape[1:]))
    return rows.sized(training, merged, size), size
