"""What can be read off a NumPyro distribution while it is traced, and when to believe it."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints

from bayesuq._model import distributions
from bayesuq._model.distributions import components_of, parts_of

MULTINOMIAL = (dist.MultinomialProbs, dist.MultinomialLogits)


def core(distribution: Distribution) -> Distribution:
    """The law of the outcome itself, without the wrappers that only reshape it."""
    distribution = distributions.core(distribution)
    if isinstance(distribution, dist.MixtureGeneral):
        # NumPyro stacks the components' moments and samples without broadcasting them.
        parts = [part.expand(distribution.batch_shape) for part in components_of(distribution)]
        distribution = copy.copy(distribution)
        distribution._component_distributions = parts
    return distribution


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
    law = core(distribution)
    if isinstance(law, dist.CategoricalProbs):
        return jnp.shape(law.probs)[-1]
    if isinstance(law, dist.CategoricalLogits):
        return jnp.shape(law.logits)[-1]
    counts = [count_classes(part) for part in components_of(law)]
    if counts and all(counts):
        return max(count or 0 for count in counts)
    return 2 if law.support is constraints.boolean else None


def class_log_probs(distribution: Distribution, classes: int) -> jax.Array:
    """(rows, ..., classes) log probabilities of each label."""
    law = core(distribution)
    if type(law) is dist.CategoricalLogits:
        values = jax.nn.log_softmax(law.logits)
    elif type(law) in (dist.CategoricalProbs, dist.OrderedLogistic):
        values = jnp.log(law.probs)
    else:
        values = jax.vmap(law.log_prob, out_axes=-1)(jnp.arange(classes))
    return jnp.broadcast_to(values, (*distribution.shape(), classes))


def bounds(distribution: Distribution) -> tuple[Any, Any]:
    """The least and greatest value of each coordinate; constants where the family fixes them."""
    law = core(distribution)
    if isinstance(law, dist.FoldedDistribution):
        return 0.0, np.inf
    if type(law) is dist.TransformedDistribution and not law.event_shape:
        # NumPyro reports the last transform's codomain, which a shift makes wrong.
        ends = bounds(law.base_dist)
        with jax.ensure_compile_time_eval():
            for transform in law.transforms:
                ends = (
                    transform(jnp.asarray(ends[0], float)),
                    transform(jnp.asarray(ends[1], float)),
                )
            return jnp.minimum(*ends), jnp.maximum(*ends)
    if isinstance(law, dist.ZeroInflatedProbs | dist.HurdleProbs):
        return 0.0, bounds(law.base_dist)[1]
    if isinstance(law, (*MULTINOMIAL, dist.DirichletMultinomial)):
        return 0.0, jnp.expand_dims(law.total_count, -1)
    support = law.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if support is constraints.simplex or support is constraints.boolean:
        return 0.0, 1.0
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def moments(distribution: Distribution) -> tuple[jax.Array, jax.Array] | None:
    """The mean and variance of each coordinate, or None without a closed form."""
    law = core(distribution)
    if any(inherits_wrongly(part, name) for part in parts_of(law) for name in ("mean", "variance")):
        return None
    try:
        mean, variance = law.mean, law.variance
    except NotImplementedError:
        return None
    if isinstance(law, dist.StudentT):  # NumPyro calls this undefined mean infinite
        mean = jnp.where(law.df <= 1, jnp.nan, mean)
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
    law, shape = core(distribution), distribution.shape()
    if any(inherits_wrongly(part, "sample") for part in parts_of(law)):
        raise NotImplementedError
    batch_shape = shape[: len(shape) - law.event_dim]
    # NumPyro's multinomials cannot be sampled when their totals are traced.
    if isinstance(law, dist.DirichletMultinomial):
        key, other = jax.random.split(key)
        probs = jax.random.dirichlet(other, law.concentration, batch_shape)
    elif isinstance(law, MULTINOMIAL):
        probs = jnp.broadcast_to(law.probs, shape)
    else:
        return law.expand(batch_shape).sample(key)
    return jax.random.multinomial(key, jnp.broadcast_to(law.total_count, batch_shape), probs)
