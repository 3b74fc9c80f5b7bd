"""Jackknife+-after-bootstrap: leave-one-out regions from the members of one bootstrap fit."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from bayesuq._conformal.bands import tidy
from bayesuq._conformal.in_sample import InSampleConformal, training_outcomes
from bayesuq._conformal.scores import worst
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._fitted.posterior import Posterior
from bayesuq._predictive.predictive import Predictive, mixture_of
from bayesuq._predictive.regions import LabelSets, Region, as_outcomes, pick

_PAIRS = 2**22


class JackknifePlus(InSampleConformal):
    """Regions from a bootstrap fit's out-of-bag errors. Made by `jackknife_plus`.

    Examples:
        >>> jackknife = bq.jackknife_plus(bq.fit(model, train, bq.Bootstrap(num_members=50)))
        >>> jackknife.region({"x": [0.0]}, level=0.9).contains([1.0])
        array([ True])
    """

    _kind = "jackknife_plus"

    @cached_property
    def _left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Weights, (rows, members), on the members that missed each row, and its score by them."""
        predictive, y = self._on_training_rows()
        values, missing = as_outcomes(y, y.shape)
        missed = self._posterior.info["row_counts"].T == 0
        shares = missed / missed.sum(axis=1, keepdims=True).clip(1)
        parts = [np.einsum("rm,mr...->r...", shares[rows], m) for m, rows in _members(predictive)]
        estimates = np.concatenate(parts)
        if predictive.kind == "categorical":
            scores = -pick(estimates, values.astype(int))
        else:
            scores = abs(values - estimates)
        scores = worst(scores, missing)
        usable = missed.any(axis=1) & (scores > -np.inf)
        return shares[usable], scores[usable]

    def _count_rows(self) -> int:
        return len(self._left_out[1])

    def _region_at(self, predictive: Predictive, rank: int) -> Region:
        shares, scores = self._left_out
        step = max(1, _PAIRS // len(scores))

        def ranked(members: np.ndarray) -> np.ndarray:
            """The prediction without row i, plus row i's score: the one of this rank over i."""
            flat = members.reshape(len(members), -1).T
            sums = (flat[at : at + step] @ shares.T + scores for at in range(0, len(flat), step))
            found = [np.partition(part, rank - 1, axis=1)[:, rank - 1] for part in sums]
            return np.concatenate(found).reshape(members.shape[1:])

        if predictive.kind == "categorical":
            margins = np.concatenate([ranked(probs) for probs, _ in _members(predictive)])
            return LabelSets(margins >= -1e-12)
        ends = [(-ranked(-means), ranked(means)) for means, _ in _members(predictive)]
        return tidy(predictive, *np.concatenate(ends, axis=1))


def _members(predictive: Predictive) -> Iterator[tuple[np.ndarray, slice]]:
    """Each member's means, or class probabilities, on each chunk of rows."""
    for mixture, rows in mixture_of(predictive).chunks():
        if predictive.kind == "categorical":
            yield mixture.draw_probs().mean(axis=1), rows
        elif np.isfinite(means := mixture.means().mean(axis=1)).all():
            yield means, rows
        else:
            raise UnsupportedModelError(
                "jackknife_plus needs the likelihood to have a finite mean. Use bq.conformalize "
                "with held-out rows."
            )


def jackknife_plus(posterior: Posterior) -> JackknifePlus:
    """Conformal regions from a `bootstrap` fit, with no held-out rows (Kim, Xu and Barber 2020).

    Each training row is scored by the members whose resamples missed it. Coverage is usually close
    to `level`; the proven bound is `2 * level - 1`.

    Raises:
        DataError: The fit did not resample its rows.

    Examples:
        >>> bagged = bq.fit(model, train, bq.Bootstrap(num_members=50))
        >>> region = bq.jackknife_plus(bagged).region(test, level=0.8)
        >>> print(region.contains(test["y"]).mean().round(1))
        0.8
    """
    predictor = JackknifePlus(posterior)
    if "row_counts" not in posterior.info:
        raise DataError(
            f"jackknife_plus needs members that each missed some rows, and this {posterior.method} "
            "fit has none. Fit with 'bootstrap', without Bayesian weights."
        )
    training_outcomes(posterior, "jackknife_plus")
    return predictor
