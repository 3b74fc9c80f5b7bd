"""Evidence in the order of calibration scores that the rows are not exchangeable."""

import warnings

import numpy as np

from bayesuq._errors import InferenceWarning

# In standard errors: exchangeable rows set off one of the two tests about once in 700 times.
_LIMIT = 3.3
# A weaker correlation costs little coverage, however many rows show it.
_LEAST_CORRELATION = 0.1


def warn_of_drift(scores: np.ndarray, cells: np.ndarray, classes: np.ndarray | None) -> None:
    """Test the ranks of scores (rows,), within their cells, for a trend and for autocorrelation."""
    if classes is not None:
        labels, codes = np.unique(np.asarray(classes), return_inverse=True)
        # Many data sets list their rows class by class, and that order is no time.
        if np.count_nonzero(np.diff(codes)) == len(labels) - 1:
            cells = cells * len(labels) + codes
    order = np.unique(scores, return_inverse=True)[1] + cells * len(scores)
    ranks = (_midranks(order) - _midranks(cells)) / np.bincount(cells)[cells]
    if not ranks.any():
        return
    times = np.arange(len(ranks)) - (len(ranks) - 1) / 2
    trend = ranks @ times / np.sqrt((ranks @ ranks) * (times @ times))
    lagged = ranks[1:] @ ranks[:-1] / (ranks @ ranks)
    if max(abs(trend), lagged) < max(_LIMIT / np.sqrt(len(ranks)), _LEAST_CORRELATION):
        return
    found = (
        f"trend in row order (rank correlation {trend:.2f})"
        if abs(trend) > lagged
        else f"are autocorrelated in row order ({lagged:.2f} from one row to the next)"
    )
    warnings.warn(
        f"The calibration scores {found}. If that order is time, new rows are not exchangeable "
        "with these and coverage may be far off: use bq.OnlineConformal. If the rows were merely "
        "sorted, shuffle them.",
        InferenceWarning,
        3,
    )


def _midranks(values: np.ndarray) -> np.ndarray:
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[index]
