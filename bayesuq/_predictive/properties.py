"""What can be read off a NumPyro distribution while it is traced, and when to believe it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints

from bayesuq._model.distributions import components_of, core, parts_of

MULTINOMIAL = (dist.MultinomialProbs, dist.MultinomialLogits)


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
    elif type(base) in (dist.CategoricalProbs, dist.OrderedLogistic):
        values = jnp.log(base.probs)
    else:
        values = jax.vmap(base.log_prob, out_axes=-1)(jnp.arange(classes))
    return jnp.broadcast_to(values, (*distribution.shape(), classes))


def bounds(distribution: Distribution) -> tuple[Any, Any]:
    """The least and greatest value of each coordinate; constants where the family fixes them."""
    base = core(distribution)
    if isinstance(base, dist.FoldedDistribution):
        return 0.0, np.inf
    if type(base) is dist.TransformedDistribution and not base.event_shape:
        # NumPyro reports the last transform's codomain, which a shift makes wrong.
        ends = bounds(base.base_dist)
        with jax.ensure_compile_time_eval():
            for transform in base.transforms:
                ends = (
                    transform(jnp.asarray(ends[0], float)),
                    transform(jnp.asarray(ends[1], float)),
                )
            return jnp.minimum(*ends), jnp.maximum(*ends)
    if isinstance(base, dist.ZeroInflatedProbs | dist.HurdleProbs):
        return 0.0, bounds(base.base_dist)[1]
    if isinstance(base, (*MULTINOMIAL, dist.DirichletMultinomial)):
        return 0.0, jnp.expand_dims(base.total_count, -1)
    support = base.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if support is constraints.simplex or support is constraints.boolean:
        return 0.0, 1.0
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def moments(distribution: Distribution) -> tuple[jax.Array, jax.Array] | None:
    """The mean and variance of each coordinate, or None without a closed form."""
    base = broadcast_core(distribution)
    if any(
        inherits_wrongly(part, name) for part in parts_of(base) for name in ("mean", "variance")
    ):
        return None
    try:
        mean, variance = base.mean, base.variance
    except NotImplementedError:
        return None
    if isinstance(base, dist.StudentT):  # NumPyro calls this undefined mean infinite
        mean = jnp.where(base.df <= 1, jnp.nan, mean)
    shape = distribution.shape()
    return jnp.broadcast_to(mean, shape), jnp.broadcast_to(variance, shape)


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
    if any(inherits_wrongly(part, "sample") for part in parts_of(base)):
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
