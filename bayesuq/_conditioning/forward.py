"""Latent sites beyond the fit: fitted elements are kept, and new ones are drawn given them."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.ad_checkpoint import checkpoint_name
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import transforms

from bayesuq._errors import UnsupportedModelError
from bayesuq._families.wrappers import can_sample, core, unwrap
from bayesuq._jaxpr.rows import LATENT_TAG
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import fitted
from bayesuq._model.sites import Message, bijection_of

# The unconstrained value of every new element, in checks that need the same one everywhere.
_STAND_IN = 0.3
_TRIANGULAR = (transforms.RecursiveLinearTransform, transforms.LowerCholeskyAffine)


@dataclass(frozen=True)
class NewLatents:
    """Gives `run_model` each latent's value. With no keys, a constant stands in for draws.

    Attributes:
        member_key: Draws the new members of whatever grew with a setting.
        row_key: Draws what belongs to new rows.
        redrawn: Sites with an element per row, none of them fitted.
        continued: Sites with fitted elements and then one per new row, with that axis.
    """

    bound: BoundModel
    position: Any
    member_key: Any
    row_key: Any
    redrawn: Collection[str] = ()
    continued: Mapping[str, int] = field(default_factory=dict)

    def __call__(self, message: Message) -> Any:
        name = message["name"]
        key = self.row_key if name in self.redrawn or name in self.continued else self.member_key
        key = None if key is None else jax.random.fold_in(key, zlib.crc32(name.encode()))
        if name in self.redrawn:
            return self._drawn(message, key)
        block = fitted(self.bound.layout, message).read(self.position)
        step = message["infer"].get("_scan_current_index")
        if step is None:
            value = self._extended(message, block, key, self.continued.get(name))
        else:
            key = None if key is None else jax.random.fold_in(key, step)
            known = self._extended(message, block[jnp.minimum(step, len(block) - 1)], key, None)
            value = self._stepped(message, known, step < len(block), key)
        return checkpoint_name(value, LATENT_TAG + name) if name in self.continued else value

    def _stepped(self, message: Message, known: Any, is_known: Any, key: Any) -> Any:
        """Inside `scan`, nothing tells whether the loop will outrun the fit; `grown_sites` does."""
        if not self.bound.structure.sites[message["name"]].can_sample:
            return known
        if jnp.shape(known) != message["fn"].shape(message["kwargs"]["sample_shape"]):
            return known
        return jax.lax.cond(
            is_known, lambda: known, lambda: self._drawn(message, key).astype(known.dtype)
        )

    def _extended(self, message: Message, value: Any, key: Any, axis: int | None) -> Any:
        bijection, wanted = bijection_of(message)
        if value.ndim != len(wanted):
            raise _tied(message["name"], value.shape, wanted)
        # A plate that shrank, as one sized by the groups present does, keeps all its members.
        axes = [a for a in range(value.ndim) if wanted[a] > value.shape[a] or a == axis]
        if not axes:
            return bijection(value)
        widths = [(0, new - old, 0) for old, new in zip(value.shape, wanted, strict=True)]
        padded = bijection(jax.lax.pad(value, jnp.asarray(_STAND_IN, value.dtype), widths))
        if key is None or not self._can_draw(message):
            return padded
        kept = True
        for each in axes:
            kept &= jax.lax.broadcasted_iota(int, padded.shape, each) < value.shape[each]
        result = _continue(message["fn"], padded, kept, max(axes), key)
        if result is None:
            raise _tied(message["name"], value.shape, wanted)
        return result

    def _drawn(self, message: Message, key: Any) -> Any:
        if key is not None and self._can_draw(message):
            return message["fn"].sample(key, message["kwargs"]["sample_shape"])
        bijection, shape = bijection_of(message)
        return bijection(jnp.full(shape, _STAND_IN))

    def _can_draw(self, message: Message) -> bool:
        return self.bound.structure.sites[message["name"]].can_sample or can_sample(message["fn"])


def _tied(name: str, stored: Sequence[int], wanted: Sequence[int]) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Site {name!r} changes shape with the data, from {tuple(stored)} to {tuple(wanted)}, and "
        "its prior ties its elements together, so new ones cannot be drawn. Fit with all of its "
        "elements present."
    )


def _continue(distribution: Any, value: Any, kept: Any, axis: int, key: Any) -> Any:
    """`value` with all that is not `kept` drawn given the rest; `None` if nobody knows how.

    The last axis to have grown is `axis`. Tied elements are turned into independent innovations.
    """
    family = core(unwrap(distribution)[0])
    if axis < value.ndim - family.event_dim:
        drawn = family.expand(value.shape[: value.ndim - family.event_dim]).sample(key)
    elif isinstance(family, dist.GaussianRandomWalk):
        steps = jnp.expand_dims(family.scale, -1) * jax.random.normal(key, value.shape)
        drawn = jnp.where(kept, jnp.diff(value, prepend=0.0), steps).cumsum(axis=-1)
    elif isinstance(family, dist.MultivariateNormal):
        factor = jnp.broadcast_to(family.scale_tril, (*value.shape, value.shape[-1]))
        white = solve_triangular(factor, (value - family.loc)[..., None], lower=True)[..., 0]
        white = jnp.where(kept, white, jax.random.normal(key, value.shape))
        drawn = family.loc + (factor @ white[..., None])[..., 0]
    elif isinstance(family, dist.TransformedDistribution) and all(
        isinstance(each, _TRIANGULAR) or each.domain.event_dim == 0 for each in family.transforms
    ):
        forward = transforms.ComposeTransform(family.transforms)
        base = _continue(family.base_dist, forward.inv(value), kept, axis, key)
        if base is None:
            return None
        drawn = forward(base)
    else:
        return None
    return jnp.where(kept, value, drawn)
