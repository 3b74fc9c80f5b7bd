"""Looking through the wrappers that NumPyro puts round a distribution."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

_RESHAPING = (dist.ExpandedDistribution, dist.Independent)


def core(distribution: Any) -> Any:
    """A distribution without the wrappers that only reshape it."""
    while type(distribution) in _RESHAPING:
        distribution = distribution.base_dist
    return distribution


def components_of(distribution: Any) -> list[Any]:
    """The distributions that a mixture mixes; none for anything else."""
    if isinstance(distribution, dist.MixtureSameFamily):
        return [distribution.component_distribution]
    if isinstance(distribution, dist.MixtureGeneral):
        return list(distribution.component_distributions)
    return []


def parts_of(distribution: Any) -> Iterator[Any]:
    """A distribution, and every one that it is built from, outermost first."""
    yield distribution
    inner = [distribution.base_dist] if hasattr(distribution, "base_dist") else []
    for part in inner + components_of(distribution):
        yield from parts_of(part)


def can_sample(distribution: Any) -> bool:
    """Whether `sample` works. An improper prior's does not, nor need that of a user's class."""
    parts = list(parts_of(distribution))
    if all(type(part).__module__.startswith("numpyro.") for part in parts):
        # Tracing a sampler costs more than tracing most models.
        return not any(isinstance(part, dist.ImproperUniform) for part in parts)
    try:
        jax.eval_shape(distribution.sample, np.zeros(2, np.uint32))
    except NotImplementedError:
        return False
    return True


def scorable(distribution: Any, value: Any) -> Any:
    """Labels typed as floats or booleans, in the type that `log_prob` needs."""
    indexes = isinstance(core(distribution), dist.CategoricalProbs | dist.CategoricalLogits)
    if indexes or jnp.result_type(value) == jnp.bool_:
        return jnp.asarray(value).astype(int)
    return value


def unwrap(distribution: Any) -> tuple[Any, Any]:
    """A distribution without its masks and `to_event`, and the mask on its batch."""
    wrappers = (dist.MaskedDistribution, dist.Independent, dist.ExpandedDistribution)
    if type(distribution) not in wrappers:
        return distribution, True
    base, mask = unwrap(distribution.base_dist)
    freed = distribution.event_dim - base.event_dim
    if isinstance(distribution, dist.MaskedDistribution):
        outer = with_trailing_axes(distribution._mask, freed)  # noqa: SLF001
        mask = outer if mask is True else mask & outer
    return base.expand(distribution.batch_shape + distribution.event_shape[:freed]), mask


def with_trailing_axes(value: Any, count: int) -> Any:
    return value if jnp.ndim(value) == 0 else jnp.reshape(value, jnp.shape(value) + (1,) * count)
