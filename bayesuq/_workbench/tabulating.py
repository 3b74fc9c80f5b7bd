"""From fits to the rows of a comparison's table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bayesuq import metrics
from bayesuq._conformal.recalibrating import posterior_of
from bayesuq._conformal.split import conformalize
from bayesuq._errors import DataError, InferenceError, UnsupportedModelError
from bayesuq._model.bound import BoundModel
from bayesuq._posterior.posterior import fit_state
from bayesuq._progress import bar
from bayesuq._report.judging import matches_reference
from bayesuq._report.results import FitRecord, Results, has_sites, paired_difference
from bayesuq._seeds import derive_key
from bayesuq._workbench import scoring
from bayesuq._workbench.comparison import Fitted
from bayesuq._workbench.distances import MIN_DRAWS, ParameterYardstick, PredictionYardstick
from bayesuq._workbench.entrants import HeldOut

_ORDER = (
    *("verdict", "matches_reference", "seconds", "mean_error", "sd_ratio", "predictive_w1"),
    *("relative_w1", "agreement", "total_variation", "nll", "nll_diff", "rmse", "crps"),
    *("accuracy", "brier", "ece", "overconfidence", "calibration_p", "ood_auroc", "coverage"),
    *("region_size", "interval_score", "empty_rate", "conformal_coverage"),
    *("conformal_region_size", "conformal_empty_rate", "reference_verdict", "reason"),
)


class Tabulator:
    """Collects each label's columns, and whatever kept a column from being filled."""

    def __init__(
        self, bound: BoundModel, held_out: HeldOut, reference: str | None, level: float, seed: int
    ) -> None:
        self._bound, self._held_out = bound, held_out
        self._reference, self._level, self._seed = reference, level, seed
        self._notes = list(held_out.notes)
        if 0 < (count := held_out.num_calibration) < level * (count + 1):
            self._notes.append(
                f"{count} calibration rows are too few for level {level:g}, so every conformal "
                "region holds everything. Add rows, or lower the level."
            )
        self._columns: dict[tuple[str, str], dict[str, Any]] = {}
        self._rows: dict[tuple[str, str], dict[str, np.ndarray]] = {}
        self._records: dict[str, FitRecord] = {}
        self._conformal: dict[str, Any] = {}
        self.fitted: dict[str, Fitted] = {}

    def add_failure(self, label: str, settings: str, reason: str) -> None:
        self._records[label] = FitRecord(settings)
        self._fill(label, {"verdict": "failed", "seconds": np.nan, "reason": reason})

    def add_fit(self, label: str, settings: str, fitted: Fitted) -> None:
        posterior = posterior_of(fitted)
        self.fitted[label] = fitted
        self._records[label] = FitRecord(settings, len(fit_state(posterior).draws.positions))
        verdict, reason = posterior.diagnostics.verdict, " ".join(posterior.diagnostics.reasons)
        self._fill(label, {"verdict": verdict, "seconds": posterior.seconds, "reason": reason})

    def calibrate(self, label: str, fitted: Fitted) -> None:
        """Conformalize a fit, once, if there are calibration rows."""
        if self._held_out.calibration is not None and label not in self._conformal:
            self._conformal[label] = None
            try:
                self._conformal[label] = conformalize(
                    fitted, self._held_out.calibration, seed=self._seed
                )
            except (UnsupportedModelError, InferenceError) as error:
                self._notes.append(f"{label} has no conformal regions. {error}")

    def results(self, labels: list[str], settings: dict[str, str]) -> Results:
        """Score and measure every fit. `labels` orders the rows, with the reference first."""
        import pandas as pd

        self.fitted = {label: self.fitted[label] for label in labels if label in self.fitted}
        shapes = self._shapes()
        if self._reference is not None:
            self._measure_parameters(self._reference, shapes)
        with bar("scoring", len(self.fitted) * len(self._held_out.tests)) as advance:
            for test in self._held_out.tests:
                yardstick = None
                for label in self.fitted:
                    yardstick = self._score(label, test, yardstick)
                    advance(1)
        keys = [(label, test) for label in labels for test in self._held_out.names]
        self._relate(keys)
        index = pd.MultiIndex.from_tuples(keys, names=["method", "test"])
        table = pd.DataFrame([self._columns[key] for key in keys], index)
        names = [name + suffix for name in _ORDER for suffix in ("", "_se", "_floor")]
        return Results(
            table[[name for name in names if name in table]],
            {label: self._records[label] for label in labels},
            self._rows,
            self._reference,
            self._level,
            not self._bound.treatment.interpret_parameters,
            shapes,
            tuple(dict.fromkeys(self._notes)),
            settings,
        )

    def _fill(self, label: str, columns: Mapping[str, Any]) -> None:
        for test in self._held_out.names:
            self._columns.setdefault((label, test), {}).update(columns)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The model's latent sites, with their constrained shapes, from the first fit with all."""
        for fitted in self.fitted.values():
            draws = posterior_of(fitted).draws
            if all(site in draws for site in self._bound.layout):
                return {site: draws[site].shape[1:] for site in self._bound.layout}
        return {}

    def _measure_parameters(self, reference: str, shapes: dict[str, tuple[int, ...]]) -> None:
        for label in self._records:
            self._fill(label, dict.fromkeys(("mean_error", "sd_ratio"), np.nan))
        if reference not in self.fitted:
            return
        if not self._bound.treatment.interpret_parameters:
            advice = "" if self._held_out.tests else " Pass test rows to compare those."
            self._notes.append(
                "The model is a network: many settings of its weights give the same function, so "
                f"they are not compared, and predictions decide.{advice}"
            )
            return
        draws = {label: posterior_of(fitted).draws for label, fitted in self.fitted.items()}
        alike = [label for label in draws if shapes and has_sites(draws[label], shapes)]
        for label in (label for label in draws if label not in alike):
            self._notes.append(f"{label} has other parameters than the model; none are compared.")
        if reference not in alike:
            return
        yardstick = ParameterYardstick(draws[reference], list(shapes), self._seed)
        if self._records[reference].num_draws < MIN_DRAWS or not yardstick.elements:
            self._notes.append(f"{reference} has too few distinct draws to compare parameters.")
            return
        if sites := sorted({yardstick.elements[i].site for i in np.flatnonzero(yardstick.heavy)}):
            self._notes.append(
                f"Tails in {', '.join(sites)} are too heavy for a steady mean and sd, so there the "
                "median and half the width of the central 68% stand in for them."
            )
        for label in alike:
            columns, details = yardstick.measure(draws[label])
            self._fill(label, columns)
            if label != reference:
                self._records[label] = replace(self._records[label], **details)

    def _score(
        self, label: str, test: str, yardstick: PredictionYardstick | None
    ) -> PredictionYardstick | None:
        """Score one fit on one test set. Returns the yardstick, which the reference sets up."""
        (data, y), columns = self._held_out.tests[test], self._columns[label, test]
        seed, num_draws = int(derive_key(self._seed, label)[0]), self._records[label].num_draws
        try:
            predictive = self.fitted[label].predict(data)
            scores = scoring.score(predictive, y, self._level, seed)
            self.calibrate(label, self.fitted[label])
            if conformal := self._conformal.get(label):
                count = self._held_out.num_calibration
                scoring.score_conformal(scores, conformal, predictive, y, self._level, count)
        except UnsupportedModelError as error:
            self._notes.append(f"{label} is not scored on test rows. {error}")
            return yardstick
        except (InferenceError, DataError) as error:
            # The data passed for the model, so what is left is this fit's own draws.
            columns |= {"verdict": "failed", "reason": f"Its predictions failed. {error}"}
            return yardstick
        if len(self._held_out.tests) > 1:
            scores.rows["epistemic"] = scoring.epistemic(predictive, scores.keep)
        if label == self._reference:
            yardstick = PredictionYardstick(predictive, scores, num_draws, self._seed)
            if scores.keep.sum() > scoring.MANY_ROWS:
                self._notes.append(
                    "Distances between predictions are measured on a random "
                    f"{scoring.MANY_ROWS:,} of the test rows. Scores use all of them."
                )
        columns |= scores.columns | (yardstick.measure(scores, num_draws) if yardstick else {})
        self._rows[label, test] = scores.rows
        self._notes += self._held_out.reuse_notes(self.fitted[label], test)
        return yardstick

    def _relate(self, keys: list[tuple[str, str]]) -> None:
        """Add the columns that set one row against another."""
        baseline = next((label for label, _ in self._rows), "")
        first = self._held_out.names[0]
        for label, test in keys:
            columns, rows = self._columns[label, test], self._rows.get((label, test))
            if rows and (baseline, test) in self._rows:
                pair = paired_difference("nll", rows, self._rows[baseline, test])
                columns["nll_diff"], columns["nll_diff_se"] = pair
            if rows and test != first and (label, first) in self._rows:
                values = self._rows[label, first]["epistemic"], rows["epistemic"]
                if not any(np.isnan(item).any() for item in values):
                    columns["ood_auroc"] = metrics.ood_auroc(*values)
            if self._reference is not None:
                columns["reference_verdict"] = self._columns[self._reference, test]["verdict"]
                is_reference = label == self._reference
                columns["matches_reference"] = "" if is_reference else matches_reference(columns)
