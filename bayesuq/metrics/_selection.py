"""Whether uncertainty ranks rows usefully: for abstaining, and for noticing unfamiliar inputs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bayesuq.metrics import _inputs


@dataclass(frozen=True, eq=False)
class RiskCoverage:
    """The loss that remains when only the most certain rows are answered.

    Attributes:
        coverage: (rows,) the share of rows answered, from 1 / rows to 1.
        risk: (rows,) the mean loss over those rows.
        area: The mean of `risk`, known as AURC. Lower is better.

    Examples:
        >>> curve = bq.metrics.risk_coverage(uncertainty=[0.1, 0.9], losses=[0, 1])
        >>> curve.coverage, curve.risk, curve.area
        (array([0.5, 1. ]), array([0. , 0.5]), 0.25)
    """

    coverage: np.ndarray
    risk: np.ndarray
    area: float


def risk_coverage(uncertainty: ArrayLike, losses: ArrayLike) -> RiskCoverage:
    """Risk against coverage for selective prediction.

    Rows of equal uncertainty share their mean loss, so the rows' order does not matter.

    Args:
        uncertainty: (rows,) higher for rows to abstain on first.
        losses: (rows,) such as squared errors, or whether the label was wrong.

    Examples:
        >>> bq.metrics.risk_coverage(uncertainty=[0.9, 0.1, 0.2, 0.3], losses=[1, 0, 0, 0]).risk
        array([0.  , 0.  , 0.  , 0.25])
    """
    uncertainty, losses = _inputs.aligned(
        uncertainty=uncertainty, losses=losses, infinite=("uncertainty",)
    )
    _, index, counts = np.unique(uncertainty, return_inverse=True, return_counts=True)
    answered = np.arange(1, len(losses) + 1)
    risk = np.repeat(np.bincount(index, losses) / counts, counts).cumsum() / answered
    return RiskCoverage(answered / len(losses), risk, float(risk.mean()))


def ood_auroc(familiar: ArrayLike, unfamiliar: ArrayLike) -> float:
    """The chance that an unfamiliar row is more uncertain than a familiar one; ties count half.

    Args:
        familiar: (rows,) uncertainty on rows like the training data, such as
            `predictive.epistemic_entropy`.
        unfamiliar: (other rows,) the same on out-of-distribution rows.

    Examples:
        >>> bq.metrics.ood_auroc(familiar=[0.1, 0.4], unfamiliar=[0.3, 0.9])
        0.75
    """
    (inside,) = _inputs.aligned(familiar=familiar, infinite=("familiar",))
    (outside,) = _inputs.aligned(unfamiliar=unfamiliar, infinite=("unfamiliar",))
    _inputs.require_same_shape(familiar=np.shape(familiar)[1:], unfamiliar=np.shape(unfamiliar)[1:])
    inside = np.sort(inside)
    beaten = np.searchsorted(inside, outside, "left") + np.searchsorted(inside, outside, "right")
    return float(beaten.mean() / (2 * len(inside)))
