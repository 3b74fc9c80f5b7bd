"""Plots in one colour-blind-safe style, with a fixed colour for each method's name.

Each function draws on `ax`, or on a new pyplot figure, and returns the axes. Where it takes
`{label: ...}` it draws one series per label. No global Matplotlib setting is changed.
"""

from bayesuq.plots._calibration import coverage, pit, reliability, set_sizes
from bayesuq.plots._cost import error_against_cost
from bayesuq.plots._estimates import calibration, estimate, forest, survival
from bayesuq.plots._parameters import marginals, pairs
from bayesuq.plots._uncertainty import predictive_band, risk_coverage, uncertainty_map

__all__ = [
    "calibration",
    "coverage",
    "error_against_cost",
    "estimate",
    "forest",
    "marginals",
    "pairs",
    "pit",
    "predictive_band",
    "reliability",
    "risk_coverage",
    "set_sizes",
    "survival",
    "uncertainty_map",
]
