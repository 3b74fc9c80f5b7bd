"""A series fitted up to an origin, and forecast from there."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.minibatches import row_coupling, weighing_only
from bayesuq._analysis.trials import trial_positions, unchanged
from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._methods.base import Method, prepared
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Source
from bayesuq._posterior.fitting import fit_bound
from bayesuq._posterior.predicting import predictive_for
from bayesuq._predictive.predictive import Predictive
from bayesuq._queries.new_data import future_of
from bayesuq._queries.outcomes import observed
from bayesuq._queries.paths import Feedback
from bayesuq._queries.query import Query, Whole
from bayesuq._seeds import derive_key
from bayesuq._workbench.folds import bind_rows, on_rows, require_fixed_units


@dataclass(frozen=True, eq=False)
class Forecaster:
    """An origin is the number of rows that are known. `y` ends where the series does.

    Attributes:
        source: As the user gave it.
        whole: The model on the whole series.
        window: How many rows before an origin are fitted; `None` for all.
    """

    source: Source
    whole: BoundModel
    y: np.ndarray
    method: Method
    start: int
    horizon: int
    window: int | None
    seed: int

    def outcomes(self, origin: int) -> np.ndarray:
        first = origin - rows_of(self.whole).size + len(self.y)
        return self.y[first : first + self.horizon]

    def forecast(self, origin: int) -> tuple[Predictive, Diagnostics]:
        first = origin - (self.window or origin)
        if shared := self.whole.derived(_shared_forecast, self):
            bound, query = shared[0], self._moved(*shared, origin)
            fitted = _between(self.whole, first, origin)
        else:
            has_clock = first and _has_clock(self.whole)
            known = np.arange(0 if has_clock else first, origin)
            fitted = bound = prepared(self.method, bind_rows(self.source, self.whole, known))
            fitted, query = _between(bound, first, origin) if has_clock else bound, None
            require_fixed_units(observed(bound, self.future(origin)), self.outcomes(origin))
        label = f"{self.method.name} {origin}"
        key = derive_key(self.seed, label)
        fit = fit_bound(fitted, self.method, key, seed=self.seed, label=label, progress=False)
        query = query or future_of(bound, self.future(origin), None, fit.draws.positions)
        return predictive_for(fit, bound, query, key), fit.diagnostics

    def future(self, origin: int) -> dict[str, Any]:
        arguments = rows_of(self.whole).arguments
        return on_rows(self.source, arguments, np.arange(origin, origin + self.horizon))

    def _moved(self, last: BoundModel, query: Query, origin: int) -> Query:
        """The last origin's query, moved back to this origin, for the same program."""
        if not isinstance(query.windows, Whole):
            return future_of(last, self.future(origin))
        (window, wanted), back = query.windows, rows_of(last).size - origin
        if isinstance(window.conditional, Feedback):
            window = replace(
                window, conditional=replace(window.conditional, num_after=np.int64(back))
            )
        return replace(query, windows=Whole(window, wanted - back))


def _has_clock(whole: BoundModel) -> bool:
    """Whether a row may depend on how many came before it, as with `arange(len(y)) % 7`."""
    reads = rows_of(whole).reads
    return "position" in reads or ("opaque" in reads and row_coupling(whole) is not None)


def _shared_forecast(whole: BoundModel, forecaster: Forecaster) -> tuple[BoundModel, Query] | None:
    """The model up to the last origin and its query, if those can serve every origin.

    That needs a density in which rows of weight 0 are as good as absent, even from statistics.
    """
    rows, source = rows_of(whole), forecaster.source
    is_weighable = whole.structure.row_sites or whole.dtype == np.float64
    if (
        (forecaster.window and not _has_clock(whole))
        or prepared(forecaster.method, whole) is not whole
        or rows.latents
        or rows.is_rearranged
        or whole.structure.discrete
        or (np.ma.is_masked(forecaster.y) and rows.kind == "series")
        or rows.reads & {"opaque", "process"}
        or not (is_weighable and whole.structure.sites[rows.target].batch_shape)
    ):
        return None
    for origin in (forecaster.start, rows.size - forecaster.horizon):
        bound, weighted = bind_rows(source, whole, np.arange(origin)), _between(whole, 0, origin)
        if bound.layout != whole.layout or not all(
            unchanged(
                bound,
                weighted.value_and_grad(point)[0],
                bound.value_and_grad(point)[0],
                tolerance=1e-10 if whole.dtype == np.float64 else 1e-4,
            )
            for point in trial_positions(bound)
        ):
            return None
    return bound, future_of(bound, forecaster.future(origin))


def _between(bound: BoundModel, first: int, origin: int) -> BoundModel:
    """With a weight of 0 on the rows before `first`, or their lags, and from the origin on."""
    rows, structure = rows_of(bound), bound.structure
    facts = structure.sites[rows.target]
    if structure.discrete or rows.is_rearranged or facts.batch_shape[:1] != facts.shape[:1]:
        claim = "the model counts its rows from the first, and they cannot be left out one by one"
        finding = Finding(
            "backtest", claim, remedy="Pass the times as an argument, or drop window="
        )
        raise finding.refusal("Cannot fit a window, since")
    steps = np.arange(facts.shape[0])
    kept = (steps >= first) & (steps < facts.shape[0] - rows.size + origin)
    return weighing_only(bound, structure.row_sites or (rows.target,), kept)
