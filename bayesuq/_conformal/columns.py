"""Groups and weights: given as arrays, or as names of the data's columns."""

from typing import Any

import numpy as np

from bayesuq._errors import DataError
from bayesuq._model.indexes import require_index_of


def look_up(argument: str, value: Any, data: Any) -> Any:
    """`value`, or the entry of `data` that it names."""
    if not isinstance(value, str):
        require_index_of(data, argument, value)
        return value
    if value not in data:
        raise DataError(
            f"{argument}={value!r} names no entry of the data. Add it, or pass an array."
        )
    return data[value]


def _one_per_row(argument: str, value: Any, rows: int) -> None:
    if np.shape(value) != (rows,):
        raise DataError(
            f"{argument} has shape {np.shape(value)}, but the data has {rows} rows. "
            "Give one value per row."
        )


def read_groups(groups: Any, rows: int) -> tuple[np.ndarray, list[float | str]]:
    """Each row's index into the distinct groups, and those, as numbers or text."""
    import pandas

    _one_per_row("groups", groups, rows)
    codes, distinct = pandas.factorize(pandas.Series(groups))
    if (codes < 0).any():
        raise DataError(f"groups is missing in row {np.argmin(codes)}. Give every row a group.")
    return codes, [g if isinstance(g, int | float) else str(g) for g in distinct.tolist()]


def read_weights(weights: Any, rows: int) -> np.ndarray:
    _one_per_row("weights", weights, rows)
    try:
        values = np.array(weights, dtype=float)
    except (TypeError, ValueError) as error:
        raise DataError("weights must be numbers.") from error
    wrong = ~(np.isfinite(values) & (values >= 0))
    if wrong.any():
        raise DataError(
            f"weights is {values[wrong][0]} in row {np.argmax(wrong)}. Each must be a finite ratio "
            "of densities, at least 0."
        )
    return values
