"""An observed site, cut down to some of its rows."""

import copy
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms
from numpyro.distributions.batch_util import promote_batch_shape

from bayesuq._analysis.findings import Finding
from bayesuq._families.joint import each_given_the_rest, is_joint
from bayesuq._families.sequential import sequential
from bayesuq._families.wrappers import core, unwrap, with_trailing_axes
from bayesuq._model.sites import Site


def row_by_row(site: Site) -> Site:
    """A site that scores all rows jointly, as each row's distribution given those before it."""
    family, value = core(site.distribution), jnp.asarray(site.value)
    if site.scanned or value.ndim > site.distribution.event_dim:
        return site
    if is_joint(family) and (site.known is not None or not sequential(family)):
        known = True if site.known is None else site.known
        return Site("observed", value, each_given_the_rest(family, value, known), known)
    if (form := sequential(family)) and form.given_earlier:
        return Site("observed", value, form.given_earlier(value))
    claim = f"the target scores all of its rows jointly, as a {type(family).__name__}"
    remedy = "Use a likelihood with one term per row, on the first axis"
    raise Finding("rows", claim, remedy=remedy).refusal("Cannot predict:")


def on_rows(site: Site, indices: Any) -> Site:
    """An observed site with only the rows at `indices`."""
    site = row_by_row(site)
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
    known = None if site.known is None else jnp.asarray(site.known)[indices]
    return Site("observed", value[indices], distribution, mask, known=known)


def at_places(sites: Sequence[Site], places: Any) -> Site:
    """One site, (rows, ...), from places (rows, sites, ...) in each one's flat value, or -1."""
    parts = []
    for index, site in enumerate(sites):
        site = on_rows(site, jnp.arange(len(site.value)))
        if site.distribution.event_dim:
            claim = "the model rearranges a target whose entries are vectors"
            raise Finding("rows", claim, remedy="Give it its rows first").refusal("Cannot predict:")
        where = jnp.unravel_index(jnp.maximum(places[:, index], 0), site.value.shape)
        mask = jnp.broadcast_to(site.mask, site.value.shape)[where] & (places[:, index] >= 0)
        taken = _elements(site.distribution, site.value.shape, where, 0).expand(mask.shape)
        parts.append(Site("observed", site.value[where], taken, mask))
    if len(parts) == 1:
        return parts[0]
    owner = jnp.argmax(places >= 0, axis=1)
    value, mask = (
        jnp.choose(owner, [getattr(p, a) for p in parts], mode="clip") for a in ("value", "mask")
    )
    return Site("observed", value, one_of(owner, [part.distribution for part in parts]), mask)


def one_of(choice: Any, distributions: list[Any]) -> Any:
    """The distribution that is, in each element of its batch, the one that `choice` numbers."""
    if len({each.is_discrete for each in distributions}) > 1:
        claim = "some rows are counts or classes, and others continuous"
        raise Finding("rows", claim, remedy="Choose one site with target=").refusal(
            "Cannot predict:"
        )
    weights = dist.Categorical(jax.nn.one_hot(choice, len(distributions)))
    parts = [each.expand(choice.shape) for each in distributions]
    support = constraints.nonnegative_integer if parts[0].is_discrete else constraints.real
    if all(each.support is parts[0].support for each in parts) or parts[0].event_dim:
        support = parts[0].support
    return dist.MixtureGeneral(weights, parts, support=support)


def _elements(node: Any, shape: tuple[int, ...], where: Any, spare: int) -> Any:
    """All that a distribution holds, at some elements of `shape`, before `spare` more axes."""
    if isinstance(node, weakref.ref):
        return None
    if type(node) in (list, tuple):
        return type(node)(_elements(item, shape, where, spare) for item in node)
    if isinstance(node, dist.Distribution):
        node = core(node)
        fields = {
            name: _elements(held, shape, where, spare + _num_event_axes(node, name))
            for name, held in vars(node).items()
        }
        own = node.batch_shape[len(node.batch_shape) - spare :] if spare else ()
        return _with(node, {**fields, "_batch_shape": (*where[0].shape, *own)})
    if isinstance(node, transforms.Transform | constraints.Constraint) and vars(node):
        return _with(
            node, {name: _elements(v, shape, where, spare) for name, v in vars(node).items()}
        )
    if getattr(node, "ndim", 0) <= spare:
        return node
    return jnp.broadcast_to(node, shape + node.shape[node.ndim - spare :])[where]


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
