"""What compiled code receives for a chunk of rows, and the target's site that it makes of it."""

import copy
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms
from numpyro.distributions.batch_util import promote_batch_shape

from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._model.distributions import unwrap
from bayesuq._model.flat_distribution import flatten
from bayesuq._model.new_latents import NewLatents
from bayesuq._model.row_statistics import with_training_statistics
from bayesuq._model.sites import Site, run_model

ANY_KEY = np.zeros(2, np.uint32)
_ARRAYS = ("value", "distribution", "mask", "scale")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Window:
    """The model on `arguments`, of whose target only some rows may be wanted.

    Attributes:
        indices: The rows wanted, or `None` for all.
        training: The arguments that give the statistics of the rows, if the model computes any.
        redrawn: The latents that each row draws afresh.
        continued: The latents that go on past the training rows, each with its axis.
    """

    target: str = field(metadata={"static": True})
    arguments: Arguments
    indices: Any = None
    training: Arguments | None = None
    redrawn: tuple[str, ...] = field(default=(), metadata={"static": True})
    continued: tuple[tuple[str, int], ...] = field(default=(), metadata={"static": True})

    def sites(
        self, bound: BoundModel, position: Any, member_key: Any = None, row_key: Any = None
    ) -> dict[str, Site]:
        """Every site, on all rows. Without keys, a constant stands in for each draw."""
        continued = dict(self.continued)
        latents = NewLatents(bound, position, member_key, row_key, self.redrawn, continued)
        if self.training is None:
            return run_model(bound.source.function, self.arguments, latents)
        sites: dict[str, Site] = {}

        def flat(arguments: Arguments) -> Any:
            sites.update(run_model(bound.source.function, arguments, latents))
            return flatten({n: [getattr(s, part) for part in _ARRAYS] for n, s in sites.items()})

        parts = with_training_statistics(flat, self.training, self.arguments, continued).rebuild()
        return {
            name: replace(site, **dict(zip(_ARRAYS, parts[name], strict=True)))
            for name, site in sites.items()
        }

    def site(self, bound: BoundModel, position: Any, member_key: Any, row_key: Any) -> Site:
        """The target's site, on the rows wanted."""
        site = self.sites(bound, position, member_key, row_key)[self.target]
        return site if self.indices is None else on_rows(site, self.indices)


def on_rows(site: Site, indices: Any) -> Site:
    """An observed site with only the rows at `indices`."""
    value, distribution, mask = jnp.asarray(site.value), site.distribution, site.mask
    size = len(value)
    distribution = _Selection(indices, size, site.scanned).of(distribution, 0)
    if site.scanned:
        distribution, mask = unwrap(distribution)
    elif mask is not True:
        mask = jnp.broadcast_to(mask, value.shape[: value.ndim - distribution.event_dim])[indices]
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
