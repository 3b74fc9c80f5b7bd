"""Checks on how an ensemble's members are spread. None of them can certify it."""

import numpy as np

from bayesuq._analysis.few_rows import few_rows
from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.optimising.objective import site_at
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import prediction_summary

_MIN_SPREAD = 0.1
_MIN_NETWORK_SPREAD = 1e-3
_MAX_PULL = 0.5


@np.errstate(all="ignore")
def spread_checks(
    bound: BoundModel, positions: np.ndarray, gradients: np.ndarray, remedy: str, *, centred: bool
) -> tuple[Check, ...]:
    """Hold members (members, size) against what the gradients at posterior draws must satisfy.

    For posterior draws the sd of a coordinate times the sd of its gradient is at least one, and
    the gradient's mean is zero, which is checked if the members are meant to be `centred` so.
    """
    count, slopes = len(positions), gradients.std(axis=0)
    spreads = np.sqrt(positions.std(axis=0) * slopes)
    # Among many coordinates of a few members, one is narrow by chance.
    narrow = np.argsort(spreads)[0 if count >= 10 else len(spreads) // 2]
    checks = [
        Check.at_least(
            "member_spread",
            spreads[narrow],
            _MIN_SPREAD,
            f"The members collapsed: where the data constrain '{site_at(bound, narrow)}', their "
            f"spread is {spreads[narrow]:.1g} of what the curvature implies. {remedy}",
        )
    ]
    if centred and count >= 10 and checks[0].passed:
        imbalance = np.abs(gradients.mean(axis=0)) / slopes
        site = site_at(bound, int(imbalance.argmax()))
        checks.append(
            Check.at_most(
                "member_bias",
                imbalance.max(),
                _MAX_PULL + 4.5 / np.sqrt(count),
                f"The members lie to one side of the posterior of '{site}': "
                f"its mean gradient is {imbalance.max():.2f} sds from zero. "
                "The optimum misleads about "
                "the scale of a hierarchy, or of noise with few rows. Use nuts.",
            )
        )
    return tuple(checks)


def network_collapse_check(bound: BoundModel, positions: np.ndarray) -> Check:
    """Fails if networks (members, size) all predict alike."""
    bound, positions = few_rows(bound), positions.astype(bound.dtype)
    program = bound.compile(prediction_summary, positions[0], bound.data, quick=True)
    summaries = np.array([program.numpy(position, bound.data) for position in positions])
    spread = summaries.std(axis=0).mean() / (np.abs(np.diff(summaries)).mean() + 1e-30)
    remedy = "Use more members, or a wider prior on the weights."
    if bound.treatment.is_trained:
        remedy = "They all start from the weights given. Pass the Network trained=False."
    return Check.at_least(
        "member_spread",
        spread,
        _MIN_NETWORK_SPREAD,
        f"The members collapsed: their predictions differ by {spread:.1g} of what the rows' do. "
        + remedy,
    )
