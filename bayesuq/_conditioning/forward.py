"""Latent values of which the data say nothing, so that they follow their prior given the rest."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from bayesuq._analysis.findings import Finding
from bayesuq._conditioning.conditional import Conditional, Given
from bayesuq._families.sequential import redrawn, sequential
from bayesuq._families.wrappers import can_sample, core, unwrap, with_trailing_axes
from bayesuq._jaxpr.rows import LATENT_TAG
from bayesuq._jaxpr.tags import tagged
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import fitted, unconstrained
from bayesuq._model.sites import Message, Site, bijection_of, run_model

# The unconstrained value of every new element, in checks that need the same one everywhere.
_STAND_IN = 0.3


class RowClass(NamedTuple):
    """A discrete site with an element per row, the terms that inform it, and its `values`.

    Those are its least value and how many it can take.
    """

    site: str
    terms: tuple[str, ...]
    values: tuple[int, int]

    def log_weights(self, sites: Callable[[Any], Mapping[str, Site]]) -> Any:
        """(values, rows), from the model's sites with one value in every row."""

        def log_weight(value: Any) -> Any:
            found = sites(value)
            return sum(found[name].log_prob for name in (self.site, *self.terms))

        return jax.vmap(log_weight)(self.values[0] + jnp.arange(self.values[1]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Forward(Conditional):
    """Draws site after site, as the model runs. Whatever outgrows the fit is unknown too.

    Attributes:
        afresh: Sites with an element per row, none of them fitted.
        continued: Sites with fitted elements and then one per new row, each with that axis.
        unseen: For sites that keep their shape, which of their events are unknown.
        noise: For some of `afresh`, the noise that gives their values, in place of a draw.
        groups: Sites of group effects, each `typical` or `new` in every member.
        fixed: The values that an intervention gives to some sites.
        row_class: One of `afresh` that is drawn given other terms of its row.
    """

    afresh: tuple[str, ...] = field(default=(), metadata={"static": True})
    continued: tuple[tuple[str, int], ...] = field(default=(), metadata={"static": True})
    unseen: Mapping[str, Any] = field(default_factory=dict)
    noise: Mapping[str, Any] = field(default_factory=dict)
    groups: tuple[tuple[str, str], ...] = field(default=(), metadata={"static": True})
    fixed: Mapping[str, Any] = field(default_factory=dict)
    row_class: RowClass | None = field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, bound: BoundModel, unknown: tuple[str, ...]) -> Self | Finding:
        for name, site in bound.structure.sites.items():
            if name in unknown and (site.masked or not site.can_sample):
                return Finding("conditional", f"the prior of {name!r} cannot be sampled")
            if name not in unknown and (read := site.reads.intersection(unknown)):
                return Finding("conditional", f"site {name!r} reads {min(read)!r}")
        return cls(unknown)

    @property
    def unknown(self) -> tuple[str, ...]:
        return (*self.afresh, *dict(self.continued), *self.unseen)

    def draw(self, given: Given, key: Any) -> dict[str, Any]:
        sites = self.sites(given.model, given.blocks, given.data.arguments, key, key)
        drawn = {name: unconstrained(sites[name]) for name in self.unknown}
        for name, mask in self.unseen.items():
            spare = drawn[name].ndim - jnp.ndim(mask)
            drawn[name] = jnp.where(
                with_trailing_axes(mask, spare), drawn[name], given.blocks[name]
            )
        return drawn

    def log_evidence(self, given: Given, key: Any = None) -> jax.Array:
        """The priors of what is unknown integrate to one."""
        total = jnp.zeros(())
        for name, site in given.sites({}).items():
            if name in self.unseen:
                total += jnp.where(self.unseen[name], 0, site.log_prob + site.log_jacobians).sum()
            elif name not in self.unknown and site.role != "deterministic":
                total += site.log_prob.sum() + site.log_jacobian
        return total

    def sites(
        self, model: Any, blocks: Mapping[str, Any], arguments: Arguments, *keys: Any
    ) -> dict[str, Site]:
        """The model on `arguments`, given the fitted `blocks`.

        Of the two keys, the first draws the new members of whatever grew with a setting, and the
        second what belongs to new rows. Where a key is `None`, a constant stands in for its draws.
        """
        continued, groups = dict(self.continued), dict(self.groups)
        if (found := self.row_class) and keys[1] is not None and found.site not in self.fixed:

            def given(value: Any) -> dict[str, Site]:
                rest = replace(self, fixed={**self.fixed, found.site: value})
                return rest.sites(model, blocks, arguments, *keys)

            own_key = jax.random.fold_in(keys[1], zlib.crc32(found.site.encode()))
            chosen = jax.random.categorical(own_key, found.log_weights(given), axis=0)
            return given(found.values[0] + chosen)

        def latent(message: Message) -> Any:
            name, step = message["name"], message["infer"].get("_scan_current_index")
            key = keys[name in self.afresh or name in continued]
            key = None if key is None else jax.random.fold_in(key, zlib.crc32(name.encode()))
            key = key if key is None or step is None else jax.random.fold_in(key, step)
            if name in self.fixed:
                return _fixed(message, self.fixed[name], step)
            if name in groups:
                return _drawn(message, key) if groups[name] == "new" else _typical(message)
            if name in self.noise and (form := sequential(message["fn"])):
                return form.from_noise(self.noise[name])
            if name in self.afresh:
                return _drawn(message, key)
            block = fitted(blocks, message)
            if name in self.unseen:
                mask, kept = self.unseen[name], bijection_of(message)[0](block)
                mask = with_trailing_axes(mask, kept.ndim - mask.ndim)
                return jnp.where(mask, _drawn(message, key), kept)
            if step is None:
                value = _extended(message, block, key, continued.get(name))
            else:
                known = _extended(message, block[jnp.minimum(step, len(block) - 1)], key, None)
                value = _stepped(message, known, step < len(block), key)
            return tagged(value, LATENT_TAG + name) if name in continued else value

        return run_model(model, arguments, latent)


def _stepped(message: Message, known: Any, is_known: Any, key: Any) -> Any:
    """Inside `scan`, nothing tells whether the loop will outrun the fit; `grown_sites` does."""
    shape = message["fn"].shape(message["kwargs"]["sample_shape"])
    if jnp.shape(known) != shape or not can_sample(message["fn"]):
        return known
    return jax.lax.cond(is_known, lambda: known, lambda: _drawn(message, key).astype(known.dtype))


def _extended(message: Message, value: Any, key: Any, axis: int | None) -> Any:
    bijection, wanted = bijection_of(message)
    if value.ndim != len(wanted):
        raise _tied(message["name"], value.shape, wanted)
    # A plate that shrank, as one sized by the groups present does, keeps all its members.
    axes = [a for a in range(value.ndim) if wanted[a] > value.shape[a] or a == axis]
    if not axes:
        return bijection(value)
    widths = [(0, new - old, 0) for old, new in zip(value.shape, wanted, strict=True)]
    padded = bijection(jax.lax.pad(value, jnp.asarray(_STAND_IN, value.dtype), widths))
    if key is None or not can_sample(message["fn"]):
        return padded
    kept = True
    for each in axes:
        kept &= jax.lax.broadcasted_iota(int, padded.shape, each) < value.shape[each]
    result = redrawn(message["fn"], padded, kept, max(axes), key)
    if result is None:
        raise _tied(message["name"], value.shape, wanted)
    return result


def _drawn(message: Message, key: Any) -> Any:
    if key is not None and can_sample(message["fn"]):
        return message["fn"].sample(key, message["kwargs"]["sample_shape"])
    bijection, shape = bijection_of(message)
    return bijection(jnp.full(shape, _STAND_IN))


def _fixed(message: Message, value: Any, step: Any) -> Any:
    shape = message["fn"].shape(message["kwargs"]["sample_shape"])
    if step is not None and jnp.ndim(value) > len(shape):
        value = value[step]
    return jnp.broadcast_to(value, shape).astype(int if message["fn"].is_discrete else float)


def _typical(message: Message) -> Any:
    prior = message["fn"]
    with suppress(NotImplementedError):
        if not prior.is_discrete:
            return jnp.broadcast_to(_centre(prior), prior.shape(message["kwargs"]["sample_shape"]))
    claim = f"the prior of {message['name']!r} has no centre"
    raise Finding("groups", claim, remedy="Use groups='new'").refusal("No group is typical:")


def _centre(prior: Any) -> Any:
    """A transformed prior's is that of its base, as it is when the model transforms the site."""
    base = core(unwrap(prior)[0])
    if isinstance(base, dist.TransformedDistribution) and hasattr(core(base.base_dist), "loc"):
        centre = jnp.broadcast_to(_centre(base.base_dist), base.base_dist.shape())
        return dist.transforms.ComposeTransform(base.transforms)(centre)
    if isinstance(base, dist.Cauchy | dist.StudentT | dist.MultivariateStudentT):
        return base.loc
    if isinstance(base, dist.HalfCauchy):
        return base.scale
    return base.mean


def _tied(name: str, stored: Sequence[int], wanted: Sequence[int]) -> Exception:
    claim = (
        f"site {name!r} changes shape with the data, from {tuple(stored)} to {tuple(wanted)}, and "
        "its prior ties its elements together, so new ones cannot be drawn"
    )
    finding = Finding("groups", claim, remedy="Fit with all of its elements present")
    return finding.refusal("Cannot predict:")
