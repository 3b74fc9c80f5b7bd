"""Coordinates: where each latent site lies in a flat vector, and the model run at one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp

from bayesuq._errors import UnsupportedModelError
from bayesuq._model.arguments import Arguments, Model
from bayesuq._model.sites import Message, Site, bijection_of, bijection_to, run_model
from bayesuq._model.source import Batch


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

    def sites(self, model: Model, position: Any, data: Batch) -> dict[str, Site]:
        """The model's sites at a position. Their densities and Jacobians add up to its density."""
        return sites_at(model, self.layout, position, data.arguments)

    def to_model(self, model: Model, position: Any, key: Any, data: Batch) -> tuple[Any, Any]:
        """The position in the model's own coordinates, and how much lower the log density is there.

        `key` draws whatever was integrated out.
        """
        return position, 0.0

    def locate(self, sites: Mapping[str, Site], data: Batch) -> Any:
        """The position at which the model's sites, as they ran, have their values."""
        return flatten(self.layout, sites)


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

    return layout_of(
        {
            name: tuple(
                bijection_to(site.distribution.support).inverse_shape(jnp.shape(site.value))
            )
            for name, site in run_model(model, arguments, origin).items()
            if site.role == "latent"
        }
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
    return jnp.concatenate(
        [
            jnp.ravel(bijection_to(sites[name].distribution.support).inv(sites[name].value))
            for name in layout
        ]
    )
