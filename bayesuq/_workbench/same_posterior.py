"""Whether a fit made beforehand aims at the same posterior as a model on its data."""

from typing import Any

import numpy as np

from bayesuq._analysis.few_rows import few_rows
from bayesuq._analysis.identity import signature
from bayesuq._errors import BayesuqError
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.source import Batch
from bayesuq._posterior.draws import site_values
from bayesuq._posterior.record import FitState

_MAX_JACOBIAN_SIZE = 1000
_STEP = 1e-5


def has_same_posterior(bound: BoundModel, fit: FitState) -> bool | None:
    """Whether their densities are proportional, or `None` if they have no common parameters.

    So the order of the rows does not matter, nor whether a hierarchy is centred.
    """
    exact, positions, other = bound.astype("float64"), fit.draws.positions, fit.bound
    is_rough = exact.structure.uses_float32 or bool(other and other.structure.uses_float32)
    rounding = 1e-5 if is_rough or positions.dtype == np.float32 else 1e-9
    if fit.latent_sites == tuple(bound.layout) and fit.signature is not None:
        if positions.shape[1] != bound.size:
            return False
        return _proportional(signature(few_rows(exact), positions), fit.signature, rounding)
    if (other := fit.unchanged_model()) is None:
        return None
    if other.size == bound.size <= _MAX_JACOBIAN_SIZE and bound.layout.keys() <= fit.values.keys():
        try:
            ours, theirs = _densities(exact, other.astype("float64"), positions)
            return _proportional(ours, theirs, rounding)
        except (BayesuqError, TypeError, ValueError):  # Sites of one name may differ in shape.
            return False
    return None if _observe_alike(bound, other) else False


def _proportional(first: np.ndarray, second: np.ndarray, rounding: float) -> bool:
    """Of two log densities at the same points."""
    finite = np.isfinite(first)
    if (finite != np.isfinite(second)).any():
        return False
    ours, gaps = first[finite], first[finite] - second[finite]
    return not finite.any() or bool(np.ptp(gaps) <= 1e-4 + rounding * abs(ours).max())


def _densities(bound: BoundModel, other: BoundModel, positions: np.ndarray) -> list[np.ndarray]:
    """Both log densities near a few of `other`'s positions, and in its coordinates."""
    chosen = positions[np.linspace(0, len(positions) - 1, 4).astype(int)].astype(float)
    chosen += 0.1 * np.cos(np.arange(chosen.size)).reshape(chosen.shape)
    steps = _STEP * np.vstack([np.zeros(bound.size), np.eye(bound.size), -np.eye(bound.size)])
    densities = []
    for point in chosen:
        values = at_positions(other, site_values, point + steps, sites=tuple(bound.layout))
        centre, *around = at_positions(bound, _unconstrained, tuple(values))
        jacobian = np.subtract(around[: bound.size], around[bound.size :]) / (2 * _STEP)
        with np.errstate(invalid="ignore"):
            ours = bound.value_and_grad(centre)[0] + np.linalg.slogdet(jacobian)[1]
        densities.append([ours, other.value_and_grad(point)[0]])
    return list(np.transpose(densities))


def _unconstrained(bound: BoundModel, values: tuple[Any, ...], data: Batch) -> Any:
    return bound.unconstrain(dict(zip(bound.layout, values, strict=True)), data)


def _observe_alike(bound: BoundModel, other: BoundModel) -> bool:
    """Whether the arguments that both observe hold the same values, in any order."""
    names = [each.structure.observed_arguments(each.structure.row_sites) for each in (bound, other)]
    ours, theirs = bound.arguments.values, other.arguments.values
    return bound.num_rows == other.num_rows and all(
        np.array_equal(np.sort(ours[n], None), np.sort(theirs[n], None), equal_nan=True)
        for n in names[0] & names[1]
    )
