"""When a method may be said to match the reference."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

# sd_ratio's tolerance is a factor either way; relative_w1's is in the reference's predictive sds.
TOLERANCES = {"mean_error": 0.25, "sd_ratio": 1.25, "relative_w1": 0.1, "total_variation": 0.03}
PARAMETERS = ("mean_error", "sd_ratio")
PREDICTIONS = ("relative_w1", "total_variation")


def standing(row: Mapping[str, Any], name: str) -> str | None:
    """`"yes"` within tolerance, `"no"` past it by more than noise, or `"undecided"`."""
    value, floor = row.get(name, np.nan), row.get(f"{name}_floor", np.nan)
    if np.isnan(value):
        return None
    if differs(name, value, floor):
        return "no"
    within = _size(name, np.array([value, floor])) <= _size(name, TOLERANCES[name])
    return "yes" if within.all() else "undecided"


def differs(name: str, values: Any, floor: float) -> np.ndarray:
    """Which values of a distance are past its tolerance by more than noise explains."""
    return _size(name, values) > _size(name, TOLERANCES[name]) + 2 * _size(name, floor)


def joint_standing(row: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """The worst standing among the distances that were measured."""
    return worst_standing([standing(row, name) for name in names])


def worst_standing(found: Collection[str | None]) -> str | None:
    return next((word for word in ("no", "undecided", "yes") if word in found), None)


def matches_reference(row: Mapping[str, Any]) -> str:
    """The table's word for a method. Nothing is decided against a reference that is not `ok`."""
    if row["verdict"] == "failed" or row["reference_verdict"] != "ok":
        return "undecided"
    return joint_standing(row, TOLERANCES) or "undecided"


def matches_predictions(row: Mapping[str, Any], reference: Mapping[str, Any]) -> str:
    """The table's word for a method's predictions alone, given the reference's own row.

    They are judged as they stand, so only the reference's noise excuses a distance: that of ten
    members is part of an ensemble's predictions. A reference whose predictions have not converged
    can still rule out what is far from all its chains.
    """
    if row["verdict"] == "failed":
        return "undecided"
    if predictions_converged(reference):
        words = []
        for name in PREDICTIONS:
            floor, tolerance = reference.get(f"{name}_floor", np.nan), TOLERANCES[name]
            if floor <= tolerance and not np.isnan(value := row.get(name, np.nan)):
                # Half of the floor's variance is the reference's.
                words.append("yes" if value <= np.hypot(tolerance, floor / np.sqrt(2)) else "no")
        return worst_standing(words) or joint_standing(row, PREDICTIONS) or "undecided"
    spreads = {name: row.get(f"{name}_between_chains", np.nan) for name in PREDICTIONS}
    is_far = any(differs(name, row.get(name, np.nan), spread) for name, spread in spreads.items())
    return "no" if is_far else "undecided"


def predictions_converged(row: Mapping[str, Any]) -> bool:
    """Older files have no `prediction_verdict`."""
    return row["verdict"] != "failed" and row.get("prediction_verdict", row["verdict"]) == "ok"


def _size(name: str, values: Any) -> np.ndarray:
    """A distance on a scale where 0 is a perfect match."""
    with np.errstate(divide="ignore"):
        return np.abs(np.log(values) if name == "sd_ratio" else values)
