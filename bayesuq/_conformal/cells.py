"""Calibration rows sorted into cells, each with thresholds of its own."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesuq._conformal.columns import read_groups, read_weights
from bayesuq._conformal.ranks import thresholds, warn_too_few
from bayesuq._errors import DataError, InferenceWarning


@dataclass(frozen=True, eq=False)
class Cells:
    """Where each calibration row belongs.

    Attributes:
        groups: (rows,) indices into `names`; all 0 without groups.
        names: The groups, or None.
        labels: (rows,) each row's class; all 0 unless coverage is by class.
        weights: (rows,) density ratios, or None.
    """

    groups: np.ndarray
    names: list[float | str] | None
    labels: np.ndarray
    weights: np.ndarray | None

    def thresholds(
        self, scores: np.ndarray, level: float, shape: tuple[int, int], groups: Any, weights: Any
    ) -> np.ndarray:
        """(*shape, sides) for new rows by classes, from scores (rows,) or (rows, sides)."""
        if (groups is None) != (self.names is None) or (weights is None) != (self.weights is None):
            odd = "groups" if (groups is None) != (self.names is None) else "weights"
            raise DataError(f"{odd}= must be given to both conformalize and region, or to neither.")
        size, classes = shape
        codes, names = (np.zeros(size, int), [""]) if groups is None else read_groups(groups, size)
        weights = None if weights is None else read_weights(weights, size)
        known = {name: index for index, name in enumerate(self.names or [""])}
        cells = self.groups * classes + self.labels
        scores, order = scores.reshape(len(scores), -1), np.argsort(cells)
        cells = cells[order]
        by_group = np.split(np.argsort(codes), np.cumsum(np.bincount(codes))[:-1])
        found, short, censored = np.empty((*shape, scores.shape[1])), [], False
        for name, rows in zip(names, by_group, strict=True):
            for label in range(classes):
                cell = known.get(name, -1) * classes + label
                members = order[slice(*np.searchsorted(cells, [cell, cell + 1]))]
                pair: tuple[np.ndarray | None, np.ndarray | None] = (None, None)
                if self.weights is not None and weights is not None:
                    pair = (self.weights[members], weights[rows])
                found[rows, label] = threshold = thresholds(scores[members], level, *pair)
                if np.isinf(threshold).any() and np.isposinf(scores[members]).any():
                    censored = True
                elif np.isinf(threshold).any():
                    place = f" in group {name!r}" * bool(self.names)
                    short.append((len(members), place + f" of class {label}" * (classes > 1)))
        if censored:
            share = np.isposinf(scores).any(axis=1).mean()
            warnings.warn(
                f"{share:.0%} of the calibration rows are censored without limit. That is too many "
                f"to bound the true values at level {level}, so intervals have an infinite end. "
                "Lower the level, or use rows that are censored less.",
                InferenceWarning,
                4,
            )
        if short and weights is None:
            rows_there, place = min(short)
            others = f" (and in {len(short) - 1} more cells)" * (len(short) > 1)
            warn_too_few(rows_there, level, f"calibration rows{place}{others}", stacklevel=4)
        elif short:
            warnings.warn(
                f"{np.isinf(found).any(axis=(1, 2)).sum()} rows weigh too much against the "
                f"calibration rows for level {level}, so their regions are infinite or hold every "
                "label. Add calibration rows like them, or lower the level.",
                InferenceWarning,
                4,
            )
        return found
