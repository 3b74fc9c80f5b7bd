"""Whether several models' scores are of the same outcomes, and if not, how they differ."""

from collections.abc import Mapping

import numpy as np

from bayesuq._checking.held_out import HeldOutScores
from bayesuq._checking.schemes import LATER_ROWS, ONE_STEP
from bayesuq._errors import DataError
from bayesuq._families.censoring import bounds_of

_SAME_ROWS = "Fit every model to the same rows, in the same order."
_SAME_UNITS = (
    "Densities in different units cannot be compared. Observe the target on one scale, and move "
    "the transformation into the likelihood, as in dist.LogNormal."
)


def require_same_rows(scores: Mapping[str, HeldOutScores]) -> None:
    (label, first), *others = scores.items()
    for other, second in others:
        if difference := _difference(repr(label), first, repr(other), second):
            raise DataError(difference)


def _difference(a: str, first: HeldOutScores, b: str, second: HeldOutScores) -> str:
    ours, theirs = (np.stack(bounds_of(each.observed)) for each in (first, second))
    if len(first.observed) != len(second.observed):
        return f"{a} scores {ours.shape[1]:,} rows, and {b} {theirs.shape[1]:,}. {_SAME_ROWS}"
    if ours.size != theirs.size:
        return (
            f"{a} scores a target of shape {ours.shape[1:]}, and {b} one of shape "
            f"{theirs.shape[1:]}. Give every model the same target."
        )
    ours, theirs = (each.reshape(2, len(first.observed), -1) for each in (ours, theirs))
    exact = ours[0] == ours[1]
    if (unlike := exact != (theirs[0] == theirs[1])).any():
        return (
            f"Row {np.argwhere(unlike)[0, 0]} is masked or censored for only one of {a} and {b}. "
            "Mask and censor the same rows in every model."
        )
    if not _close(ours, theirs).all():
        if relation := _relation(a, ours[0][exact], b, theirs[0][exact]):
            return relation
        place = tuple(np.argwhere(~_close(ours, theirs))[0])
        return (
            f"{a} and {b} observe different values: row {place[1]} is {ours[place]:.6g} at site "
            f"{first.target!r}, and {theirs[place]:.6g} at site {second.target!r}. Fit every model "
            "to the same rows, with the target in the same units."
        )
    if first.is_discrete != second.is_discrete:
        discrete, continuous = (a, b) if first.is_discrete else (b, a)
        return (
            f"{discrete} is discrete and scores probabilities, while {continuous} is continuous "
            "and scores densities, which have other units. Give both the same kind of likelihood."
        )
    if first.scheme.startswith(ONE_STEP) != second.scheme.startswith(ONE_STEP) and any(
        LATER_ROWS in note for note in (*first.notes, *second.notes)
    ):
        return (
            f"{a} ({first.scheme}) and {b} ({second.scheme}) do not know the same rows: only one "
            "is given a row's successors. Compare them with bq.backtest."
        )
    if not np.array_equal(first.groups, second.groups):  # type: ignore[arg-type]
        return (
            f"{a} ({first.scheme}) and {b} ({second.scheme}) do not leave out the same groups, so "
            "they answer different questions. Cross-validate both with the same groups."
        )
    return ""


def _close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Up to rounding in single precision."""
    return np.isclose(first, second, rtol=1e-6, atol=0)


def _relation(a: str, ours: np.ndarray, b: str, theirs: np.ndarray) -> str:
    """A sentence on how one model's exact outcomes follow from the other's, if they do."""
    if _close(ours, theirs).all():
        return ""
    if _close(np.sort(ours), np.sort(theirs)).all():
        return f"{a} and {b} have their rows in different orders. {_SAME_ROWS}"
    transforms = {"a rescaling": np.positive, "the log": np.log, "the square root": np.sqrt}
    for name, transform in (transforms | {"the log(1 + y)": np.log1p}).items():
        for base, values, other, image in ((a, ours, b, theirs), (b, theirs, a, ours)):
            with np.errstate(all="ignore"):
                if abs(np.corrcoef(transform(values), image)[0, 1]) > 1 - 1e-9:
                    return f"{other} observes {name} of what {base} observes. {_SAME_UNITS}"
    return ""
