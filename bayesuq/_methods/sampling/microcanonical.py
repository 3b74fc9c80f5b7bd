"""The kernel of microcanonical Langevin Monte Carlo: unit speed, slowly turned by noise."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc.integrators import IntegratorState, isokinetic_mclachlan

from bayesuq._methods.sampling.chains import Chain, WhitenedDensity
from bayesuq._methods.sampling.noise import normal

# Squared energy errors, as multiples of their target: past the first a step is undone, and the
# second is the most that one step may count for in tuning.
_DIVERGENT = 2000.0
_OUTLYING = 20.0


class MicrocanonicalControls(NamedTuple):
    """Tuning moves the step size at the rate `gain`, towards a mean `energy_error`."""

    target_error: Any
    gain: Any


class MicrocanonicalState(NamedTuple):
    """Unit speed needs two dimensions, so vectors end in one more, which is standard normal."""

    position: Any
    direction: Any
    log_density: Any
    gradient: Any
    step_size: Any
    decoherence_length: Any


@dataclass(frozen=True)
class MicrocanonicalKernel:
    """`energy_error` is a step's squared change of energy per dimension, unless it was undone."""

    controls: ClassVar = MicrocanonicalControls
    statistics: ClassVar[tuple[str, ...]] = ("lp", "step_size", "energy_error", "diverging")
    uses_value_and_grad: ClassVar[bool] = False

    def init(self, chain: Chain) -> MicrocanonicalState:
        zeros = np.zeros(len(chain.position) + 1)
        return MicrocanonicalState(
            zeros, zeros, 0.0, zeros, chain.step_size, chain.decoherence_length
        )

    def step(
        self,
        target: WhitenedDensity,
        key: jax.Array,
        state: MicrocanonicalState,
        controls: MicrocanonicalControls,
    ) -> tuple[MicrocanonicalState, Any]:
        (target_error, gain), length = controls, state.decoherence_length
        is_first, size = target_error == 0, len(state.position)
        step_size = jnp.where(is_first, 0, state.step_size)
        turn = jnp.where(is_first, 1, jnp.sqrt(jnp.expm1(2 * step_size / length) / size))
        direction = state.direction + turn * normal(key, size)
        direction /= jnp.linalg.norm(direction)
        old = IntegratorState(state.position, direction, state.log_density, state.gradient)
        new, kinetic_change = isokinetic_mclachlan(
            lambda white: target.log_density(white[:-1]) - white[-1] ** 2 / 2
        )(old, step_size)

        climb = new.logdensity - old.logdensity
        error = (kinetic_change - climb) ** 2 / size
        # While tuning, a chain that is still falling towards the posterior may be less exact.
        allowed = target_error + (gain * jnp.maximum(climb, 0)) ** 2 / size
        excess = jnp.where(is_first, 0, error / allowed)
        # NaN fails this too. Turning back is the exact move at the edge of a support.
        kept = excess < _DIVERGENT
        back = old._replace(momentum=-direction)
        new = jax.tree.map(lambda there, here: jnp.where(kept, there, here), new, back)
        shortfall = 1 - jnp.where(excess < _OUTLYING, excess, _OUTLYING)
        tuned = jnp.minimum(state.step_size * jnp.exp(gain * shortfall), length)
        log_density = new.logdensity + new.position[-1] ** 2 / 2
        values = log_density, tuned, jnp.where(kept, error, 0), ~kept
        return MicrocanonicalState._make([*new, tuned, length]), values
