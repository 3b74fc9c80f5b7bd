"""How much longer to run a small network's chains, for their predictions to agree."""

import math

import numpy as np

from bayesuq._analysis.few_rows import few_rows
from bayesuq._diagnostics.mixing import mixing_checks
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions, prediction_summary

# Fewer draws than this were asked for to save time.
_ENOUGH_DRAWS = 1000
# Three times what the checks ask for, since a short run overrates a slow chain.
_WANTED_ESS = 1200
_HOPELESS_ESS = 25
_MAX_FACTOR = 16
# The operations that a longer run may take, and what a step costs apart from the model.
_WORK, _STEP_WORK = 2e10, 2e3


def prediction_lengthening(bound: BoundModel, positions: np.ndarray, num_steps: int) -> int:
    """The factor for (chains, draws, size) `positions` that took `num_steps` in all.

    It is 1 if their predictions pass, or if no run that can be afforded is likely to.
    """
    affordable = min(_WORK / (num_steps * (bound.structure.work + _STEP_WORK)), _MAX_FACTOR)
    is_short = len(positions) < 2 or positions[..., 0].size < _ENOUGH_DRAWS
    if affordable < 2 or is_short or bound.treatment.interpret_parameters:
        return 1
    summary = at_positions(few_rows(bound), prediction_summary, np.vstack([*positions]))
    chains = summary.reshape(*positions.shape[:2], -1)
    checks = mixing_checks({"prediction": chains}, on_predictions=True)
    effective = min((check.value for check in checks if check.name.startswith("ess")), default=0)
    if all(check.passed for check in checks) or not effective > _HOPELESS_ESS:
        return 1
    factor = int(np.clip(math.ceil(_WANTED_ESS / effective), 2, affordable))
    return factor if factor * effective > _WANTED_ESS / 4 else 1
