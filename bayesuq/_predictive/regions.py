"""Regions that are meant to hold each row's outcome: intervals, or sets of labels."""

from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from bayesuq._errors import DataError
from bayesuq._families.censoring import bounds_of, is_censored, is_missing
from bayesuq._model.indexes import index_of, refuse_reordered


@dataclass(frozen=True, eq=False)
class Intervals:
    """One closed interval per row, maybe infinite; for a vector target, a box.

    Attributes:
        lower: (rows, ...) the least value inside.
        upper: (rows, ...) the greatest.
        index: The pandas index of the predicted rows, if any, which `contains` holds `y` to.

    Examples:
        >>> region = bq.Intervals(lower=np.array([0.0, 1.0]), upper=np.array([2.0, np.inf]))
        >>> region.sizes, region.contains([3.0, 3.0])
        (array([ 2., inf]), array([False,  True]))
    """

    lower: np.ndarray
    upper: np.ndarray
    index: Any = field(default=None, kw_only=True, repr=False)

    @property
    def sizes(self) -> np.ndarray:
        """(rows,) `upper - lower`; for a box, its mean over the coordinates."""
        return _by_row(self.upper - self.lower).mean(axis=1)

    def contains(self, y: Any) -> np.ndarray:
        """(rows,) whether each outcome lies inside, in every coordinate that is not missing.

        A censored outcome counts as inside unless its bounds rule that out.
        """
        refuse_reordered(y, self.index)
        _, masked = as_outcomes(y, self.lower.shape)
        lower, upper = bounds_of(y)
        reaches = np.where(masked, lower < self.upper, lower <= self.upper)
        return _by_row(is_missing(y) | (reaches & (self.lower <= upper))).all(axis=1)


@dataclass(frozen=True, eq=False)
class LabelSets:
    """One set of labels per row, maybe empty; for a vector target, one per coordinate.

    Attributes:
        mask: (rows, ..., classes) of bool, true for the labels in the set.
        index: The pandas index of the predicted rows, if any, which `contains` holds `y` to.

    Examples:
        >>> region = bq.LabelSets(np.array([[True, False, False], [False, True, True]]))
        >>> region.sizes, region.contains([2, 2])
        (array([1, 2]), array([False,  True]))
    """

    mask: np.ndarray
    index: Any = field(default=None, kw_only=True, repr=False)

    @property
    def sizes(self) -> np.ndarray:
        """(rows,) the number of labels; for a vector target, its mean over the coordinates."""
        counts = self.mask.sum(axis=-1)
        return counts if counts.ndim == 1 else _by_row(counts).mean(axis=1)

    def contains(self, y: Any) -> np.ndarray:
        """(rows,) whether each label is in its set, in every coordinate that is not masked."""
        refuse_reordered(y, self.index)
        labels, missing = as_labels(y, self.mask.shape)
        return _by_row(missing | pick(self.mask, labels)).all(axis=1)


Region = Intervals | LabelSets


def indexed_like(region: Region, data: Any) -> Region:
    """The region, with the pandas index of the rows that it is for."""
    rows = len(region.mask if isinstance(region, LabelSets) else region.lower)
    return replace(region, index=index_of(data, rows))


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Outcomes to score, (rows, ...).

    Attributes:
        values: 0 where `masked`.
        bounds: (2, rows, ...) of the censored ones, infinite elsewhere; None if there are none.
    """

    values: np.ndarray
    masked: np.ndarray
    bounds: np.ndarray | None = None

    def __getitem__(self, rows: slice) -> "Outcomes":
        bounds = None if self.bounds is None else self.bounds[:, rows]
        return Outcomes(self.values[rows], self.masked[rows], bounds)


def read_outcomes(y: Any, shape: tuple[int, ...]) -> Outcomes:
    values, masked = as_outcomes(y, shape)
    if not is_censored(y).any():
        return Outcomes(values, masked)
    lower, upper = bounds_of(y)
    bounds = np.stack([np.where(masked, lower, -np.inf), np.where(masked, upper, np.inf)])
    return Outcomes(values, masked, bounds)


def _by_row(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)


def pick(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The entries of `values` (..., classes) at `labels` (...)."""
    return np.take_along_axis(values, labels[..., None], axis=-1)[..., 0]


def check_level(level: float) -> None:
    """Refuse a level that is not a probability."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise DataError(f"level must lie between 0 and 1, such as level=0.9; got {level!r}.")


def as_outcomes(y: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """`y` as floats of exactly this shape, with 0 where it is masked, and that mask."""
    try:
        masked = np.ma.asarray(y, dtype=float)
    except (TypeError, ValueError) as error:
        raise DataError("y must hold numbers. Use posterior.observed(data).") from error
    if masked.shape != shape:
        raise DataError(
            f"y has shape {masked.shape}, but these rows' outcomes have shape {shape}. "
            "Use posterior.observed(data) with the data that was predicted."
        )
    values = masked.filled(0.0)
    if np.isnan(values).any():
        row = np.argwhere(np.isnan(values))[0, 0]
        raise DataError(f"y is NaN in row {row}. Leave that row out, or mask it.")
    return values, np.ma.getmaskarray(masked)


def as_labels(y: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Like `as_outcomes`, for labels that index the last axis of an array of this shape."""
    values, missing = as_outcomes(y, shape[:-1])
    if is_censored(y).any():
        raise DataError("y is censored, which labels cannot be. Use this fit's own observed(data).")
    wrong = (values != np.floor(values)) | (values < 0) | (values >= shape[-1])
    if wrong.any():
        raise DataError(
            f"y is {values[wrong][0]:g} in row {np.argwhere(wrong)[0, 0]}, but the model's labels "
            f"are the whole numbers 0 to {shape[-1] - 1}. Encode them as in training."
        )
    return values.astype(np.intp), missing
