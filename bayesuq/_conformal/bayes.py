"""Full conformal prediction from one posterior, by add-one-in importance sampling."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayesuq._analysis.minibatches import require_rows
from bayesuq._conformal.bands import tidy
from bayesuq._conformal.in_sample import InSampleConformal, training_outcomes
from bayesuq._errors import InferenceError, InferenceWarning, UnsupportedModelError
from bayesuq._fitted.posterior import Posterior, fit_state
from bayesuq._predictive.predictive import Predictive, component_log_probs, mixture_of
from bayesuq._predictive.regions import LabelSets, Outcomes, Region

_LEAST_DRAWS = 400
# Against exact full conformal, an interval's width is within about 5% from here on; below, it
# shrinks to half and less.
_LEAST_EFFECTIVE_DRAWS = 10
_MOST_LIKELIHOODS = 100_000_000
_CANDIDATES = (0.002, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 0.998)
_HALVINGS = 12
_USE_SPLIT = "Use bq.conformalize with held-out rows."

# Maps a candidate outcome per row to how well it conforms (in the region from 0 on), and its ESS.
Judge = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class ConformalBayes(InSampleConformal):
    """Full conformal regions from a posterior. Made by `conformal_bayes`.

    Examples:
        >>> region = bq.conformal_bayes(posterior).region({"x": [0.0]}, level=0.9)
        >>> region.contains([1.0]), region.contains([3.0])
        (array([ True]), array([False]))
    """

    _kind = "conformal_bayes"

    @cached_property
    def _likelihoods(self) -> tuple[np.ndarray, np.ndarray]:
        """The training rows' likelihoods, (draws, rows), over their greatest, and its log."""
        predictive, y = self._on_training_rows()
        logs = component_log_probs(predictive, y)[:, ~np.ma.getmaskarray(y)]
        peaks = logs.max(axis=0)
        if not np.isfinite(peaks).all():
            raise InferenceError(
                "A training row has no finite likelihood in any draw. Check the fit."
            )
        return np.exp(logs - peaks), peaks

    def _count_rows(self) -> int:
        return len(self._likelihoods[1])

    def _judge(self, log_likelihoods: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Add each candidate, given as (draws, rows), to the data; compare predictive densities."""
        training, training_peaks = self._likelihoods
        peaks = log_likelihoods.max(axis=0)
        possible = np.isfinite(peaks)
        weights = np.exp(np.where(possible, log_likelihoods - np.where(possible, peaks, 0), 0))
        squares = (weights**2).sum(axis=0)
        others = np.log((weights.T @ training).clip(1e-300)) + training_peaks
        index = len(training_peaks) - rank
        margin = np.log(squares) + peaks - np.partition(others, index, axis=1)[:, index]
        # A candidate that equals a training row ties with it, whatever the rounding.
        return margin + 1e-10, weights.sum(axis=0) ** 2 / squares

    def _region_at(self, predictive: Predictive, rank: int) -> Region:
        mixture = mixture_of(predictive)
        if mixture.components.rows.has_new_members:
            raise UnsupportedModelError(
                f"conformal_bayes cannot weigh groups that the fit has not seen. {_USE_SPLIT}"
            )
        if predictive.kind == "categorical":
            parts = [self._label_sets(chunk, rank) for chunk, _ in mixture.chunks()]
        else:
            search = partial(self._intervals, rank=rank, discrete=predictive.kind == "count")
            parts = [search(chunk) for chunk, _ in mixture.chunks()]
        found, sizes = (np.concatenate(part) for part in zip(*parts, strict=True))
        if poor := int((sizes < _LEAST_EFFECTIVE_DRAWS).sum()):
            warnings.warn(
                f"In {poor} of {len(sizes)} rows the importance weights have an effective sample "
                f"size under {_LEAST_EFFECTIVE_DRAWS} (least: {sizes.min():.0f}, in row "
                f"{sizes.argmin()}). They cannot rule outcomes out there, so those intervals have "
                "an infinite end, or those sets keep the label. Fit with more draws, or use "
                "bq.conformalize with held-out rows.",
                InferenceWarning,
                3,
            )
        return LabelSets(found) if predictive.kind == "categorical" else tidy(predictive, *found.T)

    def _label_sets(self, mixture: Any, rank: int) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(divide="ignore"):
            logs = np.log(np.concatenate(list(mixture.component_probs())))
        judged = [self._judge(logs[..., label], rank) for label in range(logs.shape[-1])]
        margins, sizes = (np.stack(part, axis=1) for part in zip(*judged, strict=True))
        # A label that is far outside its set stays there, however rough its weights are.
        sizes = np.where((margins > -np.log(2)) & (margins < 0), sizes, np.inf)
        return (margins >= 0) | (sizes < _LEAST_EFFECTIVE_DRAWS), sizes.min(axis=1)

    def _intervals(self, mixture: Any, rank: int, discrete: bool) -> tuple[np.ndarray, np.ndarray]:
        """The ends, (rows, 2), of the outcomes that conform, and the least ESS at them."""

        def judge(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self._judge(
                mixture.component_log_probs(Outcomes(y, np.zeros(y.shape, bool))), rank
            )

        grid = np.stack([mixture.quantile(q) for q in _CANDIDATES])
        margins = np.stack([judge(y)[0] for y in grid])
        inside = margins >= np.minimum(margins.max(axis=0), 0)
        ends = []
        for side in (-1, 1):
            ordered, rows = grid[::side], np.arange(grid.shape[1])
            last = len(grid) - 1 - inside[::side][::-1].argmax(axis=0)
            start, following = (
                ordered[last, rows],
                ordered[np.minimum(last + 1, len(grid) - 1), rows],
            )
            step = np.where(following == start, side * (grid[-1] - grid[0]) / 4, following - start)
            step = side * np.ceil(abs(step)).clip(1) if discrete else step
            end, size = _edge(judge, start, step, discrete)
            ends.append((np.where(size < _LEAST_EFFECTIVE_DRAWS, side * np.inf, end), size))
        return np.stack([end for end, _ in ends], axis=1), np.minimum(ends[0][1], ends[1][1])


def _edge(
    judge: Judge, inner: np.ndarray, step: np.ndarray, discrete: bool
) -> tuple[np.ndarray, np.ndarray]:
    """From outcomes that conform, step outwards until one does not, then bisect."""
    outer, conforms = inner + step, step != 0
    for _ in range(60):
        conforms &= judge(outer)[0] >= 0
        if not conforms.any():
            break
        step = step * np.where(conforms, 2, 1)
        inner, outer = np.where(conforms, outer, inner), np.where(conforms, outer + step, outer)
    for _ in range(int(np.ceil(np.log2(abs(step).max()))) if discrete else _HALVINGS):
        middle = np.floor((inner + outer) / 2) if discrete else (inner + outer) / 2
        inside = judge(middle)[0] >= 0
        inner, outer = np.where(inside, middle, inner), np.where(inside, outer, middle)
    # The outer end errs on the side of coverage.
    end = np.where(conforms, np.copysign(np.inf, step), inner if discrete else outer)
    return end, judge(inner)[1]


def conformal_bayes(posterior: Posterior) -> ConformalBayes:
    """Conformal regions with no held-out rows (Fong and Holmes 2021).

    A candidate outcome is added to the data by reweighting the draws, and is kept unless its
    predictive density is then among the lowest. The model may be wrong, but the draws must follow
    its posterior, and the rows must be exchangeable. An interval spans all the outcomes kept.

    Raises:
        InferenceError: The fit has fewer than 400 distinct draws, or its verdict is `"bad"`.
        UnsupportedModelError: The model or its weights treat rows unequally, or it is too large.

    Warns:
        InferenceWarning: The fit's verdict is `"unchecked"`; later, from `region`, the weights
            are too uneven to find an interval's end, which is then infinite.

    Examples:
        >>> region = bq.conformal_bayes(posterior).region(test, level=0.8)
        >>> print(region.contains(test["y"]).mean().round(1))
        0.8
    """
    predictor = ConformalBayes(posterior)
    bound = fit_state(posterior).require_model()
    require_rows(bound, "conformal_bayes")
    draws = len(np.unique(fit_state(posterior).draws.positions, axis=0))
    if draws < _LEAST_DRAWS:
        raise InferenceError(
            f"conformal_bayes reweights draws, so it needs at least {_LEAST_DRAWS} distinct ones; "
            f"this fit has {draws}. Fit with more draws, or use bq.conformalize with held-out rows."
        )
    size = len(fit_state(posterior).draws.positions) * (bound.num_rows or 0)
    obstacles = {
        "rows with weights": bound.source.weights is not None,
        "several observed sites per row": len(bound.structure.row_sites) > 1,
        "a vector target": len(bound.structure.sites[bound.target].shape) > 1,
        f"more than {_MOST_LIKELIHOODS:,} draws times rows": size > _MOST_LIKELIHOODS,
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            raise UnsupportedModelError(f"conformal_bayes cannot handle {obstacle}. {_USE_SPLIT}")
    training_outcomes(posterior, "conformal_bayes")
    verdict = posterior.diagnostics.verdict
    message = (
        "conformal_bayes guarantees coverage only if the draws follow the posterior, and this "
        f"fit's verdict is {verdict!r}. Use a fit whose verdict is 'ok', or bq.conformalize with "
        "held-out rows."
    )
    if verdict == "bad":
        raise InferenceError(" ".join([message, *posterior.diagnostics.reasons]))
    if verdict != "ok":
        warnings.warn(message, InferenceWarning, 2)
    return predictor
