"""Statistics in which real data can differ from replicates, and what each difference means."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class DataSets:
    """Real or replicated outcomes, with each draw's mean and sd: all (draws, rows, coordinates).

    Classes are one-hot coordinates.
    """

    values: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    @cached_property
    def residuals(self) -> np.ndarray:
        return (self.values - self.mean) / self.sd

    @cached_property
    def standard(self) -> np.ndarray:
        return _standardised(self.residuals)

    @cached_property
    def trend(self) -> np.ndarray:
        return _standardised(self.mean)


@dataclass(frozen=True)
class Discrepancy:
    """A statistic, (draws,), and what it says if the data's is too high or, if given, too low."""

    compute: Callable[[DataSets], np.ndarray]
    high: str
    low: str = ""


def _standardised(values: np.ndarray) -> np.ndarray:
    """Over rows. What is constant but for rounding becomes zero."""
    centre, spread = values.mean(axis=1, keepdims=True), values.std(axis=1, keepdims=True)
    return (values - centre) / np.where(spread > 1e-6 * np.abs(centre), spread, np.inf)


def _mean(values: np.ndarray) -> np.ndarray:
    return values.mean(axis=(1, 2))


def _correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Its size, over coordinates; NaN if one side is constant."""
    size = np.sqrt(((first * second).mean(axis=1) ** 2).mean(axis=1))
    return np.where(size > 0, size, np.nan)


def _curvature(outcomes: DataSets) -> np.ndarray:
    trend = outcomes.trend
    bend = trend**2 - (trend**3).mean(axis=1, keepdims=True) * trend
    return _correlation(outcomes.standard, _standardised(bend))


OF_VALUES = {
    "mean": Discrepancy(
        lambda o: _mean(o.values),
        "The data are higher than the model predicts. Check the intercept and its prior.",
        "The data are lower than the model predicts. Check the intercept and its prior.",
    ),
    "spread": Discrepancy(
        lambda o: o.values.std(axis=1).mean(axis=1),
        "The data vary more than the model allows. Let it learn a scale, or widen that prior.",
        "The data vary less than the model expects. Check its scales and their priors.",
    ),
    "minimum": Discrepancy(
        lambda o: o.values.min(axis=(1, 2)),
        "The model gives lower values than any in the data. Try a bounded or skewed likelihood.",
        "The lowest value is too low for the model. Check row {row}, or use heavier tails.",
    ),
    "maximum": Discrepancy(
        lambda o: o.values.max(axis=(1, 2)),
        "The highest value is too high for the model. Check row {row}, or use heavier tails.",
        "The model gives higher values than any in the data. Try a bounded or skewed likelihood.",
    ),
}
OF_ORDER = {
    "curvature": Discrepancy(
        _curvature,
        "The residuals bend with the fitted mean. Add a curved term or an interaction, or change "
        "the link.",
    ),
    "autocorrelation": Discrepancy(
        lambda o: _mean(o.standard[:, 1:] * o.standard[:, :-1]),
        "Neighbouring rows err alike. Unless they are sorted by the target, add a trend, a lag or "
        "a group that they share.",
        "Neighbouring rows err in opposite ways. Add a lag, or the pairing of the rows.",
    ),
}
_OF_NUMBERS = {
    "skew": Discrepancy(
        lambda o: _mean(o.standard**2 * o.standard),
        "The residuals lean to the right. Try a skewed likelihood, or the target's logarithm.",
        "The residuals lean to the left. Try a skewed likelihood.",
    ),
    "unequal_spread": Discrepancy(
        lambda o: _correlation(_standardised(np.abs(o.standard)), o.trend),
        "The residuals' size changes with the fitted mean. Let the noise depend on the inputs.",
    ),
}


def _dispersion(o: DataSets) -> np.ndarray:
    return _mean(o.residuals**2)


BY_KIND = {
    "continuous": {
        **OF_VALUES,
        "dispersion": Discrepancy(
            _dispersion,
            "The residuals are larger than the model's noise. Let it learn the noise.",
            "The residuals are smaller than the model's noise. Let it learn the noise.",
        ),
        "tails": Discrepancy(
            lambda o: _mean(o.standard**2 * np.abs(o.standard)),
            "The residuals have heavier tails than the likelihood. Try dist.StudentT.",
            "The residuals have lighter tails than the likelihood. Look for a missing group.",
        ),
        **_OF_NUMBERS,
        **OF_ORDER,
    },
    "count": {
        **OF_VALUES,
        "dispersion": Discrepancy(
            _dispersion,
            "The counts are overdispersed. Try dist.NegativeBinomial2, or dist.BetaBinomial for "
            "counts out of a total.",
            "The counts are underdispersed. Try a binomial, or a likelihood with a free scale.",
        ),
        "zeros": Discrepancy(
            lambda o: _mean(o.values == 0),
            "There are more zeros than the model gives. Allow for overdispersion, or use "
            "dist.ZeroInflatedDistribution.",
            "There are fewer zeros than the model gives. Check whether zeros can be recorded.",
        ),
        **_OF_NUMBERS,
        **OF_ORDER,
    },
    "categorical": {
        "class_shares": Discrepancy(
            lambda o: np.abs((o.values - o.mean).mean(axis=1)).max(axis=1),
            "A class is more or less common than the model predicts. Give each class an intercept.",
        ),
        "confidence": Discrepancy(
            lambda o: _mean((o.values - o.mean) ** 2),
            "The probabilities are more extreme than the labels bear out. Allow for label noise.",
            "The probabilities are less extreme than the labels bear out. Widen the priors.",
        ),
        **OF_ORDER,
    },
}


def by_group(name: str, groups: np.ndarray, kind: str) -> dict[str, Discrepancy]:
    """Statistics of residuals by `groups`, (rows,) numbers from 0: near 1 if groups are alike."""
    sizes = np.bincount(groups)
    totals = sparse.csr_array((sizes[groups] ** -0.5, (groups, np.arange(len(groups)))))

    def between(standard: np.ndarray) -> np.ndarray:
        return np.array([np.mean((totals @ draw) ** 2) for draw in standard])

    found = {
        f"mean_by_{name}": Discrepancy(
            lambda o: between(o.standard),
            f"The residuals differ by {name}. Give each group an effect.",
        )
    }
    if kind != "categorical":
        found[f"spread_by_{name}"] = Discrepancy(
            lambda o: between(_standardised(np.abs(o.standard))),
            f"The residuals' size differs by {name}. Give each group its own noise.",
        )
    return found
