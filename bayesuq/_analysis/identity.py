"""Telling whether a model is still the one that was fitted."""

import numpy as np

from bayesuq._analysis.few_rows import few_rows
from bayesuq._errors import BayesuqError, DataError
from bayesuq._model.bound import BoundModel, bind, carried_mask
from bayesuq._model.structure import analyse
from bayesuq._model.unsampled import KEY_TAG, STATE_TAG
from bayesuq._runtime.code_hash import notice_changes


def signature(bound: BoundModel, positions: np.ndarray) -> np.ndarray:
    """The log density at and near a few draws. Comments and renamed variables leave it alone."""
    chosen = positions[np.linspace(0, len(positions) - 1, 3).astype(int)]
    is_held = carried_mask(bound, STATE_TAG, KEY_TAG)
    # Away from a mode, where a shifted prior or likelihood shows at first order.
    ripple = np.cos(np.arange(chosen.size)).reshape(chosen.shape) * ~is_held
    points = np.concatenate([chosen, chosen * (1 + 0.05 * ripple) + 0.01 * ripple])
    return np.array([bound.value_and_grad(point)[0] for point in points])


def same_signature(bound: BoundModel, positions: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = 1e-5 if bound.structure.uses_float32 else 1e-8
    found = signature(bound, positions)
    return np.allclose(found, expected, rtol=tolerance, atol=1e-4, equal_nan=True)


def require_unchanged(
    bound: BoundModel, positions: np.ndarray, expected: np.ndarray | None = None
) -> BoundModel:
    """The model as it now is, or a refusal if its density has changed, as it may in a notebook.

    `expected` is the signature that was taken when it was fitted.
    """
    try:
        notice_changes(bound.source.function, bound.arguments.static.values)
        now = analyse(bound.source.function, bound.arguments, bound.layout, bound.dtype)
        if now.fingerprint == bound.structure.fingerprint:
            return bound
        # Programs that were compiled before the change must not be mixed with new ones.
        fresh = bind(bound.source)
        expected = signature(few_rows(bound), positions) if expected is None else expected
        if fresh.layout == bound.layout and same_signature(few_rows(fresh), positions, expected):
            return fresh
    except BayesuqError:
        pass
    raise DataError(
        "The model has changed since the fit: a global variable, a function or an object that it "
        "reads is now different. Restore it, or fit again. To vary a setting, make it an argument, "
        "and pass predict a new value."
    )
