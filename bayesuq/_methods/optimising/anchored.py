"""Optima of a density that is pulled towards random anchors, for a model with no rows to perturb.

Under a pull as strong as the curvature at the mode, the optimum lies halfway to its anchor. So
anchors that are twice as wide as a Gaussian posterior give exact draws of it. A bare tilt would
too, but along the straight tail of a log scale it has no optimum.
"""

import numpy as np

from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import InferenceError
from bayesuq._methods.base import Approximation
from bayesuq._methods.curvature.gaussians import Dense
from bayesuq._methods.optimising.modes import search
from bayesuq._methods.optimising.objective import Loss
from bayesuq._methods.variational.densities import Batching, Densities
from bayesuq._model.bound import BoundModel
from bayesuq._seeds import generator, split_key

_DEFAULT_STEPS = 200
# In posterior sds.
_TOLERANCE = 0.02


@np.errstate(all="ignore")
def anchored_optima(
    bound: BoundModel, key: np.ndarray, count: int, num_steps: int | None
) -> Approximation:
    """By gradient ascent in coordinates that whiten the mode, all members in step."""
    bound, (mode_key, anchor_key) = bound.astype("float64"), split_key(key, 2)
    mode = search(bound, mode_key, Loss(), num_steps, thorough=True)
    if mode.precision is None:
        raise InferenceError(mode.reason or "The mode's curvature is not known. Use nuts.")
    root, densities = (
        Dense(mode.precision).unwhiten(np.eye(bound.size)),
        Densities(bound, Batching()),
    )
    anchors = 2 * generator(anchor_key).standard_normal((count, bound.size))

    def objective(white: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights, gradients = densities(mode.position + white @ root)
        slopes = gradients @ root.T + own - white
        heights = heights - np.sum((own - white) ** 2, axis=1) / 2
        return np.where(np.isfinite(heights + slopes.sum(axis=1)), heights, -np.inf), slopes

    white, rates = np.zeros_like(anchors), np.full(count, 0.5)
    heights, slopes = mode.log_density - np.sum(anchors**2, axis=1) / 2, anchors.copy()
    for _ in range(num_steps or _DEFAULT_STEPS):
        if not len(active := np.flatnonzero(np.abs(slopes).max(axis=1) > _TOLERANCE)):
            break
        steps = rates[active, None] * slopes[active]
        new_heights, new_slopes = objective(white[active] + steps, anchors[active])
        rose = new_heights > heights[active]
        # The step of Barzilai and Borwein (1988), which is Newton's along the last direction.
        curvatures = np.sum(steps * (slopes[active] - new_slopes), axis=1) / np.sum(
            steps**2, axis=1
        )
        rates[active] = np.where(rose, 1 / np.fmax(curvatures, 0.5), rates[active] / 3)
        moved = active[rose]
        white[moved] += steps[rose]
        heights[moved], slopes[moved] = new_heights[rose], new_slopes[rose]
    failed = int(np.sum(np.abs(slopes).max(axis=1) > _TOLERANCE))
    reason = f"{failed} of {count} members did not converge. Raise num_steps, or use nuts."
    return Approximation(
        (mode.position + white @ root)[None],
        abandoned=np.array(mode.rivals),
        checks=(
            Check.at_least("converged", mode.converged, 1, mode.reason),
            Check.at_most("unconverged_members", failed, 0, reason),
        ),
        notes=("Each member was pulled towards a random anchor round the mode.",),
    )
