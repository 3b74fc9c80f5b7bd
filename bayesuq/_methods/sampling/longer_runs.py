"""How much longer to run chains that are sound but too slow to pass their checks."""

import math
from typing import NamedTuple

import numpy as np

from bayesuq._analysis.few_rows import few_rows
from bayesuq._diagnostics.mixing import mixing_checks
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions, prediction_summary

# Three times what the checks ask for, since a short run overrates a slow chain.
_WANTED_ESS = 1200
# The operations that a longer run may take, and what a step costs apart from the model.
_WORK, _STEP_WORK = 2e10, 2e3


class _Limits(NamedTuple):
    """When a longer run is worth making.

    Attributes:
        enough_draws: Fewer draws than this were asked for to save time.
        hopeless_ess: Chains that never meet are worth about one draw each, however long they run.
    """

    enough_draws: int
    hopeless_ess: int
    max_factor: int


_FOR_PARAMETERS, _FOR_PREDICTIONS = _Limits(2000, 12, 32), _Limits(1000, 25, 16)


def lengthening(bound: BoundModel, positions: np.ndarray, num_steps: float) -> int:
    """The factor for (chains, draws, size) `positions` that took `num_steps` gradients in all.

    It is 1 if they pass, or if no run that can be afforded is likely to. A network's chains are
    judged by their predictions.
    """
    on_predictions = not bound.treatment.interpret_parameters
    limits = _FOR_PREDICTIONS if on_predictions else _FOR_PARAMETERS
    affordable = min(_WORK / (num_steps * (bound.structure.work + _STEP_WORK)), limits.max_factor)
    if affordable < 2 or len(positions) < 2 or positions[..., 0].size < limits.enough_draws:
        return 1
    judged = positions
    if on_predictions:
        summary = at_positions(few_rows(bound), prediction_summary, np.vstack([*positions]))
        judged = summary.reshape(*positions.shape[:2], -1)
    checks = mixing_checks({"draws": judged}, on_predictions=on_predictions)
    effective = min((check.value for check in checks if check.name.startswith("ess")), default=0)
    if all(check.passed for check in checks) or not effective > limits.hopeless_ess:
        return 1
    factor = int(np.clip(math.ceil(_WANTED_ESS / effective), 2, affordable))
    return factor if factor * effective > _WANTED_ESS / 4 else 1


def lengthening_notes(factor: int) -> tuple[str, ...]:
    note = f"The chains mixed slowly, so they ran {factor} times as long, and were thinned."
    return (note,) if factor > 1 else ()
