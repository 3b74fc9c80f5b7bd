"""One fit scored on all the held-out rows, for a comparison or a study."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from bayesuq import metrics
from bayesuq._conformal.bayes import conformal_bayes
from bayesuq._conformal.recalibration import Recalibrated
from bayesuq._conformal.split import conformalize
from bayesuq._errors import DataError, InferenceError, UnsupportedModelError
from bayesuq._seeds import derive_key
from bayesuq._workbench.candidates import is_outside
from bayesuq._workbench.comparison import Fitted
from bayesuq._workbench.held_out import HeldOut
from bayesuq._workbench.pooled_scores import area_under_risk, joint_log_loss, worst_group_coverage
from bayesuq._workbench.scores import Scores, score, score_conformal, uncertainties, without_errors


@dataclass(frozen=True)
class Scorecard:
    """What one fit earned.

    Attributes:
        tests: By test set.
        unlabelled: The columns of the sets that have no target.
        failures: Why its predictions failed, by test set.
        notes: What else it has no columns for, and why.
    """

    tests: dict[str, Scores] = field(default_factory=dict)
    unlabelled: dict[str, dict[str, float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Scorer:
    """The rows and settings by which every fit of a model is scored.

    `groups` holds, by test set, each row's group for the worst group's coverage.
    """

    held_out: HeldOut
    level: float
    seed: int
    conformal_bayes: bool
    groups: dict[str, Any] = field(default_factory=dict)

    def score(self, label: str, fitted: Fitted) -> Scorecard:
        """Every column that needs no reference."""
        held_out, level, card = self.held_out, self.level, Scorecard()
        split = full = None
        familiar: dict[str, Any] = {}
        if held_out.calibration is not None:
            with _optional("split conformal", card.notes):
                split = conformalize(fitted, held_out.calibration, seed=self.seed)
        if self.conformal_bayes and held_out.tests:
            with _optional("conformal Bayes", card.notes):
                if isinstance(fitted, Recalibrated) or is_outside(fitted):
                    raise UnsupportedModelError("They need the posterior as it was fitted.")
                full = conformal_bayes(fitted)
        for name, (data, y) in held_out.tests.items():
            try:
                predictive = held_out.predict(fitted, name)
                scores = score(predictive, y, level, int(derive_key(self.seed, label)[0]))
            except UnsupportedModelError as error:
                card.notes.append(f"Not scored on test rows. {error}")
                continue
            except (InferenceError, DataError) as error:
                # The data passed for the model, so what is left is this fit's own draws.
                card.failures[name] = f"Its predictions failed. {error}"
                continue
            card.tests[name] = scores
            if held_out.is_series:
                scores.columns, scores.rows = without_errors(scores.columns), {}
            if split:
                with _optional("split conformal", card.notes):
                    score_conformal(scores, split, predictive, y, level, held_out.num_calibration)
            if full:
                with _optional("conformal Bayes", card.notes):
                    scores.add_region("conformal_bayes_", full.region(data, level), y)
            if not held_out.is_series:
                scores.columns |= area_under_risk(scores, predictive)
                scores.columns |= joint_log_loss(scores, predictive, y)
                scores.columns |= worst_group_coverage(
                    scores, predictive, self.groups.get(name), level
                )
            if len(held_out.names) > 1:
                doubts = uncertainties(predictive, scores.keep)
                if name == held_out.names[0]:
                    familiar = doubts
                else:
                    scores.columns |= _aurocs(familiar, doubts)
        for name in held_out.unlabelled if familiar else ():
            try:
                doubts = uncertainties(held_out.predict(fitted, name))
                card.unlabelled[name] = _aurocs(familiar, doubts)
            except (UnsupportedModelError, InferenceError, DataError) as error:
                card.failures[name] = f"Its predictions failed. {error}"
        return card


def _aurocs(familiar: dict[str, Any], other: dict[str, Any]) -> dict[str, float]:
    return {n: metrics.ood_auroc(familiar[n], other[n]) for n in other if n in familiar}


@contextmanager
def _optional(kind: str, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except (UnsupportedModelError, InferenceError, DataError) as error:
        notes.append(f"No {kind} regions. {error}")
