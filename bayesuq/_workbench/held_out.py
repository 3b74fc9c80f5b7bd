"""Test and calibration rows, read so that every mistake in them shows before the first fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._conformal.overlap import Fingerprints, fingerprints, overlap, training_data
from bayesuq._conformal.recalibration import (
    Recalibrated,
    posterior_of,
    recalibration_rows,
    shared_with_recalibration,
)
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._families.censoring import is_censored
from bayesuq._fitted.posterior import predict_new
from bayesuq._model.arguments import is_frame, parameters, select
from bayesuq._model.bound import BoundModel
from bayesuq._posterior.call_cache import observed_once, query_once
from bayesuq._predictive.outside import required
from bayesuq._predictive.predictive import Predictive, as_predictive
from bayesuq._queries.matching import target_arguments
from bayesuq._queries.new_data import future_of
from bayesuq._queries.sampled_times import time_argument
from bayesuq._workbench.candidates import is_outside
from bayesuq._workbench.comparison import Fitted
from bayesuq._workbench.scores import has_censored_rows, scored_rows

_NEEDED_FOR_NUMBERS = (("log_prob", "The NLL"), ("quantile", "Coverage"), ("sample", "The CRPS"))


@dataclass
class HeldOut:
    """The rows to score on.

    Attributes:
        names: Every test set's name; a lone or absent one is named "".
        tests: Data and outcomes by name, for the sets that the model can predict.
        unlabelled: Data by name, for the later sets that have no target.
        calibration: The calibration data, if any.
        num_calibration: How many of its rows have an outcome.
        is_series: Whether each test set is the rows that follow the training rows, in order.
        notes: Why a set or some of its rows are not scored.
    """

    names: list[str]
    tests: dict[str, tuple[Any, np.ndarray]] = field(default_factory=dict)
    unlabelled: dict[str, Any] = field(default_factory=dict)
    calibration: Any = None
    num_calibration: int = 0
    is_series: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def test_sizes(self) -> dict[str, int]:
        return {name: int(scored_rows(y).sum()) for name, (_, y) in self.tests.items()}

    def predict(self, fitted: Any, test: str) -> Predictive:
        if not self.is_series:
            data = self.unlabelled[test] if test in self.unlabelled else self.tests[test][0]
            return as_predictive(predict_new(fitted, data))
        if isinstance(fitted, Recalibrated) or is_outside(fitted):
            raise UnsupportedModelError("A recalibrated fit or another library's cannot forecast.")
        return fitted.forecast(self.tests[test][0])

    def check(self, label: str, fitted: Fitted) -> None:
        """Refuse a fit made beforehand that these rows cannot score."""
        for data, y in self.tests.values():
            _require_same_outcomes(label, fitted, data, y)
        if is_outside(fitted):
            for data, y in self.tests.values():
                _require_scorable(label, posterior_of(fitted).predict(data), y)
        if (
            isinstance(fitted, Recalibrated)
            and self.calibration is not None
            and shared_with_recalibration(fitted, self.calibration).certain
        ):
            raise DataError(
                f"{label!r} was recalibrated on calibration_data, which voids the conformal "
                "guarantee. Split the held-out rows in two, a part for each step."
            )

    def reuse_notes(self, fitted: Fitted, test: str) -> list[str]:
        """Notes on rows that serve twice for a fit, and so flatter it."""
        if is_outside(fitted):
            return []
        posterior = posterior_of(fitted)
        training = fingerprints(posterior, training_data(posterior))
        uses: dict[str, Fingerprints] = {"training": training}
        if isinstance(fitted, Recalibrated):
            uses["recalibration"] = recalibration_rows(fitted)
        if self.calibration is not None:
            uses["calibration"] = fingerprints(posterior, self.calibration)
        uses[f"test ({test})" if test else "test"] = fingerprints(posterior, self.tests[test][0])
        return [
            f"{shared:,} {later} rows equal {earlier} rows. If they are the same rows, the "
            "scores and coverage here do not hold for new ones."
            for earlier, later in combinations(uses, 2)
            if (shared := overlap(uses[earlier], uses[later]).rows)
        ]


def read_held_out(bound: BoundModel, test: Any, calibration_data: Any, level: float) -> HeldOut:
    """Validate the test and calibration rows against the model."""
    if test is None:
        if calibration_data is not None:
            raise DataError("calibration_data needs test rows to measure coverage on. Pass test.")
        return HeldOut([""])
    sets = _named_sets(bound, test)
    held_out = HeldOut(list(sets), is_series=is_series(bound))
    if held_out.is_series and calibration_data is not None:
        held_out.notes.append(
            "Only parameters are compared. A series is scored on the rows that follow its training "
            "rows, and split conformal does not hold there. Leave out the calibration rows."
        )
        return held_out
    for name, data in sets.items():
        where = f"test set {name!r}" if name else "test"
        try:
            if held_out.tests and not held_out.is_series and _lacks_target(bound, data, where):
                held_out.unlabelled[name] = data
                held_out.notes.append(
                    f"Test set {name!r} has no target, so it has only the AUROCs."
                )
                continue
            y = _outcomes(bound, data, where)
        except UnsupportedModelError as error:
            what = f"Test set {name!r} is not scored" if name else "Only parameters are compared"
            held_out.notes.append(f"{what}. {error}")
            continue
        held_out.tests[name] = data, y
        if masked := int((~scored_rows(y)).sum()):
            held_out.notes.append(
                f"{masked:,} of the {len(y):,} rows in {where} are masked, and are left out of the "
                "scores, as missing at random."
            )
        if has_censored_rows(y):
            held_out.notes.append(
                f"Some rows in {where} are censored. NLL and the calibration test score them by "
                "their likelihood. RMSE, CRPS and coverage need the true values, so there are none."
            )
    if held_out.is_series and held_out.tests:
        held_out.notes.append(
            "The model is a series, so the test rows are forecast as those that follow the "
            "training rows. They are one path, so scores have no standard errors; bq.backtest "
            "gives those."
        )
    if calibration_data is not None and held_out.tests:
        if any(calibration_data is data for data in sets.values()):
            raise DataError(
                "calibration_data is the test data itself, which would always seem covered. "
                "Split the held-out rows in two."
            )
        y = _outcomes(bound, calibration_data, "calibration_data")
        held_out.calibration = calibration_data
        count = held_out.num_calibration = int(scored_rows(y).sum())
        if count < level * (count + 1):
            held_out.notes.append(
                f"{count} calibration rows are too few for level {level:g}, so every conformal "
                "region holds everything. Add rows, or lower the level."
            )
    return held_out


def is_series(bound: BoundModel) -> bool:
    """Whether the order of the rows matters, so that only those which follow can be predicted."""
    return rows_of(bound).kind == "series" and not bound.derived(time_argument)


def _named_sets(bound: BoundModel, test: Any) -> dict[str, Any]:
    """A mapping of whole data sets names them, unless its keys are the model's own arguments."""
    if not (
        isinstance(test, Mapping)
        and test
        and all(isinstance(data, Mapping) or is_frame(data) for data in test.values())
        and not set(test) <= set(parameters(bound.source.function))
    ):
        return {"": test}
    if not all(isinstance(name, str) and name for name in test):
        raise DataError(f"The names of test sets must be text that is not empty; got {list(test)}.")
    return dict(test)


def _lacks_target(bound: BoundModel, data: Any, where: str) -> bool:
    try:
        given, _ = select(bound.source.function, data)
        query_once(bound, data, "new")
    except DataError as error:
        raise DataError(f"In {where}: {error}") from error
    holders = {name.partition(".")[0].partition("[")[0] for name in target_arguments(bound)}
    return all(given.get(name) is None for name in holders)


def _require_scorable(label: str, found: Any, y: np.ndarray) -> None:
    """Another library's predictions must give all that the columns need."""
    try:
        predictive = as_predictive(found)
        is_labels = predictive.kind == "categorical"
        for name, purpose in () if is_labels else _NEEDED_FOR_NUMBERS:
            required(found, name, purpose)
        shape = predictive.probs.shape[:-1] if is_labels else predictive.mean.shape
        if shape != y.shape:
            raise DataError(f"It predicts shape {shape}, where the outcomes have {y.shape}.")
    except DataError as error:
        raise DataError(f"{label!r} cannot be scored. {error}") from error


def _outcomes(bound: BoundModel, data: Any, where: str) -> np.ndarray:
    try:
        _ = future_of(bound, data) if is_series(bound) else query_once(bound, data, "new")
        y = observed_once(bound, data)
    except DataError as error:
        raise DataError(f"In {where}: {error}") from error
    if not scored_rows(y).any():
        raise DataError(f"In {where}: every row is masked, so there is nothing to score.")
    return y


def _require_same_outcomes(label: str, fitted: Fitted, data: Any, y: np.ndarray) -> None:
    try:
        seen = fitted.observed(data)
    except UnsupportedModelError:
        # Its prediction will be refused too, with a note.
        return
    if seen.shape == y.shape and (is_censored(seen) & ~np.ma.getmaskarray(y)).any():
        raise DataError(
            f"Rows that the fit {label!r} knows to be censored are exact to the model, so they "
            "would be scored at their bounds. Pass compare the model that censors them."
        )
    if seen.shape != y.shape or not np.ma.allclose(seen, y, rtol=1e-4):
        raise DataError(
            f"The fit {label!r} observes another target than the model does (another site, or "
            "another scale), so their scores cannot be compared. Compare it in a call of its own."
        )
