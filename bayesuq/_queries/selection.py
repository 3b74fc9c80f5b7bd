"""An observed site, cut down to some of its rows."""

import copy
import weakref
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import constraints, transforms
from numpyro.distributions.batch_util import promote_batch_shape

from bayesuq._errors import UnsupportedModelError
from bayesuq._families.wrappers import core, unwrap, with_trailing_axes
from bayesuq._model.sites import Site


def _row_by_row(site: Site) -> Site:
    """A site that scores all rows jointly, as each row's distribution given those before it."""
    family, value = core(site.distribution), jnp.asarray(site.value)
    if site.scanned or value.ndim > site.distribution.event_dim:
        return site
    if isinstance(family, dist.MultivariateNormal):
        white = solve_triangular(family.scale_tril, value - family.loc, lower=True)
        scale = jnp.diagonal(family.scale_tril)
        given = dist.Normal(family.loc + jnp.tril(family.scale_tril, -1) @ white, scale)
    elif isinstance(family, dist.GaussianRandomWalk):
        given = dist.Normal(jnp.append(0.0, value[:-1]), family.scale)
    elif isinstance(family, dist.GaussianStateSpace):
        loc = jnp.vstack([family.initial_value, value[:-1]]) @ family.transition_matrix.T
        given = dist.MultivariateNormal(loc, scale_tril=family.scale_tril)
    else:
        raise UnsupportedModelError(
            f"Cannot predict: the target scores all of its rows jointly, as a "
            f"{type(family).__name__}. Use a likelihood with one term per row, on the first axis."
        )
    return Site("observed", value, given)


def on_rows(site: Site, indices: Any) -> Site:
    """An observed site with only the rows at `indices`."""
    site = _row_by_row(site)
    value, distribution, mask = jnp.asarray(site.value), site.distribution, site.mask
    size = len(value)
    distribution = _Selection(indices, size, site.scanned).of(distribution, 0)
    if mask is not True:
        mask = jnp.broadcast_to(mask, site.log_prob.shape)[indices]
    if site.scanned:
        distribution, inner = unwrap(distribution)
        mask = (
            with_trailing_axes(mask, site.distribution.event_dim - distribution.event_dim) & inner
        )
    return Site("observed", value[indices], distribution, mask)


@dataclass(frozen=True)
class _Selection:
    """Takes rows out of all that a distribution holds. After `scan`, every array has them."""

    indices: Any
    size: int
    scanned: bool

    def of(self, node: Any, rank: int) -> Any:
        """An array has rows if it has `rank` axes or more, of which the first is long enough."""
        if isinstance(node, weakref.ref):  # a transform's memory of its inverse
            return None
        if type(node) in (list, tuple):
            return type(node)(self.of(item, rank) for item in node)
        if isinstance(node, dist.Distribution):
            return self._of_distribution(node, rank)
        if isinstance(node, transforms.Transform | constraints.Constraint) and vars(node):
            return _with(node, {name: self.of(v, rank) for name, v in vars(node).items()})
        has_rows = getattr(node, "shape", ())[:1] == (self.size,)
        is_taken = has_rows and (self.scanned or node.ndim >= rank)
        return jnp.asarray(node)[self.indices] if is_taken else node

    def _of_distribution(self, distribution: Any, rank: int) -> Any:
        shape = distribution.batch_shape
        if self.scanned and rank:
            shape = promote_batch_shape(distribution).batch_shape
        if self.scanned and shape[:1] != (self.size,):
            shape = (self.size, *shape)
        if shape[:1] != (self.size,) or (len(shape) < rank and not self.scanned):
            return distribution
        fields = {
            name: self.of(held, len(shape) + _num_event_axes(distribution, name))
            for name, held in vars(distribution).items()
        }
        return _with(distribution, {**fields, "_batch_shape": (len(self.indices), *shape[1:])})


def _num_event_axes(distribution: Any, name: str) -> int:
    """How many axes an attribute has beyond the distribution's batch axes."""
    if name in ("transforms", "_component_distribution"):
        return distribution.event_dim if name == "transforms" else 1
    try:
        return distribution.arg_constraints[name].event_dim
    except (KeyError, NotImplementedError):
        return 0


def _with(node: Any, fields: dict[str, Any]) -> Any:
    """Untouched constraints keep their identity."""
    if all(fields[name] is held for name, held in vars(node).items()):
        return node
    twin = copy.copy(node)
    vars(twin).update(fields)
    return twin
