"""The columns of a comparison and of a study."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from bayesuq._report.tolerances import TOLERANCES

Kind = Literal["verdict", "cost", "distance", "score", "region"]


class Metric(NamedTuple):
    """One column.

    Attributes:
        sign: 1 where lower is better, -1 where higher is, and 0 where neither.
        scales: Whether it is in the target's units.
        is_main: Whether it is shown where there is no room for all.
        meaning: A sentence for captions.
    """

    heading: str
    kind: Kind
    sign: int = 0
    scales: bool = False
    is_main: bool = True
    meaning: str = ""


def _regions(prefix: str, name: str) -> dict[str, Metric]:
    size = "Size is an interval's width, or the number of labels in a set."
    return {
        f"{prefix}coverage": Metric(f"{name} coverage", "region"),
        f"{prefix}worst_group_coverage": Metric(
            f"{name} worst group",
            "region",
            is_main=False,
            meaning="The worst group's coverage has as its floor what exact regions would show.",
        ),
        f"{prefix}region_size": Metric(f"{name} size", "region", scales=True, meaning=size),
        f"{prefix}empty_rate": Metric(f"{name} sets empty", "region", is_main=False),
    }


COLUMNS = {
    "nll": Metric("NLL", "score", 1, meaning="NLL is in nats per test row; lower is better."),
    "log_likelihood": Metric("Log likelihood", "score", -1, is_main=False),
    "nll_diff": Metric("NLL difference", "score", is_main=False),
    "rmse": Metric("RMSE", "score", 1, scales=True),
    "crps": Metric("CRPS", "score", 1, scales=True),
    "accuracy": Metric("Accuracy", "score", -1),
    "brier": Metric("Brier", "score", 1),
    "ece": Metric(
        "ECE", "score", 1, meaning="ECE's floor is that of a calibrated forecaster on as many rows."
    ),
    "aurc": Metric(
        "AURC",
        "score",
        1,
        scales=True,
        is_main=False,
        meaning="AURC is the error rate, or absolute error, on the most certain rows, averaged "
        "over how many are kept.",
    ),
    "joint_nll": Metric(
        "Joint NLL",
        "score",
        1,
        is_main=False,
        meaning="Joint NLL scores ten rows at a time, in nats per row.",
    ),
    "overconfidence": Metric("Overconfidence", "score", is_main=False),
    "calibration_p": Metric(
        "Calibration p",
        "score",
        is_main=False,
        meaning="A small p is evidence against calibration.",
    ),
    "ood_auroc": Metric(
        "OOD AUROC",
        "score",
        -1,
        meaning="OOD AUROC is how well epistemic uncertainty tells a test set from the first; 0.5 "
        "is chance.",
    ),
    "ood_auroc_total": Metric(
        "Total OOD AUROC",
        "score",
        -1,
        meaning="Total OOD AUROC is how well all of a prediction's uncertainty, noise included, "
        "tells a test set from the first.",
    ),
    "mean_error": Metric(
        "Mean error",
        "distance",
        1,
        meaning="Mean error is the largest gap between two posterior means, in the reference's sds "
        f"(tolerance {TOLERANCES['mean_error']}).",
    ),
    "sd_ratio": Metric(
        "Sd ratio",
        "distance",
        meaning="Sd ratio is the ratio of posterior sds that is furthest from 1 (tolerance: a "
        f"factor of {TOLERANCES['sd_ratio']}).",
    ),
    "predictive_w1": Metric(
        "Predictive W1",
        "distance",
        1,
        scales=True,
        meaning="W1 is the mean Wasserstein distance between the predictions for a test row "
        f"(tolerance: {TOLERANCES['relative_w1']} of the reference's predictive sd).",
    ),
    "relative_w1": Metric("W1 in sds", "distance", 1, is_main=False),
    "agreement": Metric(
        "Agreement",
        "distance",
        -1,
        meaning="Agreement is the share of test rows with the same top class.",
    ),
    "total_variation": Metric(
        "Total variation",
        "distance",
        1,
        meaning="Total variation is between class probabilities (tolerance "
        f"{TOLERANCES['total_variation']}).",
    ),
    "matches_reference": Metric(
        "Matches",
        "verdict",
        meaning="A method matches if every distance and its floor are within tolerance, and does "
        "not if one is past it by more than two floors.",
    ),
    "matches_predictions": Metric(
        "Predictions match",
        "verdict",
        is_main=False,
        meaning="Predictions are judged alone, and as they stand, wherever the reference's have "
        "converged.",
    ),
    "rewrites": Metric(
        "Rewrites",
        "verdict",
        meaning="Rewrites are what an approximation did with a hierarchy, beyond the textbook "
        "method.",
    ),
    **_regions("", "Credible"),
    "interval_score": Metric("Interval score", "region", 1, scales=True, is_main=False),
    **_regions("conformal_", "Split conformal"),
    **_regions("conformal_bayes_", "Conformal Bayes"),
    "seconds": Metric("Seconds", "cost"),
    "cpu_seconds": Metric("CPU seconds", "cost", is_main=False),
}


def of_kind(*kinds: Kind) -> list[str]:
    """The columns of these kinds, kind after kind."""
    return [name for kind in kinds for name, column in COLUMNS.items() if column.kind == kind]


def with_errors(names: Iterable[str]) -> list[str]:
    return [name + suffix for name in names for suffix in ("", "_se", "_floor")]


def explain(names: Iterable[str]) -> str:
    """What these columns mean, for a caption."""
    columns = [COLUMNS[name] for name in names if name in COLUMNS]
    sentences = [column.meaning for column in columns if column.meaning]
    if any(column.kind == "distance" for column in columns):
        sentences.append("A floor is what an exact method with as many draws would show.")
    return " ".join(dict.fromkeys(sentences))


COSTS, DISTANCES = of_kind("cost"), of_kind("distance")
COMPARISON_ORDER = of_kind("verdict", "cost", "distance", "score", "region")
# These belong to a fit, and are the same on every test set.
OF_THE_FIT = (*COSTS, "mean_error", "sd_ratio")
