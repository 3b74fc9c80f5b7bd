"""One run of adaptive tempered SMC (Del Moral, Doucet and Jasra 2006; Jasra et al. 2011)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from bayesuq._errors import InferenceError
from bayesuq._methods.particles.moves import Mover
from bayesuq._methods.particles.path import Path
from bayesuq._progress import bar

_KEPT_ESS = 0.6
_MAX_STAGES = 400
_FEWEST_ALIVE = 20
_MEMORY, _MAX_ROUNDS = 0.2, 8
_LAST_MEMORY, _LAST_ROUNDS, _LAST_MIXES = 0.1, 12, 2


class Run(NamedTuple):
    """Equally weighted particles from the posterior.

    Attributes:
        positions: (count, size).
        log_evidence: The log of the integral of the model's density.
        memory: The particles' correlation with where the last moves found them.
    """

    positions: np.ndarray
    log_evidence: float
    memory: float
    num_stages: int


def independent_runs(
    path: Path, draws: np.ndarray, num_runs: int, random: np.random.Generator
) -> list[Run]:
    """Each from its own share of `draws`, (count, size), of the path's reference."""
    with bar("tempering") as advance:
        return [_temper(path, own, random, advance) for own in np.split(draws, num_runs)]


@np.errstate(all="ignore")
def _temper(
    path: Path, draws: np.ndarray, random: np.random.Generator, advance: Callable[[int], object]
) -> Run:
    """Carry `draws` (count, size) of the path's reference to its end. `advance` counts stages."""
    mover, particles = Mover(path, random), path.at(draws, 0)
    if (alive := np.isfinite(particles.log_posterior).sum()) < _FEWEST_ALIVE:
        raise InferenceError(
            f"The model has a density at only {alive} of {len(draws)} particles. Narrow the priors "
            "to where the model is defined, or pass a fit by nuts as start=."
        )
    power, log_evidence = 0.0, 0.0
    for stage in range(1, _MAX_STAGES + 1):
        log_ratios = particles.log_posterior - particles.log_reference
        following = min(power + _next_step(log_ratios, 1 - power), 1)
        log_weights = np.where(log_ratios > -np.inf, (following - power) * log_ratios, -np.inf)
        log_evidence += logsumexp(log_weights) - np.log(len(draws))
        power, kept = following, _resampled(log_weights, random)
        particles = path.at(particles.positions[kept], power)
        particles = mover.mix(particles, power, _MEMORY, _MAX_ROUNDS)[0]
        advance(1)
        if power == 1:
            for _ in range(_LAST_MIXES):
                particles, memory = mover.mix(particles, 1, _LAST_MEMORY, _LAST_ROUNDS)
            return Run(particles.positions, log_evidence, memory, stage)
    raise InferenceError(
        f"The particles had not reached the posterior after {_MAX_STAGES} stages. Check that it is "
        "proper, pass a nearer fit as start=, or use nuts."
    )


def _next_step(log_ratios: np.ndarray, most: float) -> float:
    """The rise in power that leaves the weights worth a set share of the particles that live."""
    alive = log_ratios[np.isfinite(log_ratios)]
    alive = alive - alive.max()

    def surplus(log_step: float) -> float:
        weights = np.exp(np.exp(log_step) * alive)
        return weights.mean() ** 2 / np.mean(weights**2) - _KEPT_ESS

    # A vague prior's log likelihoods span hundreds of orders of magnitude.
    return 1.0 if surplus(np.log(most)) >= 0 else np.exp(brentq(surplus, -740, np.log(most)))


def _resampled(log_weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Systematic, with a particle's copies side by side, so that the two halves share no family."""
    order = random.permutation(len(log_weights))
    cumulative = np.cumsum(np.exp(log_weights[order] - log_weights.max()))
    points = (np.arange(len(order)) + 1 - random.random()) / len(order) * cumulative[-1]
    return order[np.searchsorted(cumulative, points)]
