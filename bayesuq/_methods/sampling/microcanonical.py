"""Microcanonical Langevin chains that advance on threads, through one compiled run of steps."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc.integrators import (
    IntegratorState,
    isokinetic_mclachlan,
    partially_refresh_momentum,
)

from bayesuq._methods.sampling.tempering import tempered_log_density
from bayesuq._methods.sampling.whitening import Whitening, unwhiten
from bayesuq._model.bound import BoundModel
from bayesuq._runtime.threads import ROUND_SECONDS, run_to_end
from bayesuq._seeds import generator, split_key

# Squared energy errors, as multiples of their target: past the first a step is undone, and the
# second is the most that one step may count for in tuning.
_DIVERGENT = 2000.0
_OUTLYING = 20.0


@dataclass(eq=False)
class Chain:
    """Where a chain is, (size,), and how it is tuned. Lengths are in whitened units."""

    position: np.ndarray
    whitening: Whitening
    step_size: float
    decoherence_length: float

    @classmethod
    def at(cls, position: np.ndarray, whitening: Whitening) -> "Chain":
        return cls(position.astype(float), whitening, 0.1, np.sqrt(len(position) + 1))


class Stretch(NamedTuple):
    """Draws, (chains, draws, ...), and what happened in the steps that led to each.

    Attributes:
        energy_error: The mean squared change of energy in a step, per dimension.
        divergences: How many steps were undone.
    """

    positions: np.ndarray
    gradients: np.ndarray
    log_density: np.ndarray
    step_size: np.ndarray
    energy_error: np.ndarray
    divergences: np.ndarray


class _Carry(NamedTuple):
    state: IntegratorState
    step_size: Any
    squared_error: Any
    divergences: Any


@dataclass(frozen=True)
class Dynamics:
    """How chains move.

    Attributes:
        target_error: The mean squared energy error per dimension that tuning aims at.
    """

    bound: BoundModel
    temperature: float
    target_error: float

    def advance(
        self,
        chains: list[Chain],
        key: np.ndarray,
        progress: Callable[[int], object],
        *,
        num_draws: int,
        thinning: int,
        gain: float,
        keep_gradients: bool = True,
    ) -> Stretch:
        """Take draws `thinning` steps apart, tuning step sizes at the rate `gain`."""
        shape, size = (len(chains), num_draws), self.bound.size
        stretch = Stretch(
            np.empty((*shape, size), self.bound.dtype),
            np.empty((*shape, size if keep_gradients else 0)),
            *np.empty((4, *shape)),
        )
        runs = [
            self._run(chain, own, Stretch(*(part[row] for part in stretch)), thinning, gain)
            for row, (chain, own) in enumerate(
                zip(chains, split_key(key, len(chains)), strict=True)
            )
        ]
        for run in runs:
            next(run)  # compiles, which only this thread may do
        run_to_end(runs, progress)
        return stretch

    def _run(
        self, chain: Chain, key: np.ndarray, record: Stretch, thinning: int, gain: float
    ) -> Iterator[int]:
        """Fill in `record`, yielding the steps made. The clock moves the pauses, never a draw."""
        bound, dtype = self.bound, self.bound.dtype
        centre, whitening = chain.position, chain.whitening
        settings = [self.temperature, self.target_error, gain, chain.decoherence_length]
        fixed = (
            bound.data,
            centre.astype(dtype),
            whitening.operands(dtype),
            np.array(settings, dtype),
            key,
        )
        direction = generator(key).standard_normal(bound.size + 1).astype(dtype)
        origin, zero = np.zeros_like(direction), np.zeros((), dtype)
        # The first step has length zero, and fills in the density and the gradient.
        state = IntegratorState(origin, direction / np.linalg.norm(direction), zero, origin)
        carry = _Carry(state, np.array(chain.step_size, dtype), zero, zero)
        program = bound.compile(_steps, *fixed, carry, np.zeros(2, np.int32))
        yield 0
        done, affordable = 0, 1
        for draw in range(len(record.positions)):
            while left := (draw + 1) * thinning - done:
                count, began = min(left, affordable), time.perf_counter()
                limits = np.array([done + 1 if done else 0, done + count + 1], np.int32)
                carry = program.numpy(*fixed, carry, limits)
                affordable = 1 + int(count * ROUND_SECONDS / (time.perf_counter() - began + 1e-6))
                done += count
                yield count
            state = carry.state
            chain.position = centre + whitening.offsets(np.asarray(state.position)[:-1])
            chain.step_size = float(carry.step_size)
            record.positions[draw] = chain.position
            if record.gradients.size:
                record.gradients[draw] = whitening.gradients(np.asarray(state.logdensity_grad)[:-1])
            record.log_density[draw] = state.logdensity + np.asarray(state.position)[-1] ** 2 / 2
            record.step_size[draw] = carry.step_size
            record.energy_error[draw] = carry.squared_error / thinning
            record.divergences[draw] = carry.divergences
            carry = carry._replace(squared_error=zero, divergences=zero)


def _steps(
    bound: BoundModel,
    data: Any,
    centre: jax.Array,
    operands: tuple[jax.Array, ...],
    settings: jax.Array,
    key: jax.Array,
    carry: _Carry,
    limits: jax.Array,
) -> _Carry:
    """Steps `limits[0]` to `limits[1]` of the chain that `key` drives."""
    temperature, target_error, gain, length = settings

    def log_density(white: jax.Array) -> jax.Array:
        # Motion at unit speed needs two dimensions, so a standard normal one is always added.
        position = centre + unwhiten(operands, white[:-1])
        return tempered_log_density(bound, position, data, temperature) - white[-1] ** 2 / 2

    integrate = isokinetic_mclachlan(log_density)

    def step(index: jax.Array, carry: _Carry) -> _Carry:
        old, is_first = carry.state, index == 0
        size = jnp.where(is_first, 0, carry.step_size)
        noise_key = jax.random.fold_in(key, index)
        old = old._replace(
            momentum=partially_refresh_momentum(old.momentum, noise_key, size, length)
        )
        new, kinetic_change = integrate(old, size)
        climb = new.logdensity - old.logdensity
        error = jnp.where(is_first, 0, (kinetic_change - climb) ** 2 / old.momentum.size)
        # While tuning, a chain that is still falling towards the posterior may be less exact.
        excess = error / (target_error + (gain * jnp.maximum(climb, 0)) ** 2 / old.momentum.size)
        # NaN fails this too. Turning back is the exact move at the edge of a support.
        kept = excess < _DIVERGENT
        back = old._replace(momentum=-old.momentum)
        shortfall = 1 - jnp.where(excess < _OUTLYING, excess, _OUTLYING)
        return _Carry(
            jax.tree.map(lambda a, b: jnp.where(kept, a, b), new, back),
            jnp.minimum(carry.step_size * jnp.exp(gain * shortfall), length),
            carry.squared_error + jnp.where(kept, error, 0),
            carry.divergences + ~kept,
        )

    return jax.lax.fori_loop(limits[0], limits[1], step, carry)
