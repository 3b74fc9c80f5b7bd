"""Scores that are no mean over single test rows: of rankings, of groups and of batches."""

from typing import Any

import numpy as np
from scipy import special, stats

from bayesuq import metrics
from bayesuq._conformal.columns import look_up, read_groups
from bayesuq._errors import DataError
from bayesuq._predictive.mixture import DrawMixture
from bayesuq._predictive.predictive import Predictive, component_log_probs, mixture_of, on_rows
from bayesuq._report.results import mean_and_error
from bayesuq._seeds import derive_key, generator
from bayesuq._workbench.held_out import HeldOut
from bayesuq._workbench.scores import MANY_ROWS, Scores, per_row

_BATCH = 10
_BATCHES_AT_ONCE = 50
_LEAST_GROUP = 10
_NUM_BINS = 5


def area_under_risk(scores: Scores, predictive: Predictive) -> dict[str, float]:
    """The AURC: of wrong labels by the top probability, or of absolute errors by the sd."""
    if "probs" in scores.rows:
        doubts, losses = -per_row(scores.rows["probs"].max(axis=-1)), 1 - scores.rows["accuracy"]
    elif "rmse" in scores.rows:
        try:
            doubts, losses = per_row(scores.kept(predictive.std)), np.sqrt(scores.rows["rmse"])
        except DataError:  # Another library's predictive need not have one.
            return {}
    else:
        return {}
    if np.isnan(doubts).any() or not np.isfinite(losses).all():
        return {}
    # A row counts by its own loss, and by pushing more doubtful rows to where they weigh less.
    _, index, counts = np.unique(doubts, return_inverse=True, return_counts=True)
    harmonic = np.cumsum(1 / np.arange(len(losses), 0, -1))[::-1]
    weights = np.add.reduceat(harmonic, counts.cumsum() - counts) / counts
    pushed = np.bincount(index, losses) / counts.cumsum()
    error = mean_and_error(losses * weights[index] - np.cumsum(pushed[::-1])[::-1][index])[1]
    return {"aurc": metrics.risk_coverage(doubts, losses).area, "aurc_se": error}


def read_test_groups(held_out: HeldOut, column: str | None) -> dict[str, np.ndarray]:
    """For each test set, (rows,) codes of the groups that `column` holds."""
    if column is None:
        return {}
    if not isinstance(column, str):
        raise DataError(
            f"groups must name a column of the test data; got a {type(column).__name__}."
        )
    if missing := [name for name, (data, _) in held_out.tests.items() if column not in data]:
        raise DataError(f"groups={column!r} names no column of {missing[0] or 'test'!r}. Add it.")
    return {
        name: read_groups(look_up("groups", column, data), len(y))[0]
        for name, (data, y) in held_out.tests.items()
    }


def worst_group_coverage(
    scores: Scores, predictive: Predictive, groups: np.ndarray | None, level: float
) -> dict[str, float]:
    """Each kind of region's lowest coverage in any group, and its mean if all had `level`.

    Without `groups`, they are the true classes, or else fifths of the rows by predicted mean.
    """
    prefixes = [p for p in ("", "conformal_", "conformal_bayes_") if f"{p}coverage" in scores.rows]
    if not prefixes:
        return {}
    if groups is not None:
        groups = groups[scores.keep]
    elif "labels" in scores.rows and scores.rows["labels"].shape[1] == 1:
        groups = scores.rows["labels"][:, 0]
    else:
        means = per_row(scores.kept(predictive.mean))
        groups = _NUM_BINS * np.searchsorted(np.sort(means), means) // len(means)
    _, index, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # Alone, a group of a few rows would be the worst by chance, so those count as one.
    _, index, sizes = np.unique(
        np.where(sizes[index] < _LEAST_GROUP, -1, index), return_inverse=True, return_counts=True
    )
    counted = sizes >= _LEAST_GROUP
    if counted.sum() < 2:
        return {}
    columns = {}
    for prefix in prefixes:
        shares = np.bincount(index, scores.rows[f"{prefix}coverage"]) / sizes
        columns[f"{prefix}worst_group_coverage"] = float(shares[counted].min())
        columns[f"{prefix}worst_group_coverage_floor"] = _mean_of_least(sizes[counted], level)
    return columns


def _mean_of_least(sizes: np.ndarray, level: float) -> float:
    """Of binomial shares, as the integral of the chance that all of them exceed a value."""
    grid = (np.arange(2000) + 0.5) / 2000
    distinct, repeats = np.unique(sizes, return_counts=True)
    above = stats.binom.sf(np.floor(np.outer(grid, distinct)), distinct, level)
    return float((above**repeats).prod(axis=1).mean())


def joint_log_loss(scores: Scores, predictive: Predictive, y: Any) -> dict[str, float]:
    """Minus the log density of random batches of rows together, per row (Osband et al. 2022).

    The batches are the same for every method. Rows must be independent given a draw, which
    they are not in a new group or a Gaussian process; and recalibration treats each row alone.
    """
    mixture = mixture_of(predictive)
    if not isinstance(mixture, DrawMixture) or mixture.factor != 1:
        return {}
    query = mixture.components.rows
    if query.has_new_members or query.has_paths or scores.keep.sum() < 2 * _BATCH:
        return {}
    rows = generator(derive_key(0, "batches")).permutation(np.flatnonzero(scores.keep))[:MANY_ROWS]
    rows, losses = rows[: len(rows) // _BATCH * _BATCH], []
    for start in range(0, len(rows), _BATCH * _BATCHES_AT_ONCE):
        part = rows[start : start + _BATCH * _BATCHES_AT_ONCE]
        terms = component_log_probs(on_rows(predictive, part), y[part])
        # Each row has latents of its own, so those are averaged over before rows are joined.
        terms = _log_mean(terms.reshape(mixture.num_draws, -1, len(part)), axis=1)
        losses.append(-_log_mean(terms.reshape(len(terms), -1, _BATCH).sum(axis=-1), axis=0))
    mean, error = mean_and_error(np.concatenate(losses) / _BATCH)
    return {"joint_nll": mean, "joint_nll_se": error}


def _log_mean(logs: np.ndarray, axis: int) -> np.ndarray:
    return special.logsumexp(logs, axis=axis) - np.log(logs.shape[axis])
