"""Metropolis moves that leave a density on the path as it is: jumps, and Hamiltonian trajectories.

Both are tuned by mixtures that are fitted to the particles. Each half of the particles uses the
mixture of the other half, since a proposal that has seen a particle favours it, which biases the
evidence by about the number of fitted values over the number of particles.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bayesuq._methods.particles.mixture import Component, Mixture, log_sum
from bayesuq._methods.particles.path import Particles, Path

_TARGET_ACCEPTANCE = 0.75
# A quarter of a Gaussian's period forgets the start.
_DURATION, _MAX_STEPS = 1.6, 16
_WORTH_JUMPING = 0.1
# Some particles take far smaller steps than the rest, so that none is stuck in a narrow place.
_SHARE_OF_SMALL_STEPS = 0.15
_EVEN_SHARE = 0.1


@dataclass(eq=False)
class Mover:
    """Moves for one run.

    Attributes:
        step_size: In the sds of a particle's cluster. It is tuned from move to move.
    """

    path: Path
    random: np.random.Generator
    step_size: float = 0.7

    def mix(
        self, particles: Particles, power: float, memory: float, max_rounds: int
    ) -> tuple[Particles, float]:
        """Move until the correlation with the starts falls to `memory`, and give that too."""
        halves = np.array_split(np.arange(len(particles.positions)), 2)
        fitted = [Mixture.fitted(particles.positions[half]).evened(_EVEN_SHARE) for half in halves]
        guides = list(zip(halves, fitted[::-1], strict=True))
        start, jumped = _summary(particles, power, fitted[0]), 1.0
        # Of so many correlations, the largest is this large by chance.
        chance = np.sqrt(2 * np.log(2 * start.shape[1]) / len(start))
        for _ in range(max_rounds):
            for _ in range(3 if jumped > _WORTH_JUMPING else 1):
                particles, jumped = self._jump(particles, power, guides)
                if jumped < _WORTH_JUMPING:
                    break
            left = _correlation(start, _summary(particles, power, fitted[0])) - chance
            if left > memory:
                particles = self._glide(particles, power, guides)
                left = _correlation(start, _summary(particles, power, fitted[0])) - chance
            if left <= memory:
                break
        return particles, max(left, 0)

    def _accepted(self, log_ratios: np.ndarray) -> np.ndarray:
        return -self.random.standard_exponential(len(log_ratios)) < log_ratios

    def _jump(
        self, old: Particles, power: float, guides: list[tuple[np.ndarray, Mixture]]
    ) -> tuple[Particles, float]:
        """Independent proposals, which carry particles between modes; and the share accepted."""
        drawn = np.vstack([mixture.draw(len(half), self.random) for half, mixture in guides])
        new = self.path.at(drawn, power)
        log_ratios = new.log_density(power) - old.log_density(power)
        for half, mixture in guides:
            log_ratios[half] += mixture.log_density(old.positions[half])
            log_ratios[half] -= mixture.log_density(drawn[half])
        accepted = self._accepted(log_ratios)
        return new.where(accepted, old), float(accepted.mean())

    def _glide(
        self, old: Particles, power: float, guides: list[tuple[np.ndarray, Mixture]]
    ) -> Particles:
        """A trajectory whitened by a component that is drawn given the particle's position."""
        random, count = self.random, len(old.positions)
        before = [_log_memberships(mixture, old.positions[half]) for half, mixture in guides]
        chosen = [np.argmax(each + random.gumbel(size=each.shape), axis=0) for each in before]
        groups = list(_groups(guides, chosen))
        is_small = random.random(count) < _SHARE_OF_SMALL_STEPS
        steps = self.step_size * random.uniform(0.6, 1.2, count)
        steps = (steps * np.where(is_small, 10 ** random.uniform(-2, 0, count), 1))[:, None]
        first = random.standard_normal(old.positions.shape)
        momenta, new = first.copy(), old
        for step in range(int(np.clip(np.ceil(_DURATION / self.step_size), 2, _MAX_STEPS))):
            kicks, positions = steps if step else steps / 2, new.positions.copy()
            for rows, component in groups:
                momenta[rows] += kicks[rows] * component.white_gradients(new.gradients[rows])
                positions[rows] += component.offsets(steps[rows] * momenta[rows])
            new = self.path.at(positions, power)
        for rows, component in groups:
            momenta[rows] += steps[rows] / 2 * component.white_gradients(new.gradients[rows])
        log_ratios = new.log_density(power) - old.log_density(power)
        log_ratios += np.sum(first**2 - momenta**2, axis=1) / 2
        rate = np.mean(np.nan_to_num(np.exp(np.minimum(log_ratios, 0)))[~is_small])
        self.step_size = float(
            np.clip(self.step_size * 4 ** (rate - _TARGET_ACCEPTANCE), 1e-6, 1.5)
        )
        for (half, mixture), own, earlier in zip(guides, chosen, before, strict=True):
            change = _log_memberships(mixture, new.positions[half]) - earlier
            log_ratios[half] += change[own, np.arange(len(half))]
        return new.where(self._accepted(log_ratios), old)


def _log_memberships(mixture: Mixture, positions: np.ndarray) -> np.ndarray:
    terms = mixture.log_terms(positions)
    return terms - log_sum(terms)


def _groups(
    guides: list[tuple[np.ndarray, Mixture]], chosen: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, Component]]:
    for (half, mixture), own in zip(guides, chosen, strict=True):
        for number in np.unique(own):
            yield half[own == number], mixture.components[number]


def _summary(particles: Particles, power: float, mixture: Mixture) -> np.ndarray:
    """Each particle's place within its cluster, and its height over that cluster's: (count, any).

    Which cluster it is in is left out, since the weights share particles among modes.
    """
    owners = mixture.log_terms(particles.positions).argmax(axis=0)
    summary = np.column_stack([particles.positions, particles.log_density(power)])
    for number in np.unique(owners):
        own = summary[owners == number]
        summary[owners == number] = (own - own.mean(axis=0)) / own.std(axis=0).clip(min=1e-150)
    return summary.clip(-3, 3)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """The largest of any column's, for columns with a mean of about zero."""
    norms = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
    return float(np.max(np.nan_to_num(np.sum(first * second, axis=0) / norms, nan=1)))
