"""How much longer to run chains that are sound but too slow to pass their checks."""

import math

import numpy as np

from bayesuq._diagnostics.mixing import mixing_checks
from bayesuq._model.bound import BoundModel

# Fewer draws than this were asked for to save time.
_ENOUGH_DRAWS = 2000
# Three times what the checks ask for, since a short run overrates a slow chain.
_WANTED_ESS = 1200
# Chains that never meet are worth about one draw each, however long they run.
_HOPELESS_ESS = 12
_MAX_FACTOR = 32
# The operations that a longer run may take, and what a step costs apart from the model.
_WORK, _STEP_WORK = 2e10, 2e3


def lengthening(bound: BoundModel, positions: np.ndarray, num_steps: float) -> int:
    """The factor for (chains, draws, size) `positions` that took `num_steps` gradients in all.

    It is 1 if they pass, or if no run that can be afforded is likely to.
    """
    affordable = min(_WORK / (num_steps * (bound.structure.work + _STEP_WORK)), _MAX_FACTOR)
    is_short = len(positions) < 2 or positions[..., 0].size < _ENOUGH_DRAWS
    if affordable < 2 or is_short or not bound.treatment.interpret_parameters:
        return 1
    checks = mixing_checks({"position": positions}, on_predictions=False)
    effective = min((check.value for check in checks if check.name.startswith("ess")), default=0)
    if all(check.passed for check in checks) or not effective > _HOPELESS_ESS:
        return 1
    factor = int(np.clip(math.ceil(_WANTED_ESS / effective), 2, affordable))
    return factor if factor * effective > _WANTED_ESS / 4 else 1


def lengthening_notes(factor: int) -> tuple[str, ...]:
    note = f"The chains mixed slowly, so they ran {factor} times as long, and were thinned."
    return (note,) if factor > 1 else ()
