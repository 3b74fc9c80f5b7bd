"""Each row's log density under a fit that did not see it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class HeldOutScores:
    """How well a model predicts rows left out of its fit. Made by `loo` and `cross_validate`.

    Attributes:
        pointwise: (rows,) each training row's log predictive density, in nats and unweighted. It
            is a NumPy masked array if the model masks some rows.
        reliable: (rows,) whether each of those can be trusted.
        observed: (rows, ...) the values that were scored, as the site sees them: log y for
            `obs=jnp.log(y)`. Scores can be compared only if these are the same.
        target: The name of the site that was scored.
        is_discrete: Whether the scores are log probabilities, not log densities.
        scheme: How rows were left out, such as `"leave-one-out"`.
        notes: Sentences on how the scores were found, and what to do about unreliable ones.
        pareto_k: (rows,) the tail shape of each row's importance weights, if there were any.
        groups: (rows,) each row's group, numbered from 0, if whole groups were left out.
        get_posterior: Returns the fit to all the rows, for stacking. It may have to run that fit.

    Examples:
        >>> scores = posterior.loo()
        >>> scores.pointwise.shape, bool(scores.reliable.all())
        ((200,), True)
        >>> print(np.isclose(scores.elpd, scores.pointwise.sum()))
        True
    """

    pointwise: np.ndarray
    reliable: np.ndarray
    observed: np.ndarray
    target: str
    is_discrete: bool
    scheme: str
    notes: tuple[str, ...] = ()
    pareto_k: np.ndarray | None = None
    groups: np.ndarray | None = None
    get_posterior: Callable[[], Any] | None = None

    @property
    def elpd(self) -> float:
        """The expected log predictive density: the sum of `pointwise`. Higher is better."""
        return float(np.ma.compressed(self.pointwise).sum())

    @property
    def se(self) -> float:
        """The standard error of `elpd`, from the spread between rows, or between `groups`."""
        return error_of_sum(self.pointwise, self.groups)

    def __repr__(self) -> str:
        count, doubtful = np.ma.count(self.pointwise), int(np.sum(~self.reliable))
        heading = (
            f"elpd {self.elpd:.1f} ± {self.se:.1f} on {count:,} rows of {self.target!r} "
            f"({self.scheme}); {f'{doubtful:,} unreliable' if doubtful else 'all reliable'}"
        )
        return "\n".join([heading, *(f"- {note}" for note in self.notes)])


def error_of_sum(pointwise: np.ndarray, groups: np.ndarray | None) -> float:
    """The standard error of the sum of (rows,) values, if only different groups are independent."""
    scores = np.ma.compressed(pointwise)
    with np.errstate(invalid="ignore"):
        gaps = scores - scores.mean()
        if groups is not None:
            codes = np.unique(groups[~np.ma.getmaskarray(pointwise)], return_inverse=True)[1]
            gaps = np.bincount(codes, gaps)
        return float(np.sqrt(len(gaps) * gaps.var(ddof=1))) if len(gaps) > 1 else np.nan
