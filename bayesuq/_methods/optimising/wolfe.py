"""BFGS with a weak Wolfe line search, for kinks and for models too large for a Hessian.

SciPy's versions ask for the strong Wolfe condition, which no step across a kink meets, and give up
at an infinite loss. The line search and the stopping rule follow Lewis and Overton (2013),
"Nonsmooth optimization via quasi-Newton methods".
"""

from collections import deque
from collections.abc import Callable

import numpy as np
from scipy.optimize import nnls

from bayesuq._methods.optimising.newton import CLOSE, Optima, Status, expand
from bayesuq._methods.optimising.objective import Objective

Function = Callable[[np.ndarray], tuple[float, np.ndarray]]
Point = tuple[np.ndarray, float, np.ndarray]

_MEMORY = 20
_ROUND_STEPS = 250


def _line_search(function: Function, point: Point, direction: np.ndarray) -> Point | None:
    position, loss, gradient = point
    slope, low, high, length, found = gradient @ direction, 0.0, np.inf, 1.0, None
    for _ in range(50 if slope < 0 else 0):
        trial = position + length * direction
        trial_loss, trial_gradient = function(trial)
        if trial_loss < loss + 1e-4 * length * slope:
            low, found = length, (trial, trial_loss, trial_gradient)
            if trial_gradient @ direction > 0.9 * slope:
                break
        else:
            high = length
        length = 2 * low if high == np.inf else (low + high) / 2
    return found


def _restrict(objective: Objective, member: int) -> Function:
    def function(position: np.ndarray) -> tuple[float, np.ndarray]:
        losses, gradients = objective.evaluate(position[None], np.array([member]))
        return losses[0], gradients[0]

    return function


def _outcome(point: Point, status: Status, blame: np.ndarray) -> Optima:
    culprit = np.abs(blame).argmax()
    return Optima(point[0][None], np.array([point[1]]), np.array([status]), np.array([culprit]))


def _shortest_mixture(gradients: np.ndarray) -> float:
    """The least squared length of an average of the rows: zero at a kinked optimum."""
    weights, _ = nnls(
        np.vstack([gradients.T, np.ones(len(gradients))]),
        np.eye(gradients.shape[1] + 1)[-1],
        maxiter=50 * len(gradients),
    )
    return float(np.sum((weights @ gradients / weights.sum()) ** 2))


@np.errstate(all="ignore")
def cross_kinks(objective: Objective, start: np.ndarray, member: int) -> Optima:
    """Go on from where Newton stalled, as it does on an absolute value."""
    function, size = _restrict(objective, member), len(start)
    point = (start, *function(start))
    root = expand(objective, start[None], np.array([member])).roots()[0]
    # The curvature between kinks can be nil, so no first step is longer than the position itself.
    reach = 1 + np.abs(start)
    root = root / np.maximum(1, (np.abs(root) / reach[:, None]).max(axis=0))
    inverse = root @ root.T
    recent = deque([point], maxlen=4 * size + 20)
    for _ in range(200 + 100 * min(size, 50)):
        found = _line_search(function, point, -inverse @ point[2])
        if found is None:
            break
        step, change = found[0] - point[0], found[2] - point[2]
        point = found
        recent.append(point)
        if step @ change > 0:
            weight, image = 1 / (step @ change), inverse @ change
            cross = np.outer(step, image)
            inverse += weight * (
                (1 + weight * change @ image) * np.outer(step, step) - cross - cross.T
            )
        if len(recent) == recent.maxlen and recent[0][1] - point[1] < 1e-9:
            break
    near = np.array([gradient for _, loss, gradient in recent if loss - point[1] < CLOSE]) @ root
    if not (np.abs(near) < 1e100).all() or not _shortest_mixture(near) < 100 * CLOSE:
        downhill = -point[2] * reach**2
        beyond = function(point[0] + 1e-6 * downhill / np.abs(downhill / reach).max())[0]
        if np.isnan(beyond):
            return _outcome(point, Status.UNDEFINED, downhill)
        return _outcome(point, Status.STALLED, point[0] - start)
    for move in (*root.T, *-root.T):
        if not function(point[0] + move)[0] - point[1] > 1e-6:
            return _outcome(point, Status.FLAT, move)
    return _outcome(point, Status.CONVERGED, start)


def _limited_direction(gradient: np.ndarray, pairs: deque, variances: np.ndarray) -> np.ndarray:
    """The two-loop recursion of L-BFGS, on top of a diagonal inverse Hessian."""
    direction, weights = -gradient, []
    for step, change in reversed(pairs):
        weights.append(step @ direction / (step @ change))
        direction = direction - weights[-1] * change
    direction = variances * direction
    if pairs:
        step, change = pairs[-1]
        direction *= step @ change / (change @ (variances * change))
    for (step, change), weight in zip(pairs, reversed(weights), strict=True):
        direction += (weight - change @ direction / (step @ change)) * step
    return direction


@np.errstate(all="ignore")
def limited_memory(objective: Objective, start: np.ndarray, member: int, num_steps: int) -> Optima:
    """L-BFGS, with the units of the coordinates measured afresh every few hundred steps."""
    function = _restrict(objective, member)
    point = (start, *function(start))
    if not np.isfinite(point[1]):
        return _outcome(point, Status.UNDEFINED, start)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (8, len(start)))
    sds = np.ones(len(start))
    for done in range(0, num_steps, _ROUND_STEPS):
        # Ruiz's equilibration, with the norms of the Hessian's rows estimated from products.
        for _ in range(4):
            products = objective.products(point[0][None], np.array([member]), signs * sds)[0]
            norms = np.sqrt(np.mean((products * sds) ** 2, axis=0)) + np.abs(point[2] * sds) / (
                1 + abs(point[1])
            )
            sds = np.where((norms > 0) & np.isfinite(norms), sds / np.sqrt(norms), sds)
        before, pairs = point, deque(maxlen=_MEMORY)  # type: Point, deque
        for _ in range(min(_ROUND_STEPS, num_steps - done)):
            found = _line_search(function, point, _limited_direction(point[2], pairs, sds**2))
            if found is None:
                break
            step, change = found[0] - point[0], found[2] - point[2]
            point = found
            if step @ change > 0:
                pairs.append((step, change))
        if (sds < 1e-14 * np.maximum(np.abs(point[0]), 1e-3)).any():
            return _outcome(point, Status.UNBOUNDED, point[0] - start)
        if before[1] - point[1] < CLOSE:
            break
    else:
        return _outcome(point, Status.STALLED, point[0] - before[0])
    if np.sum((point[2] * sds) ** 2) > 100 * CLOSE:
        return _outcome(point, Status.STALLED, point[2] * sds)
    # On the way to an asymptote, going as far again costs nothing.
    onward = point[0] - start
    if np.abs(onward / sds).max() > 1e-12 and function(point[0] + onward)[0] <= point[1]:
        return _outcome(point, Status.FLAT, onward)
    return _outcome(point, Status.CONVERGED, start)
