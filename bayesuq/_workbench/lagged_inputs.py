"""Inputs that hold earlier outcomes, and so tell a forecast what it is meant to predict."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._errors import DataError
from bayesuq._model.arguments import is_frame, is_numbers
from bayesuq._model.bound import BoundModel
from bayesuq._queries.matching import target_arguments

# With fewer rows, two columns of whole numbers can line up by chance.
_FEWEST_ROWS = 20


def refuse_leaks(whole: BoundModel, y: np.ndarray, horizon: int) -> None:
    """Refuse an input that is `y` (rows, ...) of fewer than `horizon` rows ago, in any units."""
    outcomes = np.ma.filled(y.astype(float), np.nan).reshape(len(y), -1)[:, 0]
    columns = [(name, column[-len(y) :]) for name, column in _input_columns(whole)]
    for lag in range(1, min(horizon, len(y))):
        for name, column in columns:
            if _is_copy(column[lag:], outcomes[:-lag]) and not _is_copy(column, outcomes):
                raise DataError(
                    f"{name} holds the target of {lag} row(s) earlier, so forecasts past horizon "
                    f"{lag} would be given outcomes that are not yet known. Take the lag inside "
                    f"the model, as in y[:-1], or pass horizon={lag}."
                )


def _input_columns(whole: BoundModel) -> Iterator[tuple[str, np.ndarray]]:
    for name in rows_of(whole).arguments.arrays:
        value: Any = whole.arguments.values[name]
        if is_frame(value):
            for label, column in value.select_dtypes("number").items():
                yield f"Column {label!r} of {name!r}", column.to_numpy(float, na_value=np.nan)
        elif is_numbers(value) and value.ndim <= 2 and name not in target_arguments(whole):
            for column in value.reshape(len(value), -1).T:
                yield f"Argument {name!r}", column.astype(float)


def _is_copy(first: np.ndarray, second: np.ndarray) -> bool:
    both = np.isfinite(first) & np.isfinite(second)
    if both.sum() < _FEWEST_ROWS or not (np.ptp(first[both]) and np.ptp(second[both])):
        return False
    return bool(abs(np.corrcoef(first[both], second[both])[0, 1]) > 1 - 1e-9)
