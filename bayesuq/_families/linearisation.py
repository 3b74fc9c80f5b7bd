"""A distribution as a function of unconstrained parameters, in which it can be linearised."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from bayesuq._errors import UnsupportedModelError

Split = tuple[Any, Callable[[Any], Any]]

# Constructors that take one of several forms of a matrix keep its Cholesky factor.
_REDUNDANT = (
    "validate_args",
    "covariance_matrix",
    "precision_matrix",
    "scale_matrix",
    "rate_matrix",
)
_ATTRIBUTES = {"base_distribution": "base_dist", "mask": "_mask"}


def free_parameters(distribution: dist.Distribution) -> Split:
    """Split a distribution into unconstrained parameters and a function that puts it together.

    Locations and logits stay as they are; scales and rates become logarithms, and probabilities
    logits. Counts, and constants that are not JAX arrays, stay inside `rebuild`.

    Returns:
        A pytree of float arrays, each of its parameter's own shape (not broadcast over rows), and
        `rebuild`, which makes a distribution of the same class and shape from any such pytree.
    """
    family = type(distribution)
    parts = {}
    for name, argument in inspect.signature(family.__init__).parameters.items():
        if name == "self" or name in _REDUNDANT or argument.kind is argument.VAR_KEYWORD:
            continue
        attribute = _ATTRIBUTES.get(name, name)
        if not hasattr(distribution, attribute):
            raise UnsupportedModelError(
                f"The likelihood {family.__name__} cannot be linearised, because it does not keep "
                f"its argument {name!r}. Store it as self.{name}, or use another method."
            )
        parts[name] = _split(getattr(distribution, attribute), family.arg_constraints.get(name))

    def rebuild(free: dict[str, Any]) -> dist.Distribution:
        return family(**{name: restore(free[name]) for name, (_, restore) in parts.items()})

    return {name: free for name, (free, _) in parts.items()}, rebuild


def _split(value: Any, constraint: constraints.Constraint | None = None) -> Split:
    if isinstance(value, dist.Distribution):
        return free_parameters(value)
    if isinstance(value, list):
        parts = [_split(item) for item in value]
        return [free for free, _ in parts], lambda free: [
            restore(item) for item, (_, restore) in zip(free, parts, strict=True)
        ]
    if isinstance(value, transforms.AffineTransform):
        sign = jnp.sign(value.scale)
        free, restore = _split([value.loc, jnp.log(jnp.abs(value.scale))])

        def affine(free: Any) -> transforms.Transform:
            loc, log_scale = restore(free)
            return transforms.AffineTransform(loc, sign * jnp.exp(log_scale), value.domain)

        return free, affine
    if isinstance(value, transforms.Transform):
        leaves, structure = jax.tree.flatten(value)
        free, restore = _split(leaves)
        return free, lambda free: jax.tree.unflatten(structure, restore(free))
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
        return _unconstrain(value, constraint)
    return None, lambda _: value


def _unconstrain(value: jax.Array, constraint: constraints.Constraint | None) -> Split:
    if constraint is None or constraints.is_dependent(constraint):
        return value, lambda free: free
    if constraint.is_discrete:
        return None, lambda _: value
    # A saturated probability or a zero rate would have an infinite image and a NaN slope.
    limits = jnp.finfo(value.dtype)
    floor = limits.tiny**0.25
    if constraint is constraints.simplex:
        # Unlike stick-breaking, this is linear in the logits that most models start from.
        return jnp.log(jnp.maximum(value, floor)), jax.nn.softmax
    if isinstance(constraint, constraints.interval):
        margin = limits.eps * (constraint.upper_bound - constraint.lower_bound)
        value = jnp.clip(value, constraint.lower_bound + floor, constraint.upper_bound - margin)
    elif isinstance(constraint, constraints.greater_than):
        value = jnp.where(value == constraint.lower_bound, value + floor, value)
    bijection = transforms.biject_to(constraint)
    return bijection.inv(value), bijection
