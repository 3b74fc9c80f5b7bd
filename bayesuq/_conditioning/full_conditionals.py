"""The prior of each element of a Gaussian field, given all its other elements."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from bayesuq._conditioning.conditional import Given

# A field, and the sites whose terms make up its prior.
FieldPrior = tuple[str, tuple[str, ...]]
_AT_ONCE = 16


def given_others(given: Given, prior: FieldPrior) -> dist.Normal:
    """Of a real vector in which the prior's terms are quadratic, while tracing."""
    name, terms = prior
    value, own = given.blocks[name], given.sites({})[name].distribution

    def log_prior(value: Any) -> jax.Array:
        sites = given.sites({name: value})
        return sum((sites[term].log_prob.sum() for term in terms), jnp.zeros(()))

    slope, times = jax.linearize(jax.grad(log_prior), value)
    if terms == (name,) and type(own) is dist.CAR and not own.is_sparse:
        # Products with a dense adjacency would take a time that is cubic in the areas.
        degrees = own.adj_matrix.sum(axis=-1) - own.correlation * jnp.diagonal(own.adj_matrix)
        precision = own.conditional_precision * degrees
    else:
        places = jnp.arange(len(value))
        precision = jax.lax.map(
            lambda place: -times((places == place).astype(value.dtype))[place],
            places,
            batch_size=_AT_ONCE,
        )
    return dist.Normal(value + slope / precision, precision**-0.5)
