"""What can be read off a NumPyro distribution while it is traced, and when to believe it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints

from bayesuq._families.corrections import corrected
from bayesuq._families.tails import MULTINOMIAL, TRUNCATED, bounds
from bayesuq._families.wrappers import components_of, core, parts_of

# NumPyro's are circular, approximate, or NaN in a tail. The tests hold every family to its density.
_WRONG_MOMENTS = (dist.VonMises, dist.InverseWishartCholesky, *TRUNCATED)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)


def broadcast_core(distribution: Distribution) -> Distribution:
    """`core`. NumPyro stacks a mixture's moments and samples without broadcasting them."""
    base = core(distribution)
    if type(base) is not dist.MixtureGeneral:
        return base
    parts = [part.expand(base.batch_shape) for part in components_of(base)]
    return dist.MixtureGeneral(base.mixing_distribution, parts, support=base.support)


def inherits_wrongly(distribution: Distribution, method: str) -> bool:
    """Whether a user's class changed its parent's density but kept the parent's `method`."""
    for family in type(distribution).__mro__:
        if method in vars(family) or family.__module__.startswith("numpyro."):
            return False
        if "log_prob" in vars(family):
            return True
    return False


def count_classes(distribution: Distribution) -> int | None:
    """How many labels the outcome can take, or None if it is a number."""
    base = core(distribution)
    if isinstance(base, dist.CategoricalProbs):
        return jnp.shape(base.probs)[-1]
    if isinstance(base, dist.CategoricalLogits):
        return jnp.shape(base.logits)[-1]
    counts = [count_classes(part) for part in components_of(base)]
    if counts and all(counts):
        return max(count or 0 for count in counts)
    return 2 if base.support is constraints.boolean else None


def class_log_probs(distribution: Distribution, classes: int) -> jax.Array:
    """(rows, ..., classes) log probabilities of each label."""
    base = core(distribution)
    if type(base) is dist.CategoricalLogits:
        values = jax.nn.log_softmax(base.logits)
    elif type(base) is dist.CategoricalProbs:
        values = jnp.log(base.probs)
    else:
        values = jax.vmap(corrected(base).log_prob, out_axes=-1)(jnp.arange(classes))
    return jnp.broadcast_to(values, (*distribution.shape(), classes))


def moments(distribution: Distribution) -> tuple[jax.Array, jax.Array] | None:
    """The mean and variance of each coordinate, or None without a closed form that is right."""
    base = broadcast_core(distribution)
    if type(base) in TRUNCATED and type(base.base_dist) is dist.Normal:
        mean, variance = _truncated_normal_moments(base)
    elif any(map(_has_wrong_moments, parts_of(base))):
        return None
    else:
        try:
            mean, variance = base.mean, base.variance
        except NotImplementedError:
            return None
    if isinstance(base, dist.StudentT | dist.MultivariateStudentT):
        # NumPyro calls this undefined mean infinite.
        mean = jnp.where(jnp.isinf(mean), jnp.nan, mean)
    shape = distribution.shape()
    return jnp.broadcast_to(mean, shape), jnp.broadcast_to(variance, shape)


def _has_wrong_moments(part: Distribution) -> bool:
    is_inherited = any(inherits_wrongly(part, name) for name in ("mean", "variance"))
    return is_inherited or type(part).mean in [family.mean for family in _WRONG_MOMENTS]


def _truncated_normal_moments(truncated: Distribution) -> tuple[jax.Array, jax.Array]:
    """By quadrature about the mode. The closed form cancels in a tail, or on a narrow range."""
    loc, scale = truncated.base_dist.loc, truncated.base_dist.scale
    low, high = (jnp.expand_dims((end - loc) / scale, -1) for end in bounds(truncated))
    mode = jnp.clip(0.0, low, high)
    reach = 64 / (jnp.sqrt(mode**2 + 64) + abs(mode))  # the density falls by e^32 within it
    start, stop = jnp.maximum(low - mode, -reach), jnp.minimum(high - mode, reach)
    steps = start + (stop - start) * (_NODES + 1) / 2
    weights = _WEIGHTS * jnp.exp(-steps * (mode + steps / 2))
    shift = jnp.average(steps, -1, weights, keepdims=True)
    variance = jnp.average((steps - shift) ** 2, -1, weights)
    return loc + scale * (mode + shift)[..., 0], scale**2 * variance


def first_faults(distribution: Distribution, arrays: list[jax.Array]) -> dict[str, jax.Array]:
    """For each parameter, by a name fit for a message, the first row where it is invalid.

    `arrays` is all that the distribution holds, whether it declares it or not.
    """
    checks = [("a parameter of the likelihood", ~jnp.isnan(array)) for array in arrays]
    for part in parts_of(distribution):
        for name, value in part.get_args().items():
            constraint = part.arg_constraints[name]
            is_simple = not constraints.is_dependent(constraint) and not constraint.event_dim
            # A truncation may lie at infinity.
            if is_simple and value is not None and name not in ("low", "high"):
                checks.append((f"{type(part).__name__}'s {name}", constraint(value)))
    rows, found = distribution.shape()[0], dict[str, Any]()
    for label, valid in checks:
        found[label] = jnp.minimum(first_fault(valid, rows), found.get(label, rows))
    return found


def first_fault(valid: Any, rows: int) -> jax.Array:
    """The first row that is not wholly `valid`, or else `rows`. All rows share other shapes."""
    by_row = jnp.reshape(valid, (rows if np.shape(valid)[:1] == (rows,) else 1, -1)).all(axis=1)
    return jnp.where(by_row, rows, jnp.arange(len(by_row), dtype=jnp.int32)).min()


def draw(distribution: Distribution, key: jax.Array) -> jax.Array:
    """One outcome for each row. Raises NotImplementedError where NumPyro cannot be relied on."""
    base, shape = broadcast_core(distribution), distribution.shape()
    # The truncated families' samplers fail in a tail.
    if any(type(p) in TRUNCATED or inherits_wrongly(p, "sample") for p in parts_of(base)):
        raise NotImplementedError
    batch_shape = shape[: len(shape) - base.event_dim]
    # NumPyro's multinomials cannot be sampled when their totals are traced.
    if isinstance(base, dist.DirichletMultinomial):
        key, other = jax.random.split(key)
        probs = jax.random.dirichlet(other, base.concentration, batch_shape)
    elif isinstance(base, MULTINOMIAL):
        probs = jnp.broadcast_to(base.probs, shape)
    else:
        return base.expand(batch_shape).sample(key)
    return jax.random.multinomial(key, jnp.broadcast_to(base.total_count, batch_shape), probs)
