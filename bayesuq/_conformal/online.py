"""Conformal regions for a stream of forecasts, whose coverage survives drift."""

from typing import Any

import numpy as np
from scipy.special import ndtri

from bayesuq._conformal.bands import band_of, tidy
from bayesuq._conformal.horizon import Correction, Horizon
from bayesuq._conformal.open_regions import OpenRegions
from bayesuq._conformal.scores import CQR, Absolute, Scaled, worst
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._families.censoring import is_censored
from bayesuq._predictive.outside import checked_kind, checked_probs
from bayesuq._predictive.regions import (
    LabelSets,
    Region,
    as_labels,
    as_outcomes,
    check_level,
    pick,
)


class OnlineConformal:
    """Regions for one forecast after another, corrected by the outcomes as they arrive.

    Row `h` of every predictive is a horizon, with a correction of its own. It follows the centre
    and spread of recent errors at rates that it picks itself, takes the quantile of recent scores,
    and widens or narrows that by its running excess of misses (Gibbs and Candes 2021;
    Angelopoulos, Candes and Tibshirani 2023).

    For any outcomes in the target's support, in any order, at most `(1 - level) * n + 15 + d` of
    the first `n` regions of a horizon that meet their outcomes miss them, where `d` is the most of
    them that waited at once. That bounds the average over time; it says nothing of any one step.
    Printing the tracker gives the coverage of those regions.

    Args:
        level: The share of outcomes to cover.

    Examples:
        >>> predictive = posterior.predict({"x": [0.0]})  # it expects 1, but the level has jumped
        >>> tracker = bq.OnlineConformal(level=0.9)
        >>> for y in np.random.default_rng(0).normal(50, 3, (100, 1)):
        ...     tracker.update(predictive, y)
        >>> tracker.region(predictive).contains([50.0])
        array([ True])
    """

    def __init__(self, level: float = 0.9) -> None:
        check_level(level)
        self._level = float(level)
        self._horizons: list[Horizon] = []
        self._form: tuple[Any, ...] | None = None
        self._open = OpenRegions()

    @property
    def level(self) -> float:
        """The share of outcomes to cover."""
        return self._level

    def region(self, predictive: Any) -> Region:
        """`Intervals` or `LabelSets` for a predictive whose rows are horizons 1, 2, and so on."""
        parts = self._read(predictive)
        corrections = [horizon.correction() for horizon in self._horizons[: len(parts[0])]]
        region = _region(predictive, parts, corrections)
        self._open.add(predictive, parts, region, corrections)
        return region

    def update(self, predictive: Any, y: Any, *, region: Region | None = None) -> None:
        """Learn from the outcomes `y`, (rows, ...), of a predictive. Pass each once; mask the rest.

        An outcome is judged by the oldest open region of that very object, or else of an equal
        forecast. One that has no region teaches the tracker, and counts in no coverage.

        Args:
            predictive: The forecast.
            y: Its outcomes.
            region: The region that they are for. Pass it if one object has several regions open,
                and their outcomes come out of order or never.
        """
        parts = self._read(predictive)
        is_labels, rows = len(parts) == 1, len(parts[0])
        y = np.ma.atleast_1d(y)
        values, masked = (as_labels if is_labels else as_outcomes)(y, parts[0].shape)
        if is_censored(y).any():
            raise UnsupportedModelError(
                "OnlineConformal cannot tell whether a censored outcome was covered. Use "
                "bq.conformalize, which counts such rows conservatively."
            )
        if np.isinf(values).any():
            raise DataError(f"y is infinite in row {np.argwhere(np.isinf(values))[0, 0]}. Mask it.")
        known = np.flatnonzero(~masked.reshape(rows, -1).all(axis=1)).tolist()
        given = self._open.close(predictive, parts, region, known)
        pairs = [given.get(row) or (self._horizons[row].correction(),) * 2 for row in range(rows)]
        oldest, latest = (list(each) for each in zip(*pairs, strict=True))
        missed = ~np.stack([_region(predictive, parts, c).contains(y) for c in (oldest, latest)])
        errors = pick(parts[0], values) if is_labels else (values - parts[0]) / parts[1]
        scores = worst(abs(errors - _each(oldest, "centre")) / _each(oldest, "spread"), masked)
        for row in known:
            horizon = self._horizons[row]
            horizon.remember(scores[row])
            if row in given:
                horizon.judge(missed[:, row])
            if not is_labels:
                horizon.follow(errors[row], ~masked[row], oldest[row].step)

    def __repr__(self) -> str:
        seen = ", ".join(_coverage(horizon) for horizon in self._horizons if horizon.count)
        return f"OnlineConformal(level={self.level}, covered=[{seen}])"

    def _read(self, predictive: Any) -> list[np.ndarray]:
        """Each label's surprise, or a number's centre and rough sd."""
        kind = checked_kind(predictive)
        if kind == "categorical":
            parts = [-np.log(checked_probs(predictive).clip(1e-300, 1))]
            shape, first = parts[0].shape[1:-1], -np.log1p(-self.level)
        else:
            first = ndtri((1 + self.level) / 2)
            score = (
                CQR()
                if hasattr(predictive, "quantile")
                else Scaled()
                if hasattr(predictive, "std")
                else Absolute()
            )
            low, high, unit = band_of(score, predictive, self.level)
            sd = (high - low + (kind == "count")) / (2 * first) if isinstance(score, CQR) else unit
            parts = [(low + high) / 2, np.where(sd > 1e-100, sd, np.ones(low.shape))]
            shape = low.shape[1:]
        if parts[0].ndim == 0:
            raise DataError("A predictive needs an axis of rows, even for one. Use np.atleast_1d.")
        self._form = self._form or (kind, shape)
        if (kind, shape) != self._form:
            raise DataError(
                f"This tracker follows outcomes of kind and shape {self._form}; got {kind, shape}. "
                "Use a tracker for each series."
            )
        while len(self._horizons) < len(parts[0]):
            self._horizons.append(Horizon(self.level, shape, first))
        return parts


def _coverage(horizon: Horizon) -> str:
    oldest, latest = 1 - horizon.misses / horizon.count
    other = f" ({latest:.3f} if each outcome was for its forecast's latest region)"
    return f"{oldest:.3f} of {horizon.count}" + (other if latest != oldest else "")


def _each(corrections: list[Correction], name: str) -> np.ndarray:
    return np.array([getattr(correction, name) for correction in corrections])


def _region(predictive: Any, parts: list[np.ndarray], corrections: list[Correction]) -> Region:
    thresholds = _each(corrections, "threshold").reshape(-1, *(1,) * (parts[0].ndim - 1))
    if len(parts) == 1:
        return LabelSets(parts[0] < thresholds)
    centre = parts[0] + parts[1] * _each(corrections, "centre")
    reach = parts[1] * _each(corrections, "spread") * thresholds
    return tidy(predictive, centre - reach, centre + reach)
