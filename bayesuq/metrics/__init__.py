"""Scores, calibration tests and distances on plain arrays: NumPy in, NumPy out.

The forecast comes first and the outcome second. Shapes must match exactly, and outcomes that are
masked (`numpy.ma`) are left out.
"""

from bayesuq.metrics._calibration import (
    ReliabilityCurve,
    ece,
    ece_floor,
    mce,
    overconfidence,
    reliability_curve,
)
from bayesuq.metrics._coverage import (
    Coverage,
    coverage,
    coverage_by_group,
    coverage_by_size,
    empty_rate,
)
from bayesuq.metrics._distances import agreement, total_variation, wasserstein
from bayesuq.metrics._scores import accuracy, brier, crps, interval_score, nll, rmse
from bayesuq.metrics._selection import RiskCoverage, ood_auroc, risk_coverage
from bayesuq.metrics._significance import (
    Significance,
    calibration_test,
    pit,
    pit_test,
    randomized_pit,
)

__all__ = [
    "Coverage",
    "ReliabilityCurve",
    "RiskCoverage",
    "Significance",
    "accuracy",
    "agreement",
    "brier",
    "calibration_test",
    "coverage",
    "coverage_by_group",
    "coverage_by_size",
    "crps",
    "ece",
    "ece_floor",
    "empty_rate",
    "interval_score",
    "mce",
    "nll",
    "ood_auroc",
    "overconfidence",
    "pit",
    "pit_test",
    "randomized_pit",
    "reliability_curve",
    "risk_coverage",
    "rmse",
    "total_variation",
    "wasserstein",
]
