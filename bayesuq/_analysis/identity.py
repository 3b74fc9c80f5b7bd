"""Telling whether a model is still the one that was fitted."""

from contextlib import suppress

import numpy as np

from bayesuq._errors import BayesuqError, DataError
from bayesuq._model.arguments import is_numbers
from bayesuq._model.bound import BoundModel, carried_mask, untraced_code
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


def far_signature(bound: BoundModel, positions: np.ndarray) -> np.ndarray:
    """The log density on scaled inputs, where a cap or a knot shows that no training row met."""
    observed = bound.structure.observed_arguments(bound.structure.sites)
    floats = {
        n: v for n, v in bound.arguments.values.items() if is_numbers(v) and v.dtype.kind == "f"
    }
    inputs = {name: value for name, value in floats.items() if name not in observed}
    # Each change to an untraced array compiles.
    factors = (4, 64, -4) if inputs.keys() <= bound.arguments.arrays.keys() else (64,)
    found = np.full(len(factors), np.nan)
    # An adaptive solver might take for ever over such times.
    for index, factor in enumerate(factors if inputs and bound.structure.work < np.inf else ()):
        # Far from its data, a model may fail in any way.
        with suppress(Exception):
            scaled = {name: factor * array for name, array in inputs.items()}
            found[index] = bound.with_data(scaled, bound.source.weights).value_and_grad(
                positions[0]
            )[0]
    return found


def same_far_signature(bound: BoundModel, positions: np.ndarray, expected: np.ndarray) -> bool:
    """Loosely, since out there a model may be badly conditioned."""
    found = far_signature(bound, positions)
    if found.shape != expected.shape:
        return True
    finite = np.isfinite(found) & np.isfinite(expected)
    return np.allclose(found[finite], expected[finite], rtol=1e-3, atol=1e-2)


def require_unchanged(bound: BoundModel) -> None:
    """Refuse a model that has changed since it was bound, as it may in a notebook.

    A change that leaves the training rows' density alone, such as to a cap, may still move others.
    """
    model, arguments = bound.source.function, bound.arguments
    with suppress(BayesuqError):
        notice_changes(model, arguments.static.values)
        now = analyse(model, arguments, bound.layout, bound.dtype)
        if (now.fingerprint, untraced_code(model, arguments)) == (
            bound.structure.fingerprint,
            bound.code,
        ):
            return
    raise DataError(
        "The model has changed since the fit: a global variable, a function or an object that it "
        "reads is now different. Restore it, or fit again. To vary a setting, make it an argument, "
        "and pass predict a new value."
    )
