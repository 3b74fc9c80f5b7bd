"""In which latent sites a model's density is quadratic, and its parameters linear."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpyro
import numpyro.distributions as dist

from bayesuq._families.wrappers import core, unwrap
from bayesuq._jaxpr.degrees import Degrees
from bayesuq._jaxpr.graph import Graph, trace
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import sites_with
from bayesuq._model.sites import log_joint
from bayesuq._runtime.programs import tracing


class Parts(NamedTuple):
    """Values that are computed from a model's sites; or their degrees, or their shapes.

    Attributes:
        prior: The latent sites' part of the `density`.
        parameters: All the arrays in the distributions of the other sites.
        normals: For each observed normal site: its mean, its scale and its weighted value.
        terms: Each site's log probability.
    """

    density: Any
    prior: Any
    parameters: list[Any]
    normals: dict[str, tuple[Any, Any, Any]]
    terms: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Polynomials:
    """A model's `Parts` as functions of its latents' unconstrained values, traced once."""

    graph: Graph
    latents: tuple[str, ...]
    shapes: Parts

    def degrees(self, variables: Collection[str]) -> Parts:
        """For each part, a bound on its degree in these sites; `inf` if it is no polynomial."""
        inputs = [float(name in variables) for name in self.latents]
        inputs += [0.0] * (len(self.graph.inputs) - len(inputs))
        return jax.tree.unflatten(
            jax.tree.structure(self.shapes), Degrees().through(self.graph, inputs)
        )


def trace_polynomials(bound: BoundModel) -> Polynomials:
    layout = bound.structure.layout

    def parts(blocks: list[Any], arguments: Any) -> Parts:
        sites = sites_with(bound.source.function, dict(zip(layout, blocks, strict=True)), arguments)
        others = {n: site for n, site in sites.items() if site.role in ("observed", "factor")}
        normals = {
            name: (family.loc, family.scale, site.value * site.weight)
            for name, site in others.items()
            if site.role == "observed"
            and type(family := core(unwrap(site.distribution)[0])) is dist.Normal
        }
        parameters = jax.tree.leaves([site.distribution for site in others.values()])
        terms = {n: site.log_prob for n, site in sites.items() if site.role != "deterministic"}
        prior = log_joint({n: sites[n] for n in layout})
        return Parts(log_joint(sites), prior, parameters, normals, terms)

    blocks = [jax.ShapeDtypeStruct(block.shape, bound.dtype) for block in layout.values()]
    # Validation asks whether each value is finite, which no polynomial does.
    with tracing(bound.dtype), numpyro.validation_enabled(False):
        graph, shapes = trace(parts, blocks, bound.arguments)
    return Polynomials(graph, tuple(layout), shapes)
