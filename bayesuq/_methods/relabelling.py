"""A method's answer for a mixture, with every draw's components in one order."""

from dataclasses import replace

import numpy as np

from bayesuq._diagnostics.densities import log_densities
from bayesuq._methods.base import Approximation
from bayesuq._methods.label_symmetry import LabelSymmetry, switching_labels
from bayesuq._model.bound import BoundModel

_OF_RIVALS = ("mass_elsewhere", "starts_agree")
# In nats below the draws, and in their sds.
_NEGLIGIBLE, _SAME_PLACE = 20.0, 2.0


def relabelled(bound: BoundModel, answer: Approximation) -> Approximation:
    """Unchanged, unless permuting labels leaves the density so."""
    shape = np.shape(answer.positions)
    before = np.reshape(answer.positions, (-1, bound.size))
    if answer.anchors is not None or (symmetry := switching_labels(bound, before)) is None:
        return answer
    orders = symmetry.orders(before)
    after = symmetry.permuted(before, orders)
    if not np.isfinite(after).all():  # A share that rounds to zero has no position.
        return answer
    log_q, info, checks = answer.log_q, dict(answer.info), answer.checks
    if log_q is not None:
        # The Jacobian changes both densities alike.
        with np.errstate(invalid="ignore"):
            change = log_densities(bound, after) - log_densities(bound, before)
        log_q = log_q + np.where(np.isfinite(change), change, 0).reshape(shape[:2])
    if isinstance(evidence := info.get("log_evidence"), float):
        info["log_evidence"] = evidence + symmetry.log_copies_missed(orders)
    if answer.abandoned is not None and _are_copies(symmetry, after, answer.abandoned):
        checks = tuple(check for check in checks if check.name not in _OF_RIVALS)
    return replace(
        answer,
        positions=after.reshape(shape),
        log_q=log_q,
        checks=checks,
        notes=(*answer.notes, symmetry.note),
        info=info,
    )


def _are_copies(symmetry: LabelSymmetry, draws: np.ndarray, rivals: np.ndarray) -> bool:
    """Whether all the `rivals` that may hold mass are the draws' own mode under other labels."""
    if not len(rivals):
        return True
    usual = np.median(log_densities(symmetry.bound, draws[:200]))
    rivals = rivals[log_densities(symmetry.bound, rivals) > usual - _NEGLIGIBLE]
    images = symmetry.relabelled_like(draws, rivals)
    return bool((np.abs(images - draws.mean(axis=0)) <= _SAME_PLACE * draws.std(axis=0)).all())
