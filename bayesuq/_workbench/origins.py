"""A series fitted up to an origin, and forecast from there."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bayesuq._analysis.rows import agree, analysed_rows, trial_positions
from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._methods.base import Method, prepared
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Source
from bayesuq._posterior.discrete_draws import positions_to_predict
from bayesuq._posterior.fit import fit_bound
from bayesuq._predictive.predictive import Predictive, predictive_of
from bayesuq._queries.new_data import observed, read_future_rows
from bayesuq._queries.paths import Continuation
from bayesuq._queries.query import NewRows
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
        first = origin - analysed_rows(self.whole).size + len(self.y)
        return self.y[first : first + self.horizon]

    def forecast(self, origin: int) -> tuple[Predictive, Diagnostics]:
        if shared := self.whole.derived(_shared_forecast, self):
            fitted, (bound, rows) = _up_to(self.whole, origin), shared
            rows = self._moved(bound, rows, origin)
        else:
            known = np.arange(origin - (self.window or origin), origin)
            fitted = bound = prepared(self.method, bind_rows(self.source, self.whole, known))
            rows = read_future_rows(bound, self.future(origin))
            require_fixed_units(observed(bound, self.future(origin)), self.outcomes(origin))
        label = f"{self.method.name} {origin}"
        key = derive_key(self.seed, label)
        fit = fit_bound(fitted, self.method, key, seed=self.seed, label=label, progress=False)
        anchors: Any = {"anchors": fit.draws.anchors, "anchor_index": fit.draws.anchor_index}
        positions = positions_to_predict(fit, bound, rows)
        return predictive_of(bound, rows, positions, key=key, **anchors), fit.diagnostics

    def future(self, origin: int) -> dict[str, Any]:
        rows = analysed_rows(self.whole).rows
        return on_rows(self.source, rows, np.arange(origin, origin + self.horizon))

    def _moved(self, last: BoundModel, rows: NewRows, origin: int) -> NewRows:
        """The last origin's forecast rows, moved back to this origin, for the same program."""
        if not rows.is_joint:
            return read_future_rows(last, self.future(origin))
        back = analysed_rows(last).size - origin
        moved = rows.select(np.arange(self.horizon) - back)
        return replace(moved, present=partial(_with_rows_after, rows.present, back))


def _with_rows_after(present: Any, count: int, *arguments: Any) -> Continuation:
    return replace(present(*arguments), num_after=np.int64(count))


def _shared_forecast(
    whole: BoundModel, forecaster: Forecaster
) -> tuple[BoundModel, NewRows] | None:
    """The model up to the last origin and its forecast rows, if those can serve every origin.

    That needs a density in which rows of weight 0 are as good as absent, even from statistics.
    """
    analysis, source = analysed_rows(whole), forecaster.source
    is_weighable = whole.structure.row_sites or whole.dtype == np.float64
    if (
        forecaster.window
        or prepared(forecaster.method, whole) is not whole
        or analysis.latents
        or whole.structure.discrete
        or analysis.kinds & {"opaque", "process"}
        or not (is_weighable and whole.structure.sites[analysis.target].batch_shape)
    ):
        return None
    for origin in (forecaster.start, analysis.size - forecaster.horizon):
        bound, weighted = bind_rows(source, whole, np.arange(origin)), _up_to(whole, origin)
        if bound.layout != whole.layout or not all(
            agree(bound, weighted.value_and_grad(point)[0], bound.value_and_grad(point)[0])
            for point in trial_positions(bound)
        ):
            return None
    return bound, read_future_rows(bound, forecaster.future(origin))


def _up_to(whole: BoundModel, origin: int) -> BoundModel:
    """The whole series, with a weight of 0 on each row from the origin on."""
    analysis, structure = analysed_rows(whole), whole.structure
    length = structure.sites[analysis.target].shape[0]
    if not structure.row_sites:
        # A site inside `scan` takes weights as well as any, once it has run.
        structure = replace(structure, row_sites=(analysis.target,), num_rows=length)
    weights = np.arange(length) < length - analysis.size + origin
    return replace(whole, structure=structure).with_data({}, weights.astype(float))
