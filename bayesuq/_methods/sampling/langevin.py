"""The kernel of Langevin dynamics on minibatch gradients.

The integrator is BAOAB (Leimkuhler and Matthews 2013). Given exact gradients it samples a Gaussian
exactly at any stable step size, and with infinite friction it is overdamped Langevin dynamics.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.minibatches import augmented, minibatch
from bayesuq._methods.sampling.chains import Chain, WhitenedDensity
from bayesuq._methods.sampling.noise import normal, random_bits
from bayesuq._methods.sampling.whitening import unwhiten

Augment = Callable[[jax.Array, dict[str, jax.Array]], dict[str, jax.Array]]

# Velocities are standard normal, so a sound step never changes one by this much.
_MAX_KICK = 8.0


class LangevinControls(NamedTuple):
    """What one step does.

    Attributes:
        weight: Its share in the state's `moments`.
        factor: Multiplies the step size.
        heated: Whether noise is injected.
    """

    friction: Any
    weight: Any
    factor: Any = 1.0
    heated: Any = True


class LangevinState(NamedTuple):
    """`moments`, (4, size), are weighted sums of z, g, z * g and g * g: position and gradient."""

    position: Any
    velocity: Any
    gradient: Any
    step_size: Any
    anchor: Any
    moments: Any


@dataclass(frozen=True)
class LangevinKernel:
    """`batch_size` is `None` to use all rows. A step's kick may be `clipped`, or all `undone`."""

    batch_size: int | None
    augment: Augment | None

    controls: ClassVar = LangevinControls
    statistics: ClassVar[tuple[str, ...]] = ("clipped", "undone")
    uses_value_and_grad: ClassVar[bool] = False

    def init(self, chain: Chain) -> LangevinState:
        zeros = np.zeros_like(chain.position)
        moments = np.zeros((4, len(zeros)))
        return LangevinState(zeros, zeros, zeros, chain.step_size, chain.anchor, moments)

    def step(
        self,
        target: WhitenedDensity,
        key: jax.Array,
        state: LangevinState,
        controls: LangevinControls,
    ) -> tuple[LangevinState, Any]:
        step_size, size = state.step_size * controls.factor, len(state.position)
        kick = step_size * state.gradient
        kicked = state.velocity + jnp.clip(kick, -_MAX_KICK, _MAX_KICK)
        # A step of size zero draws the velocity afresh.
        decay = jnp.where(step_size > 0, controls.friction * step_size, np.inf)
        heat = jnp.where(step_size > 0, controls.heated, 1) * jnp.sqrt(-jnp.expm1(-2 * decay))
        velocity = jnp.exp(-decay) * kicked + heat * normal(key, size)
        white = state.position + step_size / 2 * (kicked + velocity)
        value, gradient = jax.value_and_grad(self._estimate)(white, target, key, state.anchor)

        sound = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        white = jnp.where(sound, white, state.position)
        gradient = jnp.where(sound, gradient, state.gradient)
        moments = jnp.stack([white, gradient, white * gradient, gradient**2])
        return state._replace(
            position=white,
            velocity=jnp.where(sound, velocity, -velocity),
            gradient=gradient,
            moments=state.moments + controls.weight * moments,
        ), (jnp.abs(kick).max() > _MAX_KICK, ~sound)

    def _estimate(
        self, white: jax.Array, target: WhitenedDensity, key: jax.Array, anchor: Any
    ) -> jax.Array:
        """The log density, from the minibatch that follows the step's noise in the key's stream."""
        bound, batch = target.bound, target.data
        if self.batch_size:
            # With replacement, so that a gradient's error does not depend on the chain's past. One
            # remainder alone would favour the first rows.
            bits = random_bits(key, 2 * len(white), 2 * self.batch_size).reshape(2, -1)
            rows = np.uint32(bound.num_rows or 0)
            batch = minibatch(bound, batch, (bits[0] % rows + bits[1] % rows) % rows)
        seen = batch if self.augment is None else augmented(bound, batch, self.augment, key)
        density = target._replace(data=seen).log_density(white)
        if anchor is None:
            return density
        # This batch errs here much as it does at the anchor (Baker et al. 2019).
        position, exact = anchor
        error = jax.grad(bound.log_density)(position, batch) - exact
        return density - jnp.sum(error * unwhiten(target.operands, white)) / target.temperature
