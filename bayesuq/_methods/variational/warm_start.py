"""Bring a guide near its optimum, and learn the ELBO's curvature there, whatever the data's scale.

Adam moves a parameter by about its rate per step, which is hopeless on unscaled data. Plain L-BFGS
is no better from a poor start: while the loss is huge, a step that ruins the guide's scales costs
nothing by comparison. So each round minimises the loss plus a penalty on the distance moved, and
the penalty fades from round to round (the proximal point method of Rockafellar 1976).
"""

from functools import partial
from itertools import islice

import numpy as np

from bayesuq._methods.optimising.quasi_newton import Function, descend, evaluate
from bayesuq._methods.variational.noisy_descent import NoisyDescent, apply_frame
from bayesuq._progress import bar

_ROUNDS = 30
_ROUND_STEPS = 25
_LEAST_PENALTY = 1e-14
_LEAST_GAIN = 0.05
_DIFFERENCE = 1e-5


@np.errstate(all="ignore")
def warm_start(
    descent: NoisyDescent, parameters: np.ndarray, frame: np.ndarray, keys: np.ndarray, budget: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Optimise on half of the draws that `keys` fix, for as long as that helps on the other half.

    Returns:
        The parameters; a frame that whitens the loss there, if `frame` is dense; the steps taken.
    """
    fitted, held_out, few = (
        partial(descent.evaluate, keys=part) for part in (keys[::2], keys[1::2], keys[:1])
    )
    best, steps = evaluate(held_out, parameters), 0
    if not best.is_finite:
        return parameters, frame, steps  # Adam's first step reports it.
    penalty = 1 + np.linalg.norm(best.gradient)
    with bar("warm start") as advance:
        for _ in range(_ROUNDS):
            start = best
            if frame.ndim == 2:
                frame = _whiten(few, start.point, frame, penalty)
            objective = partial(_penalised, fitted, start.point, frame, penalty)
            path = descend(objective, evaluate(objective, np.zeros(len(frame))))
            length = _ROUND_STEPS * (1 if frame.ndim == 2 else 4)
            for iterate in islice(path, min(length, budget - steps)):
                steps += 1
                advance(1)
                trial = evaluate(held_out, start.point + apply_frame(frame, iterate.point))
                if trial.is_finite and trial.loss < best.loss:
                    best = trial
                if np.abs(iterate.gradient).max() < 0.01:
                    break
            stalled = start.loss - best.loss < _LEAST_GAIN
            negligible = penalty * np.sum(frame**2) < 0.1 or penalty < _LEAST_PENALTY
            if (stalled and negligible) or steps >= budget:
                break
            penalty /= 1000 if stalled else 30
    return best.point, _bounded(few, best.point, frame) if frame.ndim == 2 else frame, steps


def _penalised(
    objective: Function, origin: np.ndarray, frame: np.ndarray, penalty: float, point: np.ndarray
) -> tuple[float, np.ndarray]:
    step = apply_frame(frame, point)
    loss, gradient = objective(origin + step)
    return loss + penalty * step @ step / 2, apply_frame(frame.T, gradient + penalty * step)


def _whiten(
    objective: Function, point: np.ndarray, frame: np.ndarray, penalty: float
) -> np.ndarray:
    """A frame in which the penalised Hessian is the identity, by differences along the last."""
    centre = objective(point)[1]
    changes = np.array([objective(point + _DIFFERENCE * column)[1] - centre for column in frame.T])
    hessian = changes @ frame / _DIFFERENCE
    if not np.isfinite(hessian).all():
        return frame
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    frame = frame @ vectors
    values, vectors = np.linalg.eigh(np.diag(np.abs(values)) + penalty * frame.T @ frame)
    return frame @ vectors / np.sqrt(values.clip(min=1e-4))


def _bounded(objective: Function, point: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Shorten the columns along which the loss is flat to second order only."""
    centre, columns = objective(point)[0], frame.T.copy()
    for column in columns:
        for _ in range(20):
            if objective(point + column)[0] + objective(point - column)[0] <= 2 * centre + 4:
                break
            column /= 4
    return columns.T
