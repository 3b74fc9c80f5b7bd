"""A target that is one multivariate normal or t over all its rows, as a marginal process is."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.trials import trial, unchanged
from bayesuq._families.joint import (
    JOINT_NAMES,
    after_first,
    each_given_the_rest,
    given_known,
    scale_matrix,
)
from bayesuq._families.wrappers import core
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site
from bayesuq._queries.places import every_row
from bayesuq._queries.window import Window


def is_joint_target(bound: BoundModel) -> bool:
    facts = bound.structure.sites[bound.target]
    return facts.family in JOINT_NAMES and len(facts.shape) == 1 and not facts.scanned


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class GivenKnown:
    """The new elements given the training rows' own.

    Attributes:
        known: Which elements are the training rows'; `None` if the `first` so many are.
        block: Tells a process's blocks of new points apart, each of which draws its own latents.
    """

    known: Any
    first: int = field(metadata={"static": True})
    block: Any = None
    # Kernel matrices are too large to hold for many paths side by side.
    paths_at_once: ClassVar[None] = None

    @classmethod
    def of(cls, bound: BoundModel, window: Window, num_new: int, block: Any = None) -> Self:
        places = every_row(bound, window)
        if places.ndim == 1 and window.target not in bound.arguments.static.gaps:
            return cls(None, len(places) - num_new, block)
        return cls(np.isin(np.arange(places.size), places[:-num_new]), 0, block)

    def site(
        self, window: Window, bound: BoundModel, position: Any, member_key: Any, row_key: Any
    ) -> Site:
        latent_key = row_key if self.block is None else jax.random.fold_in(member_key, self.block)
        site = window.sites(bound, position, member_key, latent_key)[window.target]
        noise_key = jax.random.fold_in(row_key, 1)
        if self.known is None:
            each, path = after_first(site.distribution, site.value, self.first, noise_key)
        else:
            known = self.known if site.known is None else self.known & site.known
            each, path = given_known(site.distribution, site.value, known, noise_key)
        return window.pick(
            {window.target: Site("observed", path, each)}, window.wanted - self.first
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class GivenOthers:
    """Each training row given all the others. The gaps of a sample are drawn together."""

    paths_at_once: ClassVar[None] = None

    def site(
        self, window: Window, bound: BoundModel, position: Any, member_key: Any, row_key: Any
    ) -> Site:
        site, keys = window.sites(bound, position)[window.target], jax.random.split(row_key)
        known = jnp.ones(len(site.value), bool) if site.known is None else site.known
        each = each_given_the_rest(site.distribution, site.value, known)
        gaps = given_known(site.distribution, site.value, known, keys[0])[1]
        path = jnp.where(known, each.sample(keys[1]), gaps)
        return window.pick({window.target: Site("observed", path, each)})


def has_same_margin(bound: BoundModel, fitted: Window, window: Window) -> bool:
    """Whether the training rows, which `window` starts with, have the distribution of `fitted`."""
    places = every_row(bound, fitted)
    pairs = [(fitted, places), (window, every_row(bound, window)[: len(places)])]
    return unchanged(bound, *trial(bound, _margins, pairs), tolerance=1e-6)


def _margins(bound: BoundModel, position: Any, pairs: list[tuple[Window, Any]]) -> list[Any]:
    found = []
    for window, places in pairs:
        site, places = window.sites(bound, position)[window.target], places.ravel()
        family = core(site.distribution)
        matrix = scale_matrix(family)[places][:, places]
        # Products with a few vectors tell matrices apart, at a size that is linear in the rows.
        probes = np.random.default_rng(0).normal(size=(len(places), 2))
        loc = jnp.broadcast_to(family.loc, site.value.shape)[places]
        found.append((site.value[places], loc, matrix @ probes, getattr(family, "df", 0.0)))
    return found
