"""Positions spread over the prior, for starts and searches. They are not draws from it.

Exact samplers of the gamma, beta and t families take longer to compile than a small fit takes.
Shifting and scaling noise from the host takes next to nothing, and tames the vaguest priors.
"""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from bayesuq._families.wrappers import can_sample, core, unwrap
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import this_step
from bayesuq._model.evaluation import at_positions, compile_at_positions
from bayesuq._model.sites import Message, bijection_of, run_model
from bayesuq._model.source import Batch

# The spread of an unconstrained value of which nothing is known. It covers a bounded support.
_PLAIN_SPREAD = 1.5


def rough_prior_positions(bound: BoundModel, noise: np.ndarray) -> np.ndarray:
    """Finite positions (count, size) from `noise` of that shape, which is about standard normal."""
    positions = at_positions(bound, _rough_position, noise, quick=True)
    return np.where(np.isfinite(positions), positions, _PLAIN_SPREAD * noise).astype(bound.dtype)


def compile_rough_prior(bound: BoundModel) -> None:
    compile_at_positions(bound, _rough_position, quick=True)


def _rough_position(bound: BoundModel, noise: Any, data: Batch) -> Any:
    def latent(message: Message) -> Any:
        bijection, shape = bijection_of(message)
        block = bound.layout.get(message["name"])
        # Other coordinates than the model's may leave a site out, or hold it in another shape.
        is_held = block and block.shape == bound.structure.layout[message["name"]].shape
        own = this_step(block.read(noise), message) if block and is_held else jnp.zeros(shape)
        plain = bijection(_PLAIN_SPREAD * own)
        value = _rough_value(message["fn"], own) if plain.shape == shape else None
        return plain if value is None else jnp.broadcast_to(value, shape)

    model = bound.source.function
    return bound.coordinates.locate(model, run_model(model, data.arguments, latent), data)


def _rough_value(distribution: Any, noise: Any) -> Any:
    """A value about where `distribution` has its mass, or `None` if its support is all we know."""
    family = core(unwrap(distribution)[0])
    if isinstance(family, dist.MixtureSameFamily | dist.MixtureGeneral):
        return _from_component(family, noise)
    if not type(family).__module__.startswith("numpyro.") and can_sample(family):
        key = jax.random.key((1e6 * noise.sum()).astype(int))
        return family.sample(key, noise.shape[: noise.ndim - len(family.shape())])
    if isinstance(family, dist.HalfNormal | dist.HalfCauchy):
        return family.scale * jnp.abs(noise)
    if isinstance(family, dist.TransformedDistribution):
        value = _rough_value(family.base_dist, noise)
        for transform in family.transforms if value is not None else ():
            value = transform(value)
        return value
    if hasattr(family, "base_dist"):  # Truncated: fold the value into the support.
        value, support = _rough_value(family.base_dist, noise), family.support
        low: Any = getattr(support, "lower_bound", None)
        high: Any = getattr(support, "upper_bound", None)
        if value is None or low is high is None:
            return value
        if high is None:
            return low + jnp.abs(value - low)
        if low is None:
            return high - jnp.abs(value - high)
        plain = biject_to(support)(_PLAIN_SPREAD * noise)
        return jnp.where((low < value) & (value < high), value, plain)
    if isinstance(family, dist.MultivariateNormal | dist.MultivariateStudentT):
        return family.loc + (family.scale_tril @ noise[..., None])[..., 0]
    if family.support is constraints.real and {"loc", "scale"} <= set(vars(family)):
        return family.loc + family.scale * noise
    with suppress(NotImplementedError):
        return _from_moments(family, noise)
    return None


def _from_moments(family: Any, noise: Any) -> Any:
    bijection = biject_to(family.support)
    mean, sd = (jnp.zeros_like(noise) + each for each in (family.mean, jnp.sqrt(family.variance)))
    if family.support in (constraints.real, constraints.real_vector):
        return mean + sd * noise
    if family.event_dim:
        return None
    centre, slope = jax.jvp(bijection.inv, (mean,), (sd,))
    return bijection(centre + _PLAIN_SPREAD * jnp.arcsinh(slope) * noise)


def _from_component(mixture: Any, noise: Any) -> Any:
    """Every component is as likely, however light. The noise's late digits choose one."""
    count, axis = mixture.mixture_size, mixture.mixture_dim
    if isinstance(mixture, dist.MixtureSameFamily):
        repeated = jnp.repeat(jnp.expand_dims(noise, axis), count, axis)
        values = _rough_value(mixture.component_distribution, repeated)
    else:
        parts = [_rough_value(part, noise) for part in mixture.component_distributions]
        known = all(part is not None for part in parts)
        values = jnp.stack(jnp.broadcast_arrays(*parts), axis) if known else None
    if values is None:
        return None
    digits = noise.sum(tuple(range(axis + 1, 0)), keepdims=True)
    chosen = jnp.expand_dims((1e3 * digits % count).astype(int), axis)
    return jnp.take_along_axis(values, chosen, axis, mode="clip").squeeze(axis)
