"""Coordinates: where each latent site lies in a flat vector, and the model run at one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from bayesuq._errors import UnsupportedModelError
from bayesuq._families.wrappers import core
from bayesuq._model.arguments import Arguments, Model
from bayesuq._model.sites import Message, Site, bijection_of, bijection_to, run_model
from bayesuq._model.source import Batch

# A gradient holds about ten copies, each of 1.8 GB at this size.
_MAX_MATRIX = 15_000
_DENSE = (dist.MultivariateNormal, dist.MultivariateStudentT)


@dataclass(frozen=True)
class Block:
    """The part of the flat vector that holds one site, and its unconstrained shape."""

    start: int
    stop: int
    shape: tuple[int, ...]

    def read(self, position: Any) -> Any:
        return position[self.start : self.stop].reshape(self.shape)


Layout = Mapping[str, Block]


@dataclass(frozen=True)
class Coordinates:
    """What a position means. These are the model's own: each site under its own bijection.

    A method may work in a subclass, and maps its draws back with `to_model`. Equal coordinates of
    one model share compiled code, so a subclass's fields must be hashable.
    """

    layout: Layout = field(compare=False)

    @property
    def size(self) -> int:
        return sum(block.stop - block.start for block in self.layout.values())

    @property
    def has_second_derivatives(self) -> bool:
        """Whether differentiating the density twice gives its Hessian."""
        return True

    def sites(self, model: Model, position: Any, data: Batch) -> dict[str, Site]:
        """The model's sites at a position. Their densities and Jacobians add up to its density."""
        return sites_at(model, self.layout, position, data.arguments)

    def to_model(self, model: Model, position: Any, key: Any, data: Batch) -> tuple[Any, Any]:
        """The position in the model's own coordinates, and how much lower the log density is there.

        `key` draws whatever was integrated out.
        """
        return position, 0.0

    def locate(self, model: Model, sites: Mapping[str, Site], data: Batch) -> Any:
        """The position at which the model's sites, as they ran, have their values."""
        return flatten(self.layout, sites)


@dataclass(frozen=True)
class Wrapping(Coordinates):
    """Coordinates that change how the model is scored in `inner`, or leave some of those out."""

    inner: Coordinates

    def to_model(self, model: Model, position: Any, key: Any, data: Batch) -> tuple[Any, Any]:
        return self.inner.to_model(model, position, key, data)

    def locate(self, model: Model, sites: Mapping[str, Site], data: Batch) -> Any:
        return self.inner.locate(model, sites, data)


def innermost(coordinates: Coordinates) -> Coordinates:
    return innermost(coordinates.inner) if isinstance(coordinates, Wrapping) else coordinates


def with_innermost(coordinates: Coordinates, other: Coordinates) -> Coordinates:
    """The same wrappings round other coordinates of the model."""
    if isinstance(coordinates, Wrapping):
        return replace(coordinates, inner=with_innermost(coordinates.inner, other))
    return other


def layout_of(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Block]:
    """Sites of these unconstrained shapes, one after another."""
    layout, start = {}, 0
    for name, shape in shapes.items():
        layout[name] = Block(start, start + math.prod(shape), shape)
        start = layout[name].stop
    return layout


def discover_layout(model: Model, arguments: Arguments) -> dict[str, Block]:
    """Run the model, while tracing, to find its latent sites."""

    def origin(message: Message) -> Any:
        bijection, shape = bijection_of(message)
        return bijection(jnp.zeros(shape))

    # NumPyro's checks of a matrix make masks of its size at once, so this run must show its size.
    with numpyro.validation_enabled(False):
        sites = run_model(model, arguments, origin)
    for site in sites.values():
        if site.role != "deterministic" and type(core(site.distribution)) in _DENSE:
            refuse_huge_matrix(core(site.distribution).event_shape[0])
    return layout_of(
        {
            name: tuple(
                bijection_to(site.distribution.support).inverse_shape(jnp.shape(site.value))
            )
            for name, site in sites.items()
            if site.role == "latent"
        }
    )


def refuse_huge_matrix(side: int) -> None:
    if side > _MAX_MATRIX:
        raise UnsupportedModelError(
            f"The model factorises a matrix of {side:,} by {side:,}, and the limit is "
            f"{_MAX_MATRIX:,}. For a Gaussian process on so many rows, use the Hilbert space "
            "approximation in numpyro.contrib.hsgp."
        )


def fitted(entries: Mapping[str, Any], message: Message) -> Any:
    """The entry of a latent site that the fit must have had."""
    if message["name"] not in entries:
        raise UnsupportedModelError(
            f"Site {message['name']!r} appears with these arguments but was not there in the fit. "
            "The model must have the same latent sites whatever its data."
        )
    return entries[message["name"]]


def this_step(value: Any, message: Message) -> Any:
    """Inside `scan`, the part of a site's value that belongs to the current step."""
    step = message["infer"].get("_scan_current_index")
    return value if step is None else jnp.asarray(value)[step]


def sites_at(model: Model, layout: Layout, position: Any, arguments: Arguments) -> dict[str, Site]:
    """The model's sites with its latents at the unconstrained `position`."""
    blocks = {name: block.read(position) for name, block in layout.items()}
    return sites_with(model, blocks, arguments)


def sites_with(
    model: Model, blocks: Mapping[str, Any], arguments: Arguments, *, layers: Any = None
) -> dict[str, Site]:
    """The model's sites, given each latent's unconstrained value."""

    def latent(message: Message) -> Any:
        # The bijection is made anew each time, since a support may depend on other latents.
        bijection, _ = bijection_of(message)
        return bijection(this_step(fitted(blocks, message), message))

    sites = run_model(model, arguments, latent, layers=layers)
    for name, block in blocks.items():
        sites[name] = replace(sites[name], unconstrained=block)
    return sites


def flatten(layout: Layout, sites: Mapping[str, Site]) -> Any:
    """The unconstrained position at which the latent sites have these values."""
    return jnp.concatenate([jnp.ravel(unconstrained(sites[name])) for name in layout])


def unconstrained(site: Site) -> Any:
    """A latent's value before its bijection."""
    return bijection_to(site.distribution.support).inv(site.value)
