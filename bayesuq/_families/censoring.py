"""Outcomes of which only bounds are known."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution

from bayesuq._errors import DataError
from bayesuq._families.wrappers import core

CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


def observation(distribution: Distribution, value: Any) -> tuple[Any, Any, Any]:
    """A site's value as an outcome, and the bounds that it puts on the true one, while tracing.

    The bounds are equal where the value is exact. Elsewhere the outcome lies in (lower, upper];
    or, if they are reversed, outside. A censored value is its finite bound, or their middle.
    """
    base = core(distribution)
    if isinstance(base, dist.LeftCensoredDistribution):
        return value, jnp.where(base.censored, -jnp.inf, value), value
    if isinstance(base, dist.RightCensoredDistribution):
        return value, value, jnp.where(base.censored, jnp.inf, value)
    if not isinstance(base, dist.IntervalCensoredDistribution):
        return value, value, value
    first, second = value[..., 0], value[..., 1]
    left, right = base.left_censored, base.right_censored
    # NumPyro takes bounds that are this close for an exact value.
    second = jnp.where(~left & ~right & jnp.isclose(first, second), first, second)
    lower = jnp.where(left, jnp.where(right, second, -jnp.inf), first)
    upper = jnp.where(right, jnp.where(left, first, jnp.inf), second)
    middle = jnp.where(jnp.isinf(upper), lower, lower + (upper - lower) / 2)
    return jnp.where(jnp.isinf(lower), upper, middle).astype(value.dtype), lower, upper


class CensoredArray(np.ma.MaskedArray):
    """Outcomes, masked where they are censored or missing, that remember their bounds.

    Indexing, copying and pickling keep the bounds. `bounds_of` reads them.
    """

    # (3, *shape): the values as they were made, and each one's lower and upper bound.
    record: np.ndarray | None = None

    def __array_finalize__(self, source: Any) -> None:
        super().__array_finalize__(source)
        self.record = getattr(source, "record", None)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if isinstance(part, CensoredArray):
            record, part.record = self.record, None
            if record is not None and record.shape[1:] == self.shape:
                part.record = np.stack([each[index] for each in record])
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.view(np.ma.MaskedArray), self.record)

    def copy(self, *arguments: Any, **options: Any) -> "CensoredArray":
        return _restore(super().copy(*arguments, **options), self.record)


def _restore(masked: np.ma.MaskedArray, record: np.ndarray | None) -> CensoredArray:
    result = masked.view(CensoredArray)
    result.record = record
    return result


def with_bounds(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """The outcomes as the plainest array that holds these bounds; infinite ones mean missing."""
    if not (lower <= upper).all():
        raise DataError(
            f"Row {np.argwhere(~(lower <= upper))[0, 0]} cannot be scored: its bounds are NaN or "
            "reversed, or it is censored on both sides. Check that row, or leave it out."
        )
    is_exact = lower == upper
    masked = np.ma.MaskedArray(values, ~is_exact)
    if (is_exact | (np.isinf(lower) & np.isinf(upper))).all():
        return values if is_exact.all() else masked
    return _restore(masked, np.stack([values, lower, upper], dtype=float))


def bounds_of(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Floats shaped like `y`: equal where it is exact, and infinite where it is missing.

    A censored outcome lies in (lower, upper].
    """
    values, masked = np.asarray(np.ma.getdata(y), float), np.ma.getmaskarray(y)
    lower, upper = np.where(masked, -np.inf, values), np.where(masked, np.inf, values)
    if not isinstance(y, CensoredArray):
        return lower, upper
    if y.record is None or not (
        y.record.shape[1:] == y.shape and np.allclose(y.record[0], values, 1e-6, 0, equal_nan=True)
    ):
        raise DataError(
            "y has censored rows, whose bounds were lost when it was changed. Pass the result of "
            "posterior.observed(data) as it is, or indexed."
        )
    censored = masked & (y.record[1] < y.record[2])
    return np.where(censored, y.record[1], lower), np.where(censored, y.record[2], upper)


def is_missing(y: Any) -> np.ndarray:
    """Where nothing is known of `y`."""
    if not isinstance(y, CensoredArray):
        return np.ma.getmaskarray(y)
    lower, upper = bounds_of(y)
    return np.isneginf(lower) & np.isposinf(upper)


def is_censored(y: Any) -> np.ndarray:
    """Where `y` is masked, yet something is known of it."""
    return np.ma.getmaskarray(y) & ~is_missing(y)
