"""Gaussians along an L-BFGS path, from gradients alone."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np

from bayesuq._methods.optimising.quasi_newton import descend, evaluate
from bayesuq._methods.variational.densities import Densities
from bayesuq._model.bound import BoundModel

_HISTORY = 10
_PAIRS = 16
_REFINEMENTS = 10


@dataclass(frozen=True)
class PathGaussian:
    """A Gaussian whose covariance is a BFGS inverse Hessian, held as a square root.

    That root is `diag(scale) (I + left[0] right[0]') (I + left[1] right[1]') ...`, the product
    form of Brodlie, Gourlay and Greenstadt (1973). Each vector is (size,).
    """

    mean: np.ndarray
    scale: np.ndarray
    left: tuple[np.ndarray, ...] = ()
    right: tuple[np.ndarray, ...] = ()

    def spread(self, noise: np.ndarray) -> np.ndarray:
        """The root times `noise` (..., size)."""
        for left, right in zip(self.left[::-1], self.right[::-1], strict=True):
            noise = noise + (noise @ right)[..., None] * left
        return noise * self.scale

    def whiten(self, steps: np.ndarray) -> np.ndarray:
        """The root's inverse times `steps` (..., size)."""
        steps = steps / self.scale
        for left, right in zip(self.left, self.right, strict=True):
            steps = steps - (steps @ right / (1 + left @ right))[..., None] * left
        return steps

    def whiten_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """The root's transpose times `gradients` (..., size)."""
        gradients = gradients * self.scale
        for left, right in zip(self.left, self.right, strict=True):
            gradients = gradients + (gradients @ left)[..., None] * right
        return gradients

    @property
    def log_determinant(self) -> float:
        factors = [1 + left @ right for left, right in zip(self.left, self.right, strict=True)]
        return float(np.log(self.scale).sum() + np.log(factors).sum())

    def log_density(self, positions: np.ndarray) -> np.ndarray:
        return -0.5 * np.sum(self.whiten(positions - self.mean) ** 2, axis=1) - self.log_determinant

    def updated(self, steps: np.ndarray, changes: np.ndarray, gradient: np.ndarray) -> Self:
        """Learn from `steps` and the loss's `changes` in gradient, then take a Newton step."""
        steps, changes = self.whiten(steps), self.whiten_gradients(changes)
        lefts, rights = [], []
        for index in range(len(steps)):
            step, change = steps[index], changes[index]
            curvature = step @ change
            if not curvature > 1e-12 * np.linalg.norm(step) * np.linalg.norm(change):
                continue
            right = step / np.sqrt(step @ step * curvature) - change / curvature
            lefts.append(step.copy())
            rights.append(right)
            steps = steps - np.outer(steps @ right / (1 + step @ right), step)
            changes = changes + np.outer(changes @ step, right)
        result = replace(self, left=(*self.left, *lefts), right=(*self.right, *rights))
        return replace(result, mean=self.mean - result.spread(result.whiten_gradients(gradient)))


def _elbo(
    component: PathGaussian, densities: Densities, noise: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The ELBO up to a constant, the pairs' offsets, and the gradients at both of their ends."""
    steps = component.spread(noise)
    values, gradients = densities(component.mean + np.concatenate([steps, -steps]))
    elbo = values.mean() + component.log_determinant
    return (elbo if np.isfinite(elbo) else -np.inf), steps, gradients


def _noise(random: np.random.Generator, size: int) -> np.ndarray:
    """(pairs, size) draws, whitened as far as their number allows, which steadies the ELBO."""
    left, _, right = np.linalg.svd(random.standard_normal((_PAIRS, size)), full_matrices=False)
    noise = left @ right
    return noise / np.sqrt(np.mean(noise**2, axis=0))


@np.errstate(all="ignore")
def best_on_path(
    bound: BoundModel,
    densities: Densities,
    start: np.ndarray,
    random: np.random.Generator,
    num_steps: int,
) -> PathGaussian | None:
    """The Gaussian of highest ELBO along one path, if any has a finite one."""

    def objective(position: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = bound.value_and_grad(position)
        return -value, -gradient

    noise, current = _noise(random, bound.size), evaluate(objective, start)
    variances = np.ones(bound.size)
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_HISTORY)
    best, best_elbo = None, -np.inf

    def consider() -> None:
        nonlocal best, best_elbo
        component = PathGaussian(current.point, np.sqrt(variances))
        if history:
            steps, changes = np.array(history).swapaxes(0, 1)
            component = component.updated(steps, changes, current.gradient)
        elbo = _elbo(component, densities, noise)[0]
        if elbo > best_elbo:
            best, best_elbo = component, elbo

    due = 1.0
    for count, following in enumerate(islice(descend(objective, current), num_steps), 1):
        step, change = following.point - current.point, following.gradient - current.gradient
        gain, current = current.loss - following.loss, following
        if step @ change > 0:
            history.append((step, change))
            variances = _update_diagonal(variances, step, change)
        if count >= due:  # Neighbours far along a path differ little.
            due = 1.25 * count
            consider()
        if gain < 1e-9:
            break
    consider()
    return best


def _update_diagonal(variances: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The paper's running diagonal inverse Hessian, from Gilbert and Lemaréchal (1989)."""
    changed, curvature, stepped = variances @ change**2, step @ change, step**2 @ (1 / variances)
    precisions = changed / variances + change**2 - changed * (step / variances) ** 2 / stepped
    updated = curvature / precisions
    return updated if np.all((updated > 0) & (updated < np.inf)) else variances


@np.errstate(all="ignore")
def refine(
    component: PathGaussian, densities: Densities, random: np.random.Generator
) -> PathGaussian:
    """Apply BFGS updates from antithetic draws, which see the curvature averaged over the draws."""
    for _ in range(_REFINEMENTS):
        size = len(component.mean)
        _, steps, gradients = _elbo(component, densities, _noise(random, size))
        ahead, behind = np.split(gradients, 2)
        proposal = component.updated(steps, (behind - ahead) / 2, -gradients.mean(axis=0))
        noise = _noise(random, size)  # Fresh, since the proposal has been fitted to the last.
        gain = _elbo(proposal, densities, noise)[0] - _elbo(component, densities, noise)[0]
        if gain > 0:
            component = proposal
        if abs(gain) < 0.01:
            break
    return component
