"""The answer to `average`, `contrast` or `slope`."""

from __future__ import annotations

from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesuq import plots
from bayesuq._estimates.summary import Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """Some quantities, each computed from every draw. Made by `average`, `contrast` and `slope`.

    Attributes:
        table: A DataFrame with the columns of `Posterior.summary`. Its index has a level for each
            list in `at`, each column in `by`, and the outcome's `class` or `element` if it has any.
        draws: (draws, rows of the table), in the order of the fit's draws.
        name: What was estimated, in words.
        level: Of the intervals.
        verdict: That of the fit. An estimate is no better than the draws behind it.

    Examples:
        >>> effect = posterior.contrast("x", (0, 1))
        >>> effect.draws.shape, effect.table["mean"].round().tolist()
        ((2000, 1), [2.0])
        >>> ax = classifier.average(at={"x": np.linspace(-2, 2, 9)}).plot()
    """

    table: Summary
    draws: np.ndarray
    name: str
    level: float
    verdict: str

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """A curve and its band, if the estimate runs over three numbers or more; else intervals."""
        return plots.estimate(self, ax=ax)

    def _heading(self) -> str:
        return f"{self.name}, with {100 * self.level:g}% intervals. Fit's verdict: {self.verdict}"

    def _layout(self) -> dict[str, Any]:
        """A lone row is labelled by the name, which the heading has given."""
        return {"max_rows": 40, "index": self.table.index[0] != self.name}

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self.table.as_text().to_string(**self._layout())}"

    def _repr_html_(self) -> str:
        # The classes keep a notebook's MathJax away from dollar signs in users' names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self._heading())}</p>'
            f"{self.table.as_text().to_html(**self._layout())}</div>"
        )
