"""When a method may be said to match the reference."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

# sd_ratio's tolerance is a factor either way; relative_w1's is in the reference's predictive sds.
TOLERANCES = {"mean_error": 0.25, "sd_ratio": 1.25, "relative_w1": 0.1, "total_variation": 0.03}
PARAMETERS = ("mean_error", "sd_ratio")
PREDICTIONS = ("relative_w1", "total_variation")


def standing(row: Mapping[str, Any], name: str) -> str | None:
    """`"yes"` within tolerance, `"no"` past it by more than noise, or `"undecided"`."""
    value, floor = row.get(name, np.nan), row.get(f"{name}_floor", np.nan)
    tolerance = TOLERANCES[name]
    if np.isnan(value):
        return None
    if name == "sd_ratio":
        with np.errstate(divide="ignore"):
            value, floor, tolerance = np.abs(np.log([value, floor, tolerance]))
    if value > tolerance + 2 * floor:
        return "no"
    return "yes" if value <= tolerance and floor <= tolerance else "undecided"


def joint_standing(row: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """The worst standing among the distances that were measured."""
    found = {standing(row, name) for name in names}
    return next((word for word in ("no", "undecided", "yes") if word in found), None)


def matches_reference(row: Mapping[str, Any]) -> str:
    """The table's word for a method. Nothing is decided against a reference that is not `ok`."""
    if row["verdict"] == "failed" or row["reference_verdict"] != "ok":
        return "undecided"
    return joint_standing(row, TOLERANCES) or "undecided"
