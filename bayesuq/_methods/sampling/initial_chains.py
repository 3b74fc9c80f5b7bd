"""Chains that are ready to start: at random points, at modes, or at trained networks."""

import numpy as np

from bayesuq._analysis.starts import earlier_draws, initial_positions, located
from bayesuq._methods.optimising.modes import NEWTON_LIMIT, is_positive_definite, minimise
from bayesuq._methods.optimising.newton import Status
from bayesuq._methods.optimising.objective import Loss, Objective
from bayesuq._methods.optimising.trainer import trained_starts
from bayesuq._methods.sampling.chains import Chain, Trace
from bayesuq._methods.sampling.langevin import Augment
from bayesuq._methods.sampling.whitening import Whitening
from bayesuq._model.bound import BoundModel
from bayesuq._seeds import generator, split_key

_MAX_DIRECTIONS = 256
_NEGLIGIBLE = 20.0
_DRAWS_TO_TUNE = 100

# Chains from trained weights need only be moved apart.
_STEPS_APART = 120


def scattered_chains(
    bound: BoundModel, key: np.ndarray, count: int, temperature: float
) -> list[Chain]:
    """Chains at random points, where a steep gradient is the only sign of a narrow coordinate."""
    starts = []
    for position in initial_positions(bound, key, count):
        steepness = np.abs(bound.value_and_grad(position)[1]).astype(float) / temperature
        starts.append((position, Whitening.diagonal(np.maximum(steepness, 1) ** -0.5)))
    return _chains_at(starts, key)


def earlier_window(bound: BoundModel, key: np.ndarray, count: int) -> Trace | None:
    """The draws of `start=`, if there are enough, as if `count` chains had just made them."""
    draws, shape = earlier_draws(), (count, _DRAWS_TO_TUNE)
    if draws is None or draws.shape[1] != bound.structure.size:
        return None
    draws = draws[np.unique(draws.sum(axis=1), return_index=True)[1]]
    if len(draws) < count * _DRAWS_TO_TUNE:
        return None
    positions = located(bound, generator(key).permutation(draws)[: count * _DRAWS_TO_TUNE])
    heights, gradients = map(np.array, zip(*map(bound.value_and_grad, positions), strict=True))
    if not (np.isfinite(heights).all() and np.isfinite(gradients).all()):
        return None
    arrays = (each.reshape(*shape, -1).astype(float) for each in (positions, gradients))
    return Trace(next(arrays), next(arrays), {"lp": heights.reshape(shape)}, None)


def chains_at_modes(
    bound: BoundModel, key: np.ndarray, count: int, temperature: float
) -> list[Chain] | None:
    """Chains at modes, whitened by the curvature there; `None` if no mode is within reach.

    Separate searches let the chains disagree when there are several modes that matter.
    """
    if bound.size > NEWTON_LIMIT:
        return None
    bound = bound.astype("float64")
    objective, only = Objective(bound, Loss()), np.zeros(1, int)
    found = []
    for start in initial_positions(bound, key, count):
        optimum = minimise(objective, start[None], only)
        hessian = objective.hessians(optimum.positions, only)[0] / temperature
        if optimum.status[0] == Status.CONVERGED and is_positive_definite(hessian):
            whitening = _whitening_of(hessian)
            mass = whitening.log_volume - optimum.losses[0] / temperature
            found.append((mass, optimum.positions[0], whitening))
    if not found:
        return None
    least = max(mass for mass, *_ in found) - _NEGLIGIBLE
    modes = [(position, whitening) for mass, position, whitening in found if mass > least]
    members = _chains_at([modes[index % len(modes)] for index in range(count)], key)
    members[0].abandoned += [position for mass, position, _ in found if mass <= least]
    return members


def _whitening_of(precision: np.ndarray) -> Whitening:
    scale = np.diag(precision) ** -0.5
    curvatures, directions = np.linalg.eigh(precision * np.outer(scale, scale))
    stretch = np.maximum(curvatures, np.finfo(float).eps) ** -0.5
    kept = np.argsort(-np.abs(np.log(stretch)))[:_MAX_DIRECTIONS]
    return Whitening(scale, directions.T[kept], stretch[kept])


def trained_chains(
    bound: BoundModel,
    key: np.ndarray,
    count: int,
    num_steps: int,
    batch_size: int | None = None,
    augment: Augment | None = None,
) -> list[Chain]:
    """Chains at networks that Adam trained from small weights, scaled by Adam's steps."""
    if bound.treatment.is_trained:
        num_steps = min(num_steps, _STEPS_APART)
    positions, units = trained_starts(
        bound, key, count, num_steps=num_steps, batch_size=batch_size, augment=augment
    )
    return _chains_at([(position, Whitening.diagonal(units)) for position in positions], key)


def _chains_at(starts: list[tuple[np.ndarray, Whitening]], key: np.ndarray) -> list[Chain]:
    # The search for the starts has used the first few keys that `key` splits into.
    keys = split_key(split_key(key, len(starts) + 2)[-1], len(starts))
    return [
        Chain(position.astype(float), whitening, own)
        for (position, whitening), own in zip(starts, keys, strict=True)
    ]
