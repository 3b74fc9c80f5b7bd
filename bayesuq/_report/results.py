"""Everything that a comparison found, as plain data that needs no model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bayesuq._report.columns import COLUMNS
from bayesuq._report.presentation import Presentation
from bayesuq.plots._parameters import element_name

if TYPE_CHECKING:
    import pandas as pd

# The per-row values behind each column that is a mean over test rows.
PAIRED = ("nll", "rmse", "crps", "accuracy", "brier")
CURVE_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


class Element(NamedTuple):
    """One scalar parameter: a site, and a position in its values in C order."""

    site: str
    position: int


@dataclass(frozen=True)
class FitRecord:
    """What became of one label.

    Attributes:
        settings: The method with its settings, as text.
        num_draws: 0 if the fit failed.
        worst_mean: The element behind `mean_error`.
        worst_sd: The element behind `sd_ratio`.
        num_compared: How many elements were held against the reference's.
        num_wrong: How many of them are off by more than tolerance and noise.
        same_posterior: Whether it aims at the model's posterior on the training data; `None` if
            that cannot be told.
    """

    settings: str
    num_draws: int = 0
    worst_mean: Element | None = None
    worst_sd: Element | None = None
    num_compared: int = 0
    num_wrong: int = 0
    same_posterior: bool | None = True


@dataclass(frozen=True, eq=False)
class Results:
    """A comparison without its posteriors.

    Attributes:
        table: Indexed by (method, test). A lone or absent test set is named "".
        fits: By label, the reference first.
        rows: Per-row arrays by (label, test), without masked rows.
        reference: Its label.
        level: Of the regions.
        is_network: Whether parameters are weights, which mean nothing one by one.
        shapes: The shape of each latent site.
        notes: What could not be done, or was done differently, and why.
        settings: Seeds, sizes and versions.
        presentation: Names and units. `table` and `rows` are in the model's units.
        estimates: A summary of each row of each estimand, by each method.
    """

    table: pd.DataFrame
    fits: dict[str, FitRecord]
    rows: dict[tuple[str, str], dict[str, np.ndarray]]
    reference: str | None
    level: float
    is_network: bool
    shapes: dict[str, tuple[int, ...]]
    notes: tuple[str, ...]
    settings: dict[str, str]
    presentation: Presentation = field(default_factory=Presentation)
    estimates: tuple[dict[str, Any], ...] = ()

    @property
    def tests(self) -> list[str]:
        return list(dict.fromkeys(self.table.index.get_level_values("test")))

    @property
    def baseline(self) -> str | None:
        """Whom differences are taken from: the reference, or else the first that was scored."""
        return next((label for label, _ in self.rows), None)

    def on(self, test: str) -> pd.DataFrame:
        """One test set's rows of the table, indexed by label, in the target's own units."""
        return self.in_units(self.table).xs(test, level="test")

    def in_units(self, table: pd.DataFrame) -> pd.DataFrame:
        """A copy of scores or their differences, with the target's scaling undone."""
        return in_units(table, self.presentation.target_scale)

    def describes(self, draws: Mapping[str, np.ndarray]) -> bool:
        """Whether a fit has the model's latent sites; one of another model may not."""
        return has_sites(draws, self.shapes)

    def name(self, element: Element) -> str:
        given = self.presentation.parameter_names.get(element.site, ())
        if element.position < len(given):
            return given[element.position]
        index = np.unravel_index(element.position, self.shapes[element.site])
        return element_name(element.site, tuple(map(int, index)))


def in_units(table: pd.DataFrame, scale: float) -> pd.DataFrame:
    """A copy of scores or their differences, for a target `scale` times as large."""
    table = table.copy()
    scaled = tuple(name for name, column in COLUMNS.items() if column.scales)
    for name in table.columns:
        if name in ("nll", "joint_nll"):
            table[name] += np.log(scale)
        elif name.startswith(scaled):
            table[name] *= scale
    return table


def has_sites(draws: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> bool:
    return all(site in draws and draws[site].shape[1:] == shape for site, shape in shapes.items())


def mean_and_error(values: np.ndarray) -> tuple[float, float]:
    """The mean of (rows,) values and its standard error, which one row or infinity makes NaN."""
    with np.errstate(invalid="ignore", over="ignore"):
        error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
        return float(values.mean()), float(error)


def influence(name: str, values: np.ndarray) -> np.ndarray:
    """Per-row values whose mean is the column `name`, and whose spread gives its error.

    RMSE is kept as squared errors; this is its first-order expansion about their mean.
    """
    if name != "rmse" or not 0 < values.mean() < np.inf:
        return values
    root = np.sqrt(values.mean())
    return root + (values - root**2) / (2 * root)


def paired_difference(
    name: str, rows: dict[str, np.ndarray], baseline: dict[str, np.ndarray]
) -> tuple[float, float]:
    """A column's difference from the baseline's, with the standard error from the same rows."""
    with np.errstate(invalid="ignore"):
        return mean_and_error(influence(name, rows[name]) - influence(name, baseline[name]))
