"""How often regions hold the outcome, overall and within groups."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesuq._errors import DataError
from bayesuq.metrics import _inputs


@dataclass(frozen=True)
class Coverage:
    """A coverage rate with its exact (Clopper-Pearson) binomial interval.

    Attributes:
        rate: The share of rows covered.
        lower: The interval's lower end.
        upper: The interval's upper end.
        count: The number of rows.

    Examples:
        >>> result = bq.metrics.coverage(np.arange(100) < 90)
        >>> print(f"{result.rate} of {result.count}: {result.lower:.2f} to {result.upper:.2f}")
        0.9 of 100: 0.82 to 0.95
    """

    rate: float
    lower: float
    upper: float
    count: int


def coverage(covered: ArrayLike, *, confidence: float = 0.95) -> Coverage:
    """The share of rows covered.

    Args:
        covered: (rows,) booleans, such as `region.contains(y)`.
        confidence: Of the binomial interval.

    Examples:
        >>> bq.metrics.coverage([True, True, True, False]).rate
        0.75
    """
    from scipy.special import betaincinv

    tail = (1 - _inputs.fraction("confidence", confidence)) / 2
    flags = _flags(covered)[_inputs.present(covered)]
    hits, misses = int(flags.sum()), int((~flags).sum())
    lower = float(betaincinv(hits, misses + 1, tail)) if hits else 0.0
    upper = float(betaincinv(hits + 1, misses, 1 - tail)) if misses else 1.0
    return Coverage(hits / len(flags), lower, upper, len(flags))


def coverage_by_group(
    covered: ArrayLike, groups: ArrayLike, *, confidence: float = 0.95
) -> dict[Any, Coverage]:
    """The coverage within each group. Pass the labels as `groups` for coverage by class.

    Args:
        covered: (rows,) booleans.
        groups: (rows,) numbers or names.
        confidence: Of each binomial interval.

    Examples:
        >>> result = bq.metrics.coverage_by_group([True, True, True, False], ["a", "a", "b", "b"])
        >>> result["a"].rate, result["b"].rate
        (1.0, 0.5)
    """
    flags, names = _flags(covered), np.asarray(groups)
    _inputs.require_same_shape(covered=flags.shape, groups=names.shape)
    keep = _inputs.present(covered, groups)
    flags, names = flags[keep], names[keep]
    try:
        distinct = np.unique(names)
        missing = bool(np.any(distinct != distinct))
    except TypeError:
        missing = True
    if missing:
        raise DataError("groups holds missing values or mixes types. Give every row a group.")
    return {
        name: coverage(flags[names == name], confidence=confidence) for name in distinct.tolist()
    }


def coverage_by_size(
    covered: ArrayLike, sizes: ArrayLike, *, bins: int = 5, confidence: float = 0.95
) -> dict[tuple[float, float], Coverage]:
    """The coverage among regions of like size, keyed by the (smallest, largest) size in each bin.

    Args:
        covered: (rows,) booleans.
        sizes: (rows,) such as `region.sizes`.
        bins: Up to this many distinct sizes get a bin each; more are cut at quantiles.
        confidence: Of each binomial interval.

    Examples:
        >>> result = bq.metrics.coverage_by_size([True, False, True, True], [1, 1, 2, 2])
        >>> result[1, 1].rate, result[2, 2].rate
        (0.5, 1.0)
    """
    _flags(covered)
    flags, sizes = _inputs.aligned(covered=covered, sizes=sizes, infinite=("sizes",))
    # Equal widths differ by rounding once they are computed as upper - lower.
    distinct = np.unique(sizes)
    edges = distinct[np.append(~np.isclose(distinct[:-1], distinct[1:], rtol=1e-8, atol=0), True)]
    sizes = edges[np.searchsorted(edges, sizes)]
    if len(edges) > _inputs.count("bins", bins):
        edges = np.quantile(sizes, np.arange(1, bins) / bins, method="inverted_cdf")
    index = np.searchsorted(edges, sizes)
    return {
        (float(sizes[inside].min()), float(sizes[inside].max())): coverage(
            flags[inside], confidence=confidence
        )
        for inside in (index == number for number in np.unique(index))
    }


def empty_rate(mask: ArrayLike) -> float:
    """The share of label sets with no class in them, from a (rows, classes) `region.mask`.

    Examples:
        >>> bq.metrics.empty_rate([[True, False], [False, False]])
        0.5
    """
    return float(np.mean(~_flags(mask, "mask", ("rows", "classes")).any(axis=1)))


def _flags(
    values: ArrayLike, name: str = "covered", axes: tuple[str, ...] = ("rows",)
) -> np.ndarray:
    array = _inputs.numbers(name, values)
    if array.ndim != len(axes) or not np.isin(array, (0, 1)).all():
        raise DataError(
            f"{name} must hold booleans with the axes ({', '.join(axes)}); got shape {array.shape} "
            f"and values from {array.min():g} to {array.max():g}."
        )
    return array.astype(bool)
