"""Trust-region Newton for many members at once, indifferent to the units of each coordinate."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bayesuq._methods.optimising.objective import Objective

# Squared Newton decrements: the distance left to the optimum, in posterior sds, squared.
_EXACT = 1e-13
CLOSE = 1e-4
# Eigenvalues of a matrix with a unit diagonal.
_ROUNDING = 1e-14
_WEAK = 1e-7
_PROBE_SDS = 0.03


class Status(IntEnum):
    """How a search ended, best first."""

    CONVERGED = 0
    FLAT = 1
    STALLED = 2
    UNBOUNDED = 3
    UNDEFINED = 4


@dataclass
class Optima:
    """Where each member's search ended.

    Attributes:
        positions: (members, size).
        losses: (members,).
        status: (members,) of `Status`.
        culprits: (members,) the coordinate most to blame for a failure.
    """

    positions: np.ndarray
    losses: np.ndarray
    status: np.ndarray
    culprits: np.ndarray

    @classmethod
    def empty(cls, count: int, size: int) -> "Optima":
        """Room for `count` members."""
        return cls(
            np.zeros((count, size)), np.zeros(count), np.zeros(count, int), np.zeros(count, int)
        )

    def put(self, index: np.ndarray, other: "Optima", chosen: np.ndarray | slice) -> None:
        """Overwrite the members at `index` with the `chosen` ones of `other`."""
        for name, array in vars(self).items():
            array[index] = getattr(other, name)[chosen]


class Quadratic(NamedTuple):
    """Each member's Hessian, scaled to a unit diagonal and diagonalised."""

    scales: np.ndarray
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray

    @property
    def curvatures(self) -> np.ndarray:
        """Absolute eigenvalues, with which Newton's steps flee saddles."""
        return np.maximum(np.abs(self.eigenvalues), _ROUNDING)

    def slopes(self, gradients: np.ndarray) -> np.ndarray:
        """Gradients in the eigenbasis."""
        return np.einsum("mij,mi->mj", self.eigenvectors, gradients / self.scales)

    def moves(self, steps: np.ndarray) -> np.ndarray:
        """Steps in the eigenbasis, as changes of position."""
        return np.einsum("mij,mj->mi", self.eigenvectors, steps) / self.scales

    def roots(self) -> np.ndarray:
        """(members, size, size): each column is one sd along an eigenvector."""
        return self.eigenvectors / self.scales[:, :, None] / np.sqrt(self.curvatures)[:, None]


def expand(
    objective: Objective, positions: np.ndarray, index: np.ndarray, floor: np.ndarray | float = 0.0
) -> Quadratic:
    """The quadratic model at each position. `floor` is added to the diagonal that scales it."""
    hessians = np.nan_to_num(objective.hessians(positions, index), posinf=0, neginf=0)
    scales = np.sqrt(np.abs(np.einsum("mii->mi", hessians)) + floor)
    scales = np.where((scales > 1e-140) & np.isfinite(scales), scales, 1.0)
    scaled = np.clip(hessians / scales[:, :, None] / scales[:, None, :], -1e6, 1e6)
    return Quadratic(scales, *np.linalg.eigh(scaled))


@np.errstate(all="ignore")
def newton(objective: Objective, starts: np.ndarray, index: np.ndarray, num_steps: int) -> Optima:
    """Minimise the losses of the members `index` from `starts` (n, size).

    The trust region is kept by Levenberg-Marquardt damping, which needs no inner iteration and so
    runs on all members in step.
    """
    positions, (count, size) = starts.astype(float), starts.shape
    losses, gradients = objective.evaluate(positions, index)
    models = Quadratic(
        np.ones((count, size)), np.ones((count, size)), np.zeros((count, size, size))
    )
    damping, decrements = np.full(count, 1e-3), np.full(count, np.inf)
    active = np.isfinite(losses)
    moved, bluntest = active.copy(), np.full(count, np.inf)
    for step in range(num_steps + 1):
        if moved.any():
            # Where a likelihood saturates, its slope says more about the units than its curvature.
            floor = (gradients[moved] / np.sqrt(1 + np.abs(losses[moved, None]))) ** 2
            fresh = expand(objective, positions[moved], index[moved], floor)
            for array, part in zip(models, fresh, strict=True):
                array[moved] = part
        slopes, curvatures = models.slopes(gradients), models.curvatures
        # At a saddle there is no slope to follow, so pretend to one.
        saddle = models.eigenvalues[:, 0] < -_WEAK
        kick = abs(slopes[:, 0]).clip(min=curvatures[:, 0] ** 0.5 / 2)
        slopes[saddle, 0] = np.copysign(kick, slopes[:, 0])[saddle]
        decrements = (slopes**2 / curvatures).sum(axis=1)
        steps = -slopes / (curvatures + damping[:, None])
        promised = -(steps * (slopes + curvatures * steps / 2)).sum(axis=1)
        rounding = 1e-15 * np.abs(losses)
        # Down a funnel the position, counted in sds, grows until rounding is all that is left.
        sharpness = (models.scales * np.maximum(np.abs(positions), 1e-3)).max(axis=1)
        bluntest = np.minimum(bluntest, sharpness)
        unbounded = np.where(
            saddle & (curvatures.min(axis=1) < 1e-13), sharpness > 1e7, sharpness > 1e14
        ) & (sharpness > 1e4 * bluntest)
        active &= ~unbounded & (decrements > _EXACT + rounding) & (damping < 1e12)
        if step == num_steps or not active.any():
            break
        trial = positions[active] + models.moves(steps)[active]
        trial_losses, trial_gradients = objective.evaluate(trial, index[active])
        quality = np.zeros(count)
        quality[active] = (losses[active] - trial_losses + rounding[active]) / promised[active]
        moved = quality > 0.01
        kept = moved[active]
        positions[moved], losses[moved] = trial[kept], trial_losses[kept]
        gradients[moved] = trial_gradients[kept]
        damping = np.select(
            [quality > 0.6, quality > 0.2, moved],
            [damping / 8, damping, damping * 2],
            np.maximum(damping, curvatures.min(axis=1) / 4) * 6,
        )
    status = np.select(
        [~np.isfinite(losses), unbounded | (sharpness > 1e14), decrements < CLOSE],
        [Status.UNDEFINED, Status.UNBOUNDED, Status.CONVERGED],
        Status.STALLED,
    )
    steepest = np.abs(gradients / models.scales).argmax(axis=1)
    culprits = np.where(unbounded, np.abs(positions - starts).argmax(axis=1), steepest)
    optima = Optima(positions, losses, status, culprits)
    mark_flat(objective, optima, index, models, gradients)
    return optima


def mark_flat(
    objective: Objective,
    optima: Optima,
    index: np.ndarray,
    models: Quadratic,
    gradients: np.ndarray,
) -> None:
    """Mark stationary points round which the loss does not rise as a mode's must.

    A ridge and an asymptote both have a vanishing gradient. A small step along the weakest axis,
    the widest coordinate and Newton's direction tells them from a mode.
    """
    chosen = np.flatnonzero(optima.status == Status.CONVERGED)
    if not len(chosen):
        return
    models = Quadratic(*(array[chosen] for array in models))
    roots, gradients = models.roots(), gradients[chosen]
    every = np.arange(len(chosen))
    weakest = np.eye(roots.shape[1])[models.curvatures.argmin(axis=1)]
    widest = roots[every, (roots**2).sum(axis=2).argmax(axis=1)]
    downhill = np.einsum("mij,mi->mj", roots, gradients) + 1e-150 * weakest
    # With next to no curvature, only the right rise shows that the curvature is more than rounding.
    ceiling = np.where(models.curvatures.min(axis=1) < _WEAK, 4, 1e5)
    for white in (downhill, widest, weakest):
        unit = white / np.linalg.norm(white, axis=1, keepdims=True)
        move = _PROBE_SDS * np.einsum("mij,mj->mi", roots, unit)
        for signed in (move, -move):
            losses, _ = objective.evaluate(optima.positions[chosen] + signed, index[chosen])
            rise = losses - optima.losses[chosen] - (gradients * signed).sum(axis=1)
            ratio = rise / (_PROBE_SDS**2 / 2)
            flat = ~((ratio > 0.25) & (ratio < ceiling))
            optima.status[chosen[flat]] = Status.FLAT
            optima.culprits[chosen[flat]] = np.abs(move[flat]).argmax(axis=1)
