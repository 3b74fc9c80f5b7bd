"""Checks that stand between a user's arrays and a number that would be silently wrong."""

from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from bayesuq._errors import DataError

# Wide enough for a float32 softmax, and for probabilities that were saved to a few decimals.
_SUM_TOLERANCE = 1e-3


def numbers(name: str, values: ArrayLike, *, infinite: bool = False) -> np.ndarray:
    """A float array of at least one row, free of NaN; masked entries become 0."""
    try:
        array = np.asarray(np.ma.filled(values, 0) if np.ma.isMA(values) else values, dtype=float)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be an array of numbers: {error}.") from None
    if array.ndim == 0 or array.size == 0:
        raise DataError(f"{name} must be an array with at least one row; got shape {array.shape}.")
    bad = np.isnan(array) if infinite else ~np.isfinite(array)
    if bad.any():
        index = np.argwhere(bad)[0]
        raise DataError(
            f"{name}[{', '.join(map(str, index))}] is {array[tuple(index)]}. Remove that row, or "
            "mend what produced it."
        )
    return array


def within_unit(name: str, values: ArrayLike) -> np.ndarray:
    """Numbers from 0 to 1; rounding error past either end is clipped."""
    array = numbers(name, values)
    if array.min() < -1e-6 or array.max() > 1 + 1e-6:
        raise DataError(
            f"{name} must be probabilities between 0 and 1, but runs from {array.min():.4g} to "
            f"{array.max():.4g}. Pass logits through a softmax or sigmoid first."
        )
    return np.clip(array, 0, 1)


def present(*given: ArrayLike) -> np.ndarray:
    """Where none of the equally shaped arrays is masked."""
    keep = np.ones(np.shape(given[0]), dtype=bool)
    for values in given:
        # The outcomes that `observed` returns keep a record of their bounds if some are censored.
        if np.ma.is_masked(values) and getattr(values, "record", None) is not None:
            raise DataError(
                "Some outcomes are censored, and a score of the others alone would be biased. Use "
                "predictive.log_prob(y), which scores every row by its likelihood."
            )
        if np.ma.isMA(values):
            keep &= ~np.ma.getmaskarray(values)
    if not keep.any():
        raise DataError("Every row is masked, so there is nothing to score.")
    return keep


def require_same_shape(**shapes: tuple[int, ...]) -> None:
    """Refuse shapes that NumPy would broadcast, such as (n, 1) against (n,)."""
    if len(set(shapes.values())) > 1:
        listed = ", ".join(f"{name} has {shape}" for name, shape in shapes.items())
        raise DataError(f"The rows must have the same shape, but {listed}. Reshape one of them.")


def aligned(*, infinite: tuple[str, ...] = (), **given: ArrayLike) -> list[np.ndarray]:
    """Equally shaped arrays, flattened, without the entries that any of them masks."""
    arrays = {name: numbers(name, item, infinite=name in infinite) for name, item in given.items()}
    require_same_shape(**{name: array.shape for name, array in arrays.items()})
    keep = present(*given.values())
    return [array[keep] for array in arrays.values()]


def sampled(samples: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """(samples, entries) and (entries,), without masked outcomes."""
    forecast, outcome = numbers("samples", samples), numbers("y", y)
    if forecast.shape[1:] != outcome.shape:
        raise DataError(
            f"samples must have shape (samples, *y.shape), but samples has {forecast.shape} and y "
            f"has {outcome.shape}. Put the samples on the first axis."
        )
    keep = present(y)
    if keep.all():  # The samples may fill most of memory, so they are not copied.
        return forecast.reshape(len(forecast), -1), outcome.ravel()
    return forecast[:, keep], outcome[keep]


def probabilities(name: str, values: ArrayLike) -> np.ndarray:
    """(rows, classes) probabilities. A vector holds the probability of class 1 of two."""
    array = within_unit(name, values)
    if array.ndim == 1:
        return np.column_stack([1 - array, array])
    if array.ndim != 2 or array.shape[1] < 2:
        raise DataError(
            f"{name} must have shape (rows, classes), or (rows,) for the probability of class 1; "
            f"got {array.shape}."
        )
    totals = array.sum(axis=1)
    row = int(np.argmax(np.abs(totals - 1)))
    if abs(totals[row] - 1) > _SUM_TOLERANCE:
        raise DataError(
            f"Row {row} of {name} sums to {totals[row]:.4g}, not 1. Give every class a column, "
            "and normalise each row."
        )
    return array


def classified(probs: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """(rows, classes) probabilities and (rows,) integer labels, without masked rows."""
    forecast, outcome = probabilities("probs", probs), numbers("labels", labels)
    require_same_shape(probs=forecast.shape[:1], labels=outcome.shape)
    bad = (outcome != np.round(outcome)) | (outcome < 0) | (outcome >= forecast.shape[1])
    if bad.any():
        row = int(np.argmax(bad))
        raise DataError(
            f"labels[{row}] is {outcome[row]:g}, but labels must be the whole numbers 0 to "
            f"{forecast.shape[1] - 1}, the columns of probs."
        )
    keep = present(labels)
    return forecast[keep], outcome[keep].astype(int)


def fraction(name: str, value: float) -> float:
    """A setting strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise DataError(f"{name} must lie strictly between 0 and 1, such as 0.9; got {value!r}.")
    return float(value)


def count(name: str, value: int) -> int:
    """A setting that counts something."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise DataError(f"{name} must be a whole number of at least 1; got {value!r}.")
    return int(value)


def choice(name: str, value: str, options: tuple[str, ...]) -> None:
    """Refuse a setting that is none of `options`."""
    if value not in options:
        raise DataError(f"{name} must be {' or '.join(map(repr, options))}; got {value!r}.")
