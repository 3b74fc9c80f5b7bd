"""Some of a model's values given all the others. Prediction draws them, a rewrite integrates."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import Coordinates
from bayesuq._model.sites import Site, log_joint, weighted
from bayesuq._model.source import Batch

Blocks = Mapping[str, Any]


class Given(NamedTuple):
    """A model at a position, while tracing. `blocks` holds each latent site's part of that."""

    model: Model
    coordinates: Coordinates
    blocks: Blocks
    data: Batch
    row_terms: tuple[str, ...] = ()

    @classmethod
    def at(cls, bound: BoundModel, position: Any, data: Batch) -> Self:
        blocks = {name: block.read(position) for name, block in bound.layout.items()}
        return cls(bound.source.function, bound.coordinates, blocks, data, bound.row_terms)

    def position(self, changes: Blocks) -> jax.Array:
        """With these sites' parts in place of its own."""
        blocks = {**self.blocks, **changes}
        return jnp.concatenate([jnp.ravel(blocks[name]) for name in self.coordinates.layout])

    def sites(self, changes: Blocks) -> dict[str, Site]:
        sites = self.coordinates.sites(self.model, self.position(changes), self.data)
        return weighted(sites, self.row_terms, self.data.weights)

    def log_density(self, changes: Blocks) -> jax.Array:
        return log_joint(self.sites(changes))


class Conditional(ABC):
    """The distribution of some latent sites given the data and the rest of a position."""

    @property
    @abstractmethod
    def unknown(self) -> tuple[str, ...]:
        """Those sites."""

    @abstractmethod
    def draw(self, given: Given, key: Any) -> dict[str, Any]:
        """Their parts of a position, drawn from that distribution."""

    @abstractmethod
    def log_evidence(self, given: Given, key: Any) -> jax.Array:
        """The model's log density with them integrated out. An exact solver needs no `key`."""
